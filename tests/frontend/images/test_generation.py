"""A tiny random Idefics3 through `Engine`."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.frontend.chat.checkpoints import conversation, open_chat
from tests.frontend.images.pictures import EDGE, TILE_TOKENS, data_url, noise, reference_inputs, saved, user
from tests.support import copy_model
from tokenloom import Engine, RequestError, StartupError
from tokenloom._models.image_settings import read_image_settings
from tokenloom._protocol.generation import GenerationRequest

PARTS = (noise(100, 60, 1), "What differs between this and ", noise(40, 90, 2), noise(9, 9, 3), "?")
LONG = "The quick brown fox jumps over the lazy dog. " * 10
RED, BLUE = (Image.new("RGB", (50, 50), colour) for colour in ("red", "blue"))
EXACT = {"max_new_tokens": 12, "ignore_eos": True, "seed": 7, "return_logprob": True, "top_logprobs_num": 3}


def bits(replies):
    return [replace(reply, index=0, rid="", cached_tokens=0) for reply in replies]


@pytest.mark.parametrize("detail", [None, "low"])
def test_ids_and_logits_are_those_of_transformers(tiny, engine, detail):
    inputs = reference_inputs(tiny.processor, *PARTS, do_image_splitting=detail is None)
    watched = list(range(0, 49280, 997))
    [reply] = engine.chat(
        [user(*PARTS, detail=detail)], max_new_tokens=1, logprob_start_len=0, token_ids_logprob=watched
    )
    assert reply.prompt_ids == inputs.input_ids[0].tolist()
    expected = torch.log_softmax(tiny.model(**inputs).logits[0], -1)[:, watched].numpy()
    ours = [[value for value, _ in entry.chosen] for entry in (*reply.prompt_logprobs[1:], *reply.logprobs)]
    # Activations are rounded to bfloat16. Other pixels in the same places move a logprob by 1 or more.
    assert np.abs(ours - expected).max() < 0.08
    mirrored = tiny.model(**{**inputs, "pixel_values": inputs.pixel_values.flip(-1)}).logits[0]
    assert np.abs(ours - torch.log_softmax(mirrored, -1)[:, watched].numpy()).max() > 1


def test_every_way_of_sending_gives_the_same_reply(tiny, engine):
    picture = PARTS[0]
    expected = bits(engine.chat([user(picture, "Hi")], **EXACT))
    text = "<|im_start|>User:<image>Hi<end_of_utterance>\nAssistant:"
    laid_out = reference_inputs(tiny.processor, picture, "Hi").input_ids[0]
    for prompt, image in (
        (text, picture),
        (text, [saved(picture, "BMP")]),
        (engine.tokenize(text), {"url": data_url(picture)}),
        (laid_out, data_url(picture).partition(",")[2]),
    ):
        assert bits(engine.generate(prompt, image_data=image, **EXACT)) == expected


def test_the_cache_tells_images_apart(engine):
    chats = [[user(LONG)], *([user(LONG, square)] for square in (RED, BLUE, RED))]
    cold = [engine.chat(chat, cache_salt=f"cold {index}", **EXACT) for index, chat in enumerate(chats)]
    warm = [engine.chat(chat, **EXACT) for chat in chats]
    assert list(map(bits, warm)) == list(map(bits, cold))
    assert cold[1][0].logprobs != cold[2][0].logprobs
    _, red, blue, red_again = (replies[0] for replies in warm)
    first_tile = red.prompt_ids.index(49190)
    assert 100 < red.cached_tokens <= blue.cached_tokens == first_tile
    assert red_again.cached_tokens == len(red.prompt_ids) - 1


def test_same_bits_batched_chunked_retracted_and_drafted(tiny, engine):
    options = EXACT | {"max_new_tokens": 70, "n": 2, "return_hidden_states": "last"}
    chats = [[user(noise(60, 20, seed), LONG[: 40 * seed], noise(20, 50))] for seed in range(3)] + [
        [user(LONG)]
    ]
    alone = [bits(engine.chat(chat, **options)) for chat in chats]

    async def together(other):
        return await asyncio.gather(*(other.achat(chat, **options) for chat in chats))

    assert list(map(bits, asyncio.run(together(engine)))) == alone
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny.folder}
    with Engine(tiny.folder, threads=1, chunked_prefill_size=7, max_total_tokens=448, **draft) as cramped:
        assert list(map(bits, asyncio.run(together(cramped)))) == alone


def test_images_stand_in_any_turn_and_in_any_template(tiny, tmp_path):
    turns = [user(RED, "Hi"), {"role": "assistant", "content": "Red."}, user("And ", BLUE)]
    parts_only = (
        "{% for m in messages %}{% for p in m.content %}"
        "{% if p.type == 'image' %}<image>{% elif p.type == 'text' %}[{{ p.text }}]{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    tiling = read_image_settings(tiny.folder).tiling(49190, EDGE, TILE_TOKENS)
    strings_only = "{% for m in messages %}{{ m.content + '|' }}{% endfor %}"
    for index, (template, expected) in enumerate(
        [(parts_only, "<image>[Hi][Red.][And ]<image>"), (strings_only, "<image>\nHi|Red.|And \n<image>|")]
    ):
        older = json.dumps({"chat_template": template}).encode()
        files = {"chat_template.jinja": None, "chat_template.json": older}
        chat = open_chat(copy_model(tiny.folder, tmp_path / str(index), files), image_tiling=tiling)
        request = chat.prepare(conversation(*turns), GenerationRequest()).request
        assert request.text == expected
        assert [image.source for image in request.images] == [data_url(RED), data_url(BLUE)]


def test_samples_share_the_prompts_logprobs(engine):
    replies = engine.chat([user(RED, "Hi")], n=3, logprob_start_len=0, **EXACT)
    assert replies[0].prompt_logprobs == replies[2].prompt_logprobs
    assert [entry.token for entry in replies[2].prompt_logprobs] == replies[2].prompt_ids
    assert len({tuple(reply.token_ids) for reply in replies}) == 3


def test_what_does_not_fit_is_refused(engine):
    session = {"id": engine.open_session()}
    for prompt, options, reason in (
        ("Hi", {"image_data": RED}, "0 <image> tokens for 1 images"),
        ("<image><image>", {"image_data": RED}, "2 <image> tokens for 1 images"),
        ("<image>" * TILE_TOKENS, {"image_data": RED}, "not the 10 runs of 16"),
        ("<image>a" * TILE_TOKENS, {"image_data": {"url": RED, "detail": "low"}}, "not the 1 runs of 16"),
        ("<image>", {}, "but no image"),
        ([1, 49190], {}, "but no image"),
        ("<image><image>", {"image_data": [RED, b"GIF89a"]}, "Image 2 is damaged"),
        ("<image>", {"image_data": {"url": RED, "detail": "finest"}}, "Image 1 must be"),
        ("<image>" * 65, {"image_data": [RED] * 65}, "65 images"),
        ("<image>" * 7, {"image_data": [RED] * 7}, "context holds 1024"),
        ("<image>", {"image_data": RED, "session_params": session}, "A session takes no images"),
        ({"input_embeds": [[0.0] * 64]}, {"image_data": RED}, "input_embeds"),
    ):
        with pytest.raises(RequestError, match=reason) as refusal:
            engine.generate(prompt, **options)
        assert refusal.value.status == 400
    for message, reason in (
        (user("An <image> tag"), "holds <image>"),
        (user(RED, "<row_1_col_1>"), "holds <row_1_col_1>"),
        (user(RED, "<ima", "ge>"), "2 <image> tokens for 1 images"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "has no image_url"),
    ):
        with pytest.raises(RequestError, match=reason):
            engine.chat([message])
    with pytest.raises(RequestError, match="image_url parts"):
        engine.chat([user("Hi")], image_data=RED)


def test_a_bad_media_folder_stops_the_start(tiny, tmp_path):
    with pytest.raises(StartupError, match="not a folder"):
        Engine(tiny.folder, threads=1, allowed_local_media_path=tmp_path / "absent")
