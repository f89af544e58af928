"""Images for Qwen and Gemma, from their checkpoints."""

import asyncio
import copy
import json
import shutil
from functools import cache

import httpx
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers.image_utils import SizeDict

from tests.executor.drafting.multi_token_heads import TorchHead
from tests.executor.harness import Harness
from tests.frontend.images import towers
from tests.frontend.images.pictures import noise, user
from tests.frontend.images.test_generation import EXACT, bits
from tests.frontend.images.towers import FAMILIES, IMAGE, QWEN_CELL, Reference, edit_tower, inputs_of
from tests.models import tiny
from tests.models.checker import assert_logits_explained
from tests.models.tiny import edit_config, edit_tensors
from tokenloom import Engine, RequestError, StartupError
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.image_features import ImageReader
from tokenloom._frontend.chat.template import checkpoint_templates
from tokenloom._frontend.images.scaling import ScaledLayout
from tokenloom._models import loader
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.images import Tiles
from tokenloom._protocol.worker import LogprobOptions

TEXT = "the quick brown fox jumps over the lazy dog.\n"
ONE = (noise(90, 50, 4), TEXT)
SEVERAL = (TEXT, noise(100, 60, 1), " and ", noise(40, 190, 2), noise(9, 9, 3), TEXT)
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: towers.save(tmp_path_factory.mktemp("seeing"), family))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda family: shutil.copytree(saved(family), tmp_path / family)


def open_engine(path, **settings):
    return Engine(path, **{"threads": 1, "max_total_tokens": 8192} | settings)


def load(path, **settings):
    config = EngineConfig(model_path=str(path), threads=1, max_total_tokens=1024, **settings)
    return loader.load_model(config, lambda done, total: None)


def all_logprobs(engine, parts):
    """A chat's tokens, and every logprob after each of them, through the prompt and a reply."""
    options = {"max_new_tokens": 12, "ignore_eos": True, "seed": 1, "logit_bias": {IMAGE: -100}}
    [reply] = engine.chat([user(*parts)], logprob_start_len=0, token_ids_logprob=list(range(301)), **options)
    entries = (*reply.prompt_logprobs[1:], *reply.logprobs)
    return reply, np.array([[value for value, _ in entry.chosen] for entry in entries])


def assert_as_transformers(engine, family, folder, parts, precision="bf16"):
    inputs, (reply, logprobs) = inputs_of(family, *parts), all_logprobs(engine, parts)
    assert reply.prompt_ids == inputs["input_ids"][0].tolist()
    tokens = [*reply.prompt_ids, *reply.token_ids[:-1]]
    assert_logits_explained(logprobs, Reference(folder, inputs), tokens, precision)


@each_family
def test_a_chat_matches_transformers_with_the_same_bits_on_every_path(saved, family):
    folder, options = saved(family), EXACT | {"max_new_tokens": 70, "n": 2, "temperature": 0.3}
    chats = [[user(*parts)] for parts in (ONE, SEVERAL, (*SEVERAL[:3], ONE[0]), (TEXT,))]

    async def together(engine):
        return await asyncio.gather(*(engine.achat(chat, **options) for chat in chats))

    with open_engine(folder, speculative_algorithm="NONE", chunked_prefill_size=-1) as engine:
        for parts in ONE, SEVERAL:
            assert_as_transformers(engine, family, folder, parts)
        alone = [
            bits(engine.chat(chat, cache_salt=str(index), **options)) for index, chat in enumerate(chats)
        ]
        for _ in range(2):
            replies = asyncio.run(together(engine))
            assert list(map(bits, replies)) == alone
        assert [each[0].cached_tokens for each in replies] == [
            len(each[0].prompt_ids) - 1 for each in replies
        ]

        ids = inputs_of(family, *SEVERAL)["input_ids"][0].tolist()
        images = [part for part in SEVERAL if not isinstance(part, str)]
        assert bits(engine.generate(ids, image_data=images, **options)) == alone[1]

    with open_engine(folder, chunked_prefill_size=23, max_total_tokens=512, tp_size=2, threads=2) as cramped:
        assert list(map(bits, asyncio.run(together(cramped)))) == alone


