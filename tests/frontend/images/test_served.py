"""Images over HTTP, and the real SmolVLM."""

import httpx
import openai
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import Idefics3ForConditionalGeneration

from tests.frontend.images.pictures import (
    SMOLVLM,
    data_url,
    make_processor,
    noise,
    reference_inputs,
    saved,
    user,
)
from tests.support import download_model


def test_smolvlm_reads_a_sign_as_transformers_does(start_server):
    sign = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(sign).text((200, 150), "LOOM 47", "navy", ImageFont.load_default(80), "mm")
    parts, folder = (sign, "What is written here?"), download_model(SMOLVLM)
    with start_server("--max-total-tokens", 512, model=folder) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        [choice] = client.chat.completions.create(
            model=str(folder),
            messages=[user(*parts, detail="low")],
            temperature=0,
            max_tokens=12,
            logprobs=True,
        ).choices
    assert "LOOM 47" in choice.message.content.upper()

    processor = make_processor(64, size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    inputs = reference_inputs(processor, *parts, do_image_splitting=False)
    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = expected.sequences[0, inputs.input_ids.shape[1] :]
    assert choice.message.content == processor.decode(tokens, skip_special_tokens=True)
    best = [torch.log_softmax(logits[0], -1).max().item() for logits in expected.logits]
    ours = [entry.logprob for entry in choice.logprobs.content]
    assert ours == pytest.approx(best[: len(ours)], abs=0.05)


def test_the_native_route_and_the_flags(tiny, start_server, tmp_path):
    first, second = noise(50, 40, 1), noise(50, 40, 2)
    (tmp_path / "first.png").write_bytes(saved(first))
    flags = "--threads", 1, "--max-total-tokens", 2048, "--allowed-local-media-path", tmp_path
    with (
        start_server(*flags, model=tiny.folder) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):

        def generate(text, image_data):
            params = {"max_new_tokens": 6, "temperature": 0}
            return client.post(
                "/generate", json={"text": text, "image_data": image_data, "sampling_params": params}
            )

        assert client.get("/model_info").json()["has_image_understanding"]
        assert client.get("/server_info").json()["allowed_local_media_path"] == str(tmp_path)
        texts = ["<image>", "<image> and <image>", "Hi"]
        images = [data_url(first), [data_url(second), {"url": "first.png"}], None]
        batch = [reply["output_ids"] for reply in generate(texts, images).json()]
        assert batch == [generate(*pair).json()["output_ids"] for pair in zip(texts, images, strict=True)]
        assert generate("<image>", "first.png").json()["output_ids"] == batch[0]

        corrupt = {"model": str(tiny.folder), "messages": [user(saved(first)[:999])], "stream": True}
        for response, reason in (
            (client.post("/v1/chat/completions", json=corrupt), "Image 1 is damaged"),
            (generate(texts, images[:2]), "2 entries for 3 prompts"),
            (generate("<image>", [[images[0]]]), "Image 1 must be"),
            (generate("<image>", f"{server.url}/health"), "--allowed-media-domains"),
        ):
            assert response.status_code == 400
            assert reason in response.text


def test_a_text_model_refuses_images(server):
    picture = noise(8, 8)
    for path, body in (
        ("/generate", {"text": "<image>", "image_data": data_url(picture)}),
        ("/v1/chat/completions", {"messages": [user(picture, "Hi")]}),
    ):
        response = httpx.post(server.url + path, json=body, timeout=120)
        assert response.status_code == 400
        assert "takes no images" in response.text
