"""Pictures that the tests draw, and a tiny random Idefics3 to show them to."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, Idefics3Config, Idefics3ForConditionalGeneration, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support import download_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE, TILE_TOKENS = 32, 16


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts, detail=None):
    """A message in OpenAI's shape, of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part), "detail": detail}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def reference_inputs(processor, *parts, **options):
    """What transformers gives its model for the same message."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=text, images=[images], return_tensors="pt", **options)


def make_processor(image_seq_len=TILE_TOKENS, **settings):
    tokenizer = AutoTokenizer.from_pretrained(download_model(SMOLVLM))
    images = Idefics3ImageProcessorPil(**settings)
    return Idefics3Processor(images, tokenizer, image_seq_len, chat_template=tokenizer.chat_template)


def save_tiny(folder):
    """Returns the saved model in float32, and its processor."""
    shared = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": 1024, **shared},
        vision_config={"image_size": EDGE, "patch_size": 4, **shared, "hidden_size": 48},
        image_token_id=49190,
        pad_token_id=2,
        scale_factor=2,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    processor = make_processor(
        size={"longest_edge": 3 * EDGE},
        max_image_size={"longest_edge": EDGE},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.5, 0.4],
    )
    processor.save_pretrained(folder)
    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False), processor


def shared_pixels(pid):
    """How many blocks of pixels a process has open or mapped."""
    links = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        try:
            links.append(os.readlink(entry))
        except FileNotFoundError:
            continue
    lines = [*links, *Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return sum("memfd:tokenloom-pixels" in line for line in lines)
