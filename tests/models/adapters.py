"""Random LoRA adapters that peft writes."""

import torch
from peft import LoraConfig, get_peft_model

from tests.models.tiny import reference_of


def save_adapter(model_folder, folder, seed=0, **options):
    """Returns the adapted model. Both factors are random, so the adapter changes every reply."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    torch.manual_seed(seed)
    model = get_peft_model(reference_of(model_folder), config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    return model