def test_over_http(saved, start_server):
    folder, inputs = saved("qwen3_vl"), inputs_of("qwen3_vl", *SEVERAL)
    with start_server("--threads", 1, "--max-total-tokens", 1024, model=folder) as server:
        body = {"messages": [user(*SEVERAL)], "max_tokens": 1, "temperature": 0, "logprobs": True}
        answer = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
        assert httpx.get(f"{server.url}/model_info").json()["has_image_understanding"]
    expected = Reference(folder, inputs)(inputs["input_ids"]).logits[0, -1].log_softmax(-1).max().item()
    assert answer["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert answer["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4 E"])
def test_pictures_of_any_shape_are_scaled_as_by_transformers(saved, family):
    tower, processor = load(saved(family)).vision, towers.processor_of(family).image_processor
    sizes = [(1, 1), (3, 500), (700, 4), (4, 4), (12, 20), (76, 68), (84, 84), (333, 1000), (1001, 999)]
    for size in sizes + [(1, 4000), (4000, 3)] * family.startswith("gemma"):
        picture, layout = noise(*size), ScaledLayout(size, tower.tiling, False)
        theirs = processor([picture], input_data_format="channels_last", return_tensors="np")
        values = theirs["pixel_values"]
        if "image_position_ids" in theirs:
            grid = (theirs["image_position_ids"][0].max(0) + 1) // 3
            values = values[theirs["image_position_ids"][..., 0] >= 0]
        else:
            grid = theirs["image_grid_thw"][0, :0:-1] // 2 if "image_grid_thw" in theirs else (7, 7)
        assert layout.grids == [tuple(grid)]
        [tile] = layout.tiles(picture)
        ours = tower._levels[np.arange(3), np.frombuffer(tile, np.uint8).reshape(-1, 3)]
        np.testing.assert_array_equal(np.unique(ours), np.unique(values))
        assert ours.mean(dtype=float) == pytest.approx(values.mean(dtype=float), abs=1e-9)


def test_the_cost_of_an_image_is_bounded(copied):
    edit_config(folder := copied("qwen3_vl"), file="preprocessor_config.json", max_pixels=16384 * QWEN_CELL)
    assert load(folder).image_tiling.most_pixels == 1024 * QWEN_CELL

    def tokens(*size, **options):
        return engine.chat([user(noise(*size), **options)], max_new_tokens=1)[0].prompt_ids.count(IMAGE)

    with open_engine(folder, image_max_tokens=400) as engine:
        assert (tokens(900, 900), tokens(900, 900, detail="low"), tokens(4000, 20)) == (400, 64, 282)
        for parts, cause in (
            ([noise(4000, 19)], "no side that is more than 200 times"),
            ([noise(200, 200)] * 3, "context holds 1024"),
            ([ONE[0], "<|image_pad|>"], r"holds <\|image_pad\|>"),
        ):
            with pytest.raises(RequestError, match=cause):
                engine.chat([user(*parts)])
        with pytest.raises(RequestError, match="not the 1 runs of 66"):
            engine.generate([IMAGE] * 65, image_data=ONE[0])
        assert engine.chat([user("<|image_pad|>")], max_new_tokens=1)


def test_qwen3_vls_experts_are_read_as_they_were_published(saved, copied):
    def turn(tensors):
        """Whichever way transformers has saved them, this is the other."""
        return {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}

    edit_tensors((folder := copied("qwen3_vl_moe")) / "model.safetensors", turn)
    assert logits_of_text(folder) == logits_of_text(saved("qwen3_vl_moe"))


def logits_of_text(folder):
    return tiny.logits_of(tiny.load(folder, threads=1), tiny.TOKENS[:40]).tobytes()


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("qwen3_5", lambda f: edit_tower(f, hidden_act="quick_gelu"), "quick_gelu"),
        ("qwen3_5", lambda f: edit_tower(f, in_channels=4), "in_channels"),
        ("qwen3_5", lambda f: edit_tower(f, depth=4), "no tensor model.visual.blocks.3"),
        ("qwen3_5", lambda f: (f / "preprocessor_config.json").unlink(), "preprocessor_config.json"),
        ("qwen3_5", lambda f: edit_config(f, image_token_id=301), "outside the vocabulary"),
        ("qwen3_vl", lambda f: edit_tower(f, deepstack_visual_indexes=[2, 0]), "deepstack_visual_indexes"),
        ("qwen3_vl", lambda f: edit_processor(f, merge_size=3), "merge_size is 3"),
        ("gemma3", lambda f: edit_processor(f, do_pan_and_scan=True), "do_pan_and_scan"),
        ("gemma3", lambda f: edit_config(f, mm_tokens_per_image=50), "mm_tokens_per_image"),
        ("gemma4 E", lambda f: edit_processor(f, do_resize=False), "do_resize"),
        ("gemma4 E", lambda f: edit_processor(f, max_soft_tokens=560), "not of 560"),
    ],
)
def test_a_tower_that_cannot_be_served_leaves_the_text(saved, copied, family, edit, cause):
    edit(folder := copied(family))
    model = load(folder)
    assert model.vision is None and cause in model.image_refusal
    assert logits_of_text(folder) == logits_of_text(saved(family))


