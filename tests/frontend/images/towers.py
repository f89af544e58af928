"""Tiny random checkpoints of Qwen and Gemma with their towers, and transformers' view of a chat with them."""

import copy
import json
from functools import cache

import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.models import recent
from tests.models.tiny import edit_config

TEXT = {
    "vocab_size": 301,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
OPENER, IMAGE, CLOSER = 5, 6, 7
_SPECIAL = {
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<unused0>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>", "<|video|>"],
}
_MARKS = {"qwen": "".join(_SPECIAL["qwen"][:3]), "gemma3": "<start_of_image>", "gemma4": "<|image|>"}
_TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<eos>"
    "{% endfor %}model"
)
_COLOURS = {"image_mean": [0.25, 0.5, 0.625], "image_std": [0.375, 0.5, 0.25]}
QWEN_CELL = 8 * 8

_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_heads": 4,
    "patch_size": 4,
    "out_hidden_size": 128,
    "num_position_embeddings": 49,
    "initializer_range": 0.1,
}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": OPENER, "vision_end_token_id": CLOSER}
_QWEN3_VL = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 3, 5]},
}
_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}
_GEMMA4 = {"boi_token_id": OPENER, "image_token_id": IMAGE, "eoi_token_id": CLOSER}
_GEMMA4_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 900,
    "initializer_range": 0.1,
}
_MUTUAL = recent.GEMMA_LARGE | {"use_bidirectional_attention": "vision", "num_global_key_value_heads": 2}
FAMILIES = {  # the model_type, its own settings, and those of the text model and of the tower
    "qwen3_5": ("qwen3_5", _QWEN, recent.QWEN, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN, recent.FAMILIES["qwen3_5_moe"][1], _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl", _QWEN, _QWEN3_VL, _DEEPSTACK),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _QWEN,
        _QWEN3_VL | recent.EXPERTS | {"moe_intermediate_size": 96},
        _DEEPSTACK,
    ),
    "gemma3": (
        "gemma3",
        {"boi_token_index": OPENER, "image_token_index": IMAGE, "eoi_token_index": CLOSER}
        | {"mm_tokens_per_image": 49},
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 40, "num_hidden_layers": 6},
        {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
    ),
    "gemma4 E": (
        "gemma4",
        _GEMMA4,
        recent.FAMILIES["gemma4 E"][1],
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4 large": ("gemma4", _GEMMA4, _MUTUAL, _GEMMA4_TOWER | {"standardize": True}),
    "gemma4_unified": (
        "gemma4_unified",
        _GEMMA4,
        _MUTUAL,
        {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 300},
    ),
}


def kind_of(family):
    return next(kind for kind in _SPECIAL if family.startswith(kind))


def tokens_of(family):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_SPECIAL[kind_of(family)]]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    return [*tokens, *"abcdefghijklmnopqrstuvwxyz.,?012\u2581\n", "\n\n", "\n\n\n"]


@cache
def processor_of(family):
    kind, vocabulary = kind_of(family), {token: id for id, token in enumerate(tokens_of(family))}
    named = dict(zip(("boi_token", "image_token", "eoi_token", "video_token"), _SPECIAL[kind], strict=True))
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<mask>")
    merges = [("\n", "\n"), ("\n\n", "\n")]
    parts = {
        "tokenizer": transformers.GemmaTokenizer(vocabulary, merges, extra_special_tokens=named),
        "chat_template": _TEMPLATE.replace("MARK", _MARKS[kind]),
    }
    if kind == "qwen":
        size = {"shortest_edge": 64 * QWEN_CELL, "longest_edge": 100 * QWEN_CELL}
        base, images = (
            transformers.Qwen3VLProcessor,
            Qwen2VLImageProcessorPil(patch_size=4, size=size, **_COLOURS),
        )
    elif kind == "gemma3":
        base, images = transformers.Gemma3Processor, Gemma3ImageProcessorPil(size=56, **_COLOURS)
        parts["image_seq_length"] = 49
    else:
        # The unified model's own processor needs torchvision. It joins each cell's patches into one.
        cells = {"patch_size": 12, "pooling_kernel_size": 1} if "unified" in family else {"patch_size": 4}
        base, images = transformers.Gemma4Processor, Gemma4ImageProcessorPil(max_soft_tokens=70, **cells)
        parts |= {"feature_extractor": None, "video_processor": None}

    class WithoutVideo(base):
        def check_argument_for_proper_class(self, name, argument):
            pass

    return WithoutVideo(image_processor=images, **parts)


def save(folder, family, dtype=torch.bfloat16, **changes):
    """`changes` are the text model's."""
    model_type, own, text, tower = copy.deepcopy(FAMILIES[family])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text | changes, vision_config=tower, initializer_range=0.1, **own
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # each clips some values, but for the few that stay infinite
            if "v_proj.input" not in name:
                values.copy_((1.5 + torch.rand(())) * (1 if name.endswith("_max") else -1))
        elif name.endswith(("std_scale", "std_bias", "pos_embedding", "position_embedding_table")):
            values.copy_(torch.randn_like(values) * (8 if name.endswith("bias") else 0.5))
        elif name.endswith("mm_input_projection_weight"):
            values.copy_(torch.randn_like(values) * 0.1)
        elif values.dim() == 1:
            values += torch.randn_like(values) * 0.2
    recent.disturb(model)
    model.to(dtype).save_pretrained(folder)
    processor = processor_of(family)
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    if "unified" in family:
        edit_config(folder, file="preprocessor_config.json", patch_size=4, pooling_kernel_size=3)
    return folder


def edit_tower(folder, **changes):
    edit_config(
        folder, vision_config=json.loads((folder / "config.json").read_text())["vision_config"] | changes
    )


def inputs_of(family, *parts):
    """What transformers gives its model for one message of texts and pictures."""
    processor = processor_of(family)
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return dict(processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt"))


class Reference(torch.nn.Module):
    """Called as a language model is, with the prompt of `inputs` and any text after it."""

    def __init__(self, folder, inputs):
        super().__init__()
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.model, self.config = model.requires_grad_(False), model.config.text_config
        self.get_input_embeddings = model.get_input_embeddings
        self.get_output_embeddings = model.get_output_embeddings
        self.set_experts_implementation = model.set_experts_implementation
        self.inputs = {name: value for name, value in inputs.items() if "pixel" in name or "image_" in name}
        self._types = "token_type_ids" if "token_type_ids" in inputs else "mm_token_type_ids"

    def forward(self, ids):
        model, types = self.model, {self._types: (ids == IMAGE).long()}
        if model.config.model_type == "gemma4_unified":  # its `forward` alone masks otherwise than `generate`
            embeds = model.get_input_embeddings()(ids)
            types["attention_mask"] = model.create_masks_for_generate(
                model.config, embeds, None, None, None, **types
            )
        return model(ids, **self.inputs, **types, use_cache=False)
