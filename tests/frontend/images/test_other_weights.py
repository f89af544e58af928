"""Images together with an adapter, and a vision tower with large key biases."""

import shutil

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from tests.frontend.images.pictures import noise, reference_inputs, user
from tests.models.tiny import edit_tensors
from tokenloom import Engine

PARTS = (noise(100, 60, 1), "What is this?")
WATCHED = list(range(0, 49280, 997))


def logprobs(engine, **options):
    options |= {"max_new_tokens": 1, "logprob_start_len": 0, "token_ids_logprob": WATCHED}
    [reply] = engine.chat([user(*PARTS)], **options)
    entries = (*reply.prompt_logprobs[1:], *reply.logprobs)
    return np.array([[value for value, _ in entry.chosen] for entry in entries])


def error(found, model, processor):
    expected = model(**reference_inputs(processor, *PARTS)).logits[0].log_softmax(-1)[:, WATCHED]
    return np.abs(found - expected.numpy()).max()


def test_an_adapter_trained_on_text_reads_images_as_in_peft(tiny, engine, tmp_path):
    """Its targets match in the vision tower too, where it has stayed at zero."""
    base = type(tiny.model).from_pretrained(tiny.folder, dtype=torch.float32)
    torch.manual_seed(0)
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"])).requires_grad_(False)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and "text_model" in name:
            parameter.normal_(std=0.3)
    adapted.save_pretrained(tmp_path)
    engine.load_lora_adapter("tuned", str(tmp_path))
    assert error(logprobs(engine), adapted, tiny.processor) > 0.5
    assert error(logprobs(engine, lora_path="tuned"), adapted, tiny.processor) < 0.08


def test_a_large_key_bias_costs_the_tower_no_precision(tiny, tmp_path):
    """Softmax cancels it, so the reference is the same."""
    folder = shutil.copytree(tiny.folder, tmp_path / "biased")
    edit_tensors(
        folder / "model.safetensors",
        lambda all: all | {name: all[name] + 300 for name in all if name.endswith("k_proj.bias")},
    )
    with Engine(folder, threads=1, max_total_tokens=1024) as engine:
        assert error(logprobs(engine), tiny.model, tiny.processor) < 0.08