def test_gemma4_takes_a_size_without_effect_and_the_unified_models_default_attention(saved, copied):
    edit_processor(folder := copied("gemma4_unified"), size={"height": 224, "width": 224})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["use_bidirectional_attention"]
    edit_config(folder, text_config=text)
    tiling, usual = load(folder).image_tiling, load(saved("gemma4_unified")).image_tiling
    assert tiling.is_mutual and tiling.most_pixels == usual.most_pixels


def test_a_tower_leaves_the_tokenizers_template_in_use(saved, tmp_path):
    tiling = load(saved("gemma3")).image_tiling
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "stale"}))
    assert checkpoint_templates(tmp_path, {"chat_template": "tuned"}, tiling) == {"default": "tuned"}
    assert checkpoint_templates(tmp_path, {}, tiling) == {"default": "stale"}


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14, "image_size": 98}),
        ("qwen3_5", {"depth": 1, "num_heads": 2}),
        ("gemma4 large", {"num_hidden_layers": 1, "head_dim": 72}),
    ],
)
def test_the_uneven_sizes_of_published_towers(family, sizes, tmp_path, monkeypatch):
    """Their heads have 72 dimensions, and no vector's width divides 4,304 or a patch's 588 samples."""
    *rest, tower = FAMILIES[family]
    monkeypatch.setitem(
        FAMILIES, family, (*rest, tower | sizes | {"hidden_size": 144, "intermediate_size": 4304})
    )
    if family == "gemma3":
        monkeypatch.setattr(
            towers.processor_of(family).image_processor, "size", SizeDict(height=98, width=98)
        )
    folder = towers.save(tmp_path, family)
    with open_engine(folder) as engine:
        assert_as_transformers(engine, family, folder, ONE)


def edit_processor(folder, **changes):
    edit_config(folder, file="preprocessor_config.json", **changes)


def test_the_caller_is_told_why_an_image_is_refused(saved):
    with open_engine(saved("gemma3"), image_max_tokens=0) as engine:
        assert engine.chat([user(TEXT)], max_new_tokens=1)
        for send in lambda: engine.chat([user(*ONE)]), lambda: engine.generate("a", image_data=ONE[0]):
            with pytest.raises(RequestError, match=r"takes no images.*--image-max-tokens 0") as refusal:
                send()
            assert refusal.value.status == 400


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4 E"])
def test_no_tower_is_opened_for_cuda(saved, family, monkeypatch):
    on_cpu = loader.open_backend
    monkeypatch.setattr(
        loader, "open_backend", lambda config, graph: on_cpu(replace(config, device="cpu"), graph)
    )
    model = load(saved(family), device="cuda")
    assert model.vision is None and "--device cuda" in model.image_refusal


def test_a_flag_that_cannot_work_stops_the_start(saved, tiny_model):
    for folder, settings, cause in (
        (saved("gemma3"), {"image_max_tokens": 100}, "each of this model's images has 49"),
        (saved("gemma3"), {"mmproj": "mmproj.gguf"}, "--mmproj goes with a GGUF file"),
        (tiny_model, {"image_max_tokens": 100}, "needs a model that takes images"),
    ):
        with pytest.raises(StartupError, match=cause):
            load(folder, **settings)


