"""Tiny checkpoints whose every byte follows from this file, with no library's randomness or writer.

What 813c91a computed from them is recorded for good, so nothing here may change.
"""

import json
import math
import zlib

import numpy as np

VOCAB, HIDDEN, INNER, HEADS, KEYS, LAYERS, POSITIONS = 301, 96, 160, 4, 2, 2, 512
SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
DECODERS = "llama mistral qwen2 qwen3 qwen3_moe gemma3_text gemma3 phi3 gpt2 idefics3".split()  # noqa: SIM905
POOLED = ["bert", "roberta", "xlm-roberta", "distilbert", "qwen3_embedder", "llama_reward"]


def hashed(name, count):
    """SplitMix64 from the name's CRC."""
    x = (np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return (x >> np.uint64(32)).astype(np.int64)


def tokens(name, count):
    return (hashed(name, count) % (VOCAB - len(SPECIAL)) + len(SPECIAL)).tolist()


def _values(name, shape):
    """Exact in float32. Norms lie around 1, and a matrix about keeps the size of its input."""
    noise = ((hashed(name, math.prod(shape)) >> 10) - 2**21).reshape(shape) / 2**21
    if len(shape) > 1:
        return noise / 4
    return noise / 4 if name.endswith("bias") else 1 + noise / 2


def _save_tensors(path, shapes, dtype):
    header, data = {}, b""
    for name, shape in shapes.items():
        values = _values(name, shape).astype("<f2" if dtype == "F16" else "<f4")
        raw = (values.view("<u4") >> 16).astype("<u2").tobytes() if dtype == "BF16" else values.tobytes()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _save_tokenizer(folder):
    """A token for each byte, spelled as GPT-2 spells them."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [*SPECIAL, *map(chr, plain), *map(chr, range(256, 512 - len(plain)))]
    symbols += [f"<{index}>" for index in range(len(symbols), VOCAB)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, **flags} for id, text in enumerate(SPECIAL)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {symbol: id for id, symbol in enumerate(symbols)}, "merges": []},
    }
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": template})
    )


def _part(name, *shape, bias=False):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _layers(prefix, layer, count=LAYERS):
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in layer.items()}


def _attention(dim, width=HIDDEN, bias=False, head_norms=False):
    shapes = _part("self_attn.o_proj", HIDDEN, HEADS * dim)
    for name, count in (("q", HEADS), ("k", KEYS), ("v", KEYS)):
        shapes |= _part(f"self_attn.{name}_proj", count * dim, width, bias=bias)
    if head_norms:
        shapes |= _part("self_attn.q_norm", dim) | _part("self_attn.k_norm", dim)
    return shapes


def _mlp(name="mlp", inner=INNER):
    widening = _part(f"{name}.gate_proj", inner, HIDDEN) | _part(f"{name}.up_proj", inner, HIDDEN)
    return widening | _part(f"{name}.down_proj", HIDDEN, inner)


_NORMS = _part("input_layernorm", HIDDEN) | _part("post_attention_layernorm", HIDDEN)
_HEAD = _part("lm_head", VOCAB, HIDDEN)
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": POSITIONS,
}
_DECODER = _SIZES | {"num_key_value_heads": KEYS, "eos_token_id": 2}


def _body(layer, prefix="model", count=LAYERS):
    ends = _part("embed_tokens", VOCAB, HIDDEN) | _part("norm", HIDDEN)
    return _under(prefix, ends | _layers("layers", _NORMS | layer, count))


def _named(kind, architecture, sizes=_DECODER, **settings):
    return {"model_type": kind, "architectures": [architecture]} | sizes | settings


def _llama():
    rope = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    config = _named("llama", "LlamaForCausalLM", rope_theta=5e4, rope_scaling=rope, num_hidden_layers=4)
    return config, _body(_attention(24) | _mlp(), count=4) | _HEAD


def _mistral():
    config = _named("mistral", "MistralForCausalLM", sliding_window=70, head_dim=64, rms_norm_eps=1e-3)
    return config, _body(_attention(64) | _mlp()) | _HEAD


def _qwen2():
    window = {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1}
    config = _named("qwen2", "Qwen2ForCausalLM", tie_word_embeddings=True, **window)
    return config, _body(_attention(24, bias=True) | _mlp())


def _qwen3(architecture="Qwen3ForCausalLM"):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 128}
    config = _named("qwen3", architecture, head_dim=32, rope_parameters=rope)
    return config, _body(_attention(32, head_norms=True) | _mlp()) | _HEAD


def _qwen3_moe():
    """A dense layer, one of separate experts, and one of stacked experts."""
    mixture = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    }
    config = _named("qwen3_moe", "Qwen3MoeForCausalLM", num_hidden_layers=3, mlp_only_layers=[0], **mixture)
    separate = _part("gate", 4, HIDDEN)
    for index in range(4):
        separate |= _mlp(f"experts.{index}", 64)
    stacked = {"experts.gate_up_proj": (4, 128, HIDDEN), "experts.down_proj": (4, HIDDEN, 64)}
    shapes = _body(_attention(24, head_norms=True), count=3) | _HEAD | _mlp("model.layers.0.mlp")
    shapes |= _under("model.layers.1.mlp", separate)
    return config, shapes | _under("model.layers.2.mlp", stacked | _part("gate", 4, HIDDEN))


def _gemma3_text(prefix="model"):
    own = {"head_dim": 32, "sliding_window": 40, "sliding_window_pattern": 2, "query_pre_attn_scalar": 200}
    config = _named("gemma3_text", "Gemma3ForCausalLM", **own)
    norms = _part("pre_feedforward_layernorm", HIDDEN) | _part("post_feedforward_layernorm", HIDDEN)
    return config, _body(_attention(32, head_norms=True) | _mlp() | norms, prefix)


def _gemma3():
    text, shapes = _gemma3_text("language_model.model")
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return _named("gemma3", "Gemma3ForConditionalGeneration", {}, text_config=text), shapes


def _phi3():
    rope = {"type": "longrope", "short_factor": [1 + index / 4 for index in range(9)]}
    lengths = {"max_position_embeddings": 4 * POSITIONS, "original_max_position_embeddings": POSITIONS}
    config = _named("phi3", "Phi3ForCausalLM", partial_rotary_factor=0.75, rope_scaling=rope, **lengths)
    layer = _part("self_attn.qkv_proj", 192, HIDDEN) | _part("self_attn.o_proj", HIDDEN, HIDDEN)
    layer |= _part("mlp.gate_up_proj", 2 * INNER, HIDDEN) | _part("mlp.down_proj", HIDDEN, INNER)
    return config | {"sliding_window": 100}, _body(layer) | _HEAD


def _gpt2():
    sizes = {"vocab_size": VOCAB, "n_embd": HIDDEN, "n_inner": INNER, "n_layer": LAYERS, "n_head": HEADS}
    config = _named("gpt2", "GPT2LMHeadModel", sizes, n_positions=POSITIONS, eos_token_id=2)
    layer = _part("ln_1", HIDDEN, bias=True) | _part("ln_2", HIDDEN, bias=True)
    for name, inputs, outputs in (
        ("attn.c_attn", HIDDEN, 3 * HIDDEN),
        ("attn.c_proj", HIDDEN, HIDDEN),
        ("mlp.c_fc", HIDDEN, INNER),
        ("mlp.c_proj", INNER, HIDDEN),
    ):
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
    ends = _part("wte", VOCAB, HIDDEN) | _part("wpe", POSITIONS, HIDDEN) | _part("ln_f", HIDDEN, bias=True)
    return config | {"scale_attn_by_inverse_layer_idx": True}, _under(
        "transformer", ends | _layers("h", layer)
    )


def _idefics3():
    tower = {
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
    }
    tower |= {"image_size": 32, "patch_size": 4}
    parts = {"text_config": {"model_type": "llama"} | _DECODER, "vision_config": tower}
    config = _named("idefics3", "Idefics3ForConditionalGeneration", parts, image_token_id=3, scale_factor=2)
    layer = _part("mlp.fc1", 80, 48, bias=True) | _part("mlp.fc2", 48, 80, bias=True)
    layer |= _part("layer_norm1", 48, bias=True) | _part("layer_norm2", 48, bias=True)
    for name in ("q", "k", "v", "out"):
        layer |= _part(f"self_attn.{name}_proj", 48, 48, bias=True)
    vision = _layers("encoder.layers", layer) | _part("post_layernorm", 48, bias=True)
    vision |= _part("embeddings.patch_embedding", 48, 3, 4, 4, bias=True)
    vision |= _part("embeddings.position_embedding", 64, 48)
    shapes = _body(_attention(24) | _mlp(), "model.text_model") | _HEAD | _under("model.vision_model", vision)
    return config, shapes | _part("model.connector.modality_projection.proj", HIDDEN, 4 * 48)


def _encoder(prefix, layers, names, segments, classifier=()):
    square, norm = (HIDDEN, HIDDEN), (HIDDEN,)
    sizes = (square, square, square, square, norm, (INNER, HIDDEN), (HIDDEN, INNER), norm)
    layer = {}
    for name, shape in zip(names.split(), sizes, strict=True):
        layer |= _part(name, *shape, bias=True)
    tables = _part("word_embeddings", VOCAB, HIDDEN) | _part("position_embeddings", POSITIONS, HIDDEN)
    tables |= _part("LayerNorm", HIDDEN, bias=True)
    if segments:
        tables |= _part("token_type_embeddings", segments, HIDDEN)
    shapes = _under(prefix, _under("embeddings", tables) | _layers(layers, layer))
    for name, outputs in classifier:
        shapes |= _part(name, outputs, HIDDEN, bias=True)
    return shapes


_BERT = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
)
_DISTILBERT = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"
)


def _bert():
    return _named("bert", "BertModel", _SIZES), _encoder("bert", "encoder.layer", _BERT, 2)


def _roberta():
    config = _named("roberta", "RobertaModel", _SIZES, type_vocab_size=1, pad_token_id=0, layer_norm_eps=1e-5)
    return config, _encoder("roberta", "encoder.layer", _BERT, 1)


def _xlm_roberta():
    config = _named("xlm-roberta", "XLMRobertaForSequenceClassification", _SIZES, num_labels=1)
    classifier = (("classifier.dense", HIDDEN), ("classifier.out_proj", 1))
    return config, _encoder("roberta", "encoder.layer", _BERT, 2, classifier)


def _distilbert():
    sizes = {"vocab_size": VOCAB, "dim": HIDDEN, "hidden_dim": INNER, "n_layers": LAYERS, "n_heads": HEADS}
    config = _named("distilbert", "DistilBertForSequenceClassification", sizes, num_labels=3)
    classifier = (("pre_classifier", HIDDEN), ("classifier", 3))
    return config, _encoder("distilbert", "transformer.layer", _DISTILBERT, 0, classifier)


def _qwen3_embedder():
    return _qwen3("Qwen3Model")


def _llama_reward():
    config = _named("llama", "LlamaForSequenceClassification", num_labels=2, pad_token_id=0)
    return config, _body(_attention(24) | _mlp()) | _part("score", 2, HIDDEN)


def _eagle():
    config = _named("llama", "LlamaForCausalLM", num_hidden_layers=1)
    return config, _layers("layers", _attention(24) | _mlp() | _NORMS, 1) | _part("fc", HIDDEN, 2 * HIDDEN)


def _eagle3():
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    config = _named("llama", "LlamaForCausalLMEagle3", num_hidden_layers=1, eagle_config=taps)
    layer = _attention(24, 2 * HIDDEN) | _mlp() | _NORMS | _part("hidden_norm", HIDDEN)
    return config, _under("midlayer", layer) | _part("fc", HIDDEN, 3 * HIDDEN) | _part("norm", HIDDEN)


def save(folder, family, dtype="BF16"):
    """`family` is one of `DECODERS` or `POOLED`, or a head for llama: `eagle` or `eagle3`."""
    config, shapes = globals()[f"_{family.replace('-', '_')}"]()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _save_tensors(folder / "model.safetensors", shapes, dtype)
    _save_tokenizer(folder)
    if family == "idefics3":
        processor = {
            "do_resize": False,
            "max_image_size": {"longest_edge": 32},
            "image_mean": [0.4, 0.5, 0.6],
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def save_adapter(folder):
    """A LoRA adapter for every projection of llama's first two layers."""
    layer = {}
    for name, (outputs, inputs) in (_attention(24) | _mlp()).items():
        module = name.removesuffix(".weight")
        layer |= _part(f"{module}.lora_A", 4, inputs) | _part(f"{module}.lora_B", outputs, 4)
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6}))
    _save_tensors(
        folder / "adapter_model.safetensors", _layers("base_model.model.model.layers", layer), "F32"
    )
    return folder