def test_the_multi_token_head_has_the_positions_of_the_model(copied, monkeypatch):
    folder, inputs = copied("qwen3_5"), inputs_of("qwen3_5", *SEVERAL)
    reference = Reference(folder, inputs)
    whole, prompt = reference.model, inputs["input_ids"][0].tolist()
    text = copy.copy(reference)
    text._modules = {"model": whole.model.language_model, "lm_head": whole.lm_head}
    head = TorchHead(text).add_to(folder)

    def expected(tokens, guess, reads_images=True):
        """The head's logits after the tokens, and after the guess as well."""
        ids = torch.tensor([[*tokens, guess]])
        types = (torch.arange(ids.shape[1]) < len(prompt)) * (ids == IMAGE).long()
        features = whole.model(ids, **reference.inputs, mm_token_type_ids=types).last_hidden_state[:, :-2]
        places, _ = whole.model.get_rope_index(ids, types, inputs["image_grid_thw"])
        for end in len(tokens), len(tokens) + 1:
            embedded = head.mtp.pre_fc_norm_embedding(text.model.embed_tokens(ids[:, 1:end]))
            joined = head.mtp.fc(torch.cat([embedded, head.mtp.pre_fc_norm_hidden(features)], -1))
            given = places[..., : end - 1] if reads_images else None
            last = head.mtp(inputs_embeds=joined, position_ids=given, use_cache=False).last_hidden_state[
                :, -1:
            ]
            features = torch.cat([features, last], 1)
        return whole.lm_head(features[0, -2:]).numpy()

    settings = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2}
    model, found = load(folder, **settings), []
    logits = model.eagle_head.runner.logits
    monkeypatch.setattr(
        model.eagle_head.runner, "logits", lambda *rows: found.append(logits(*rows).copy()) or found[-1]
    )
    drafter = load_drafter(EngineConfig(model_path=str(folder), **settings), model)
    request = {"prompt": prompt, "max_new_tokens": 30, "tiles": tiles_of(model, prompt, SEVERAL)}
    reply = harness_of(model, speculator=Speculator(drafter, lambda: 0.0)).run(**request)
    assert reply.drafts.drafted and reply == harness_of(model).run(**request)

    ours, known = np.concatenate(found[:2]), ([*prompt, reply.tokens[0]], int(found[0].argmax()))
    assert np.abs(ours - expected(*known)).max() < 0.1 * ours.std()
    assert np.abs(ours - expected(*known, reads_images=False)).max(1).min() > 0.2 * ours.std()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4 large"])
def test_a_retraction_or_a_hit_inside_an_image_keeps_the_bits(saved, family):
    model, prompt = load(saved(family)), inputs_of(family, *ONE)["input_ids"][0].tolist()
    request = {
        "prompt": prompt,
        "tiles": tiles_of(model, prompt, ONE),
        "temperature": 1.0,
        "hidden_states": "last",
    }
    expected = harness_of(model).run(max_new_tokens=40, **request)
    for has_cache in True, False:
        harness = harness_of(model, chunked_prefill_size=9, disable_radix_cache=not has_cache)
        reply = harness.submit(max_new_tokens=40, **request)
        for steps in 3, 30:  # in the prompt, and in the reply
            for _ in range(steps):
                harness.step()
            assert harness._scheduler.retract_all() == 1
        harness.drain()
        assert reply == expected

    harness, inside = harness_of(model), prompt.index(IMAGE) + 30
    scored = request | {"max_new_tokens": 1, "logprobs": LogprobOptions(prompt_start=inside)}
    cold, warm = harness.run(**scored), harness.run(**scored)
    assert (warm, warm.cached_tokens) == (cold, inside)


def harness_of(model, **options):
    harness = Harness(model.runner, model.vocab_size, model.page_count, groups=model.groups, **options)
    harness.stepper._executor._images = ImageReader(model.vision)
    return harness


def tiles_of(model, prompt, parts):
    pictures = [part for part in parts if not isinstance(part, str)]
    layouts = [ScaledLayout(picture.size, model.image_tiling, False) for picture in pictures]
    return Tiles(
        starts=[index + 1 for index, token in enumerate(prompt) if token == towers.OPENER],
        digests=[bytes([index]) for index in range(len(pictures))],
        grids=[layout.grids[0] for layout in layouts],
        are_mutual=model.image_tiling.is_mutual,
        pixels=b"".join(next(layout.tiles(each)) for layout, each in zip(layouts, pictures, strict=True)),
    )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_split_server_gives_the_same_bits(saved, family):
    chats = [[user(*SEVERAL)], [user(TEXT, ONE[0])]]  # the second's last whole page ends inside its image
    with open_engine(saved(family)) as whole, open_engine(saved(family), disaggregation_mode="both") as split:
        for chat in chats:
            assert split.chat(chat, **EXACT)[0].logprobs == whole.chat(chat, **EXACT)[0].logprobs
