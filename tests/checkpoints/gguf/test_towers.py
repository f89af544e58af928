"""The towers of Qwen and Gemma, from the `mmproj` files that llama.cpp's converter writes."""

import base64
import json
import re
import shutil

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.checkpoints.gguf.files import convert, needs_llama_cpp, write
from tests.checkpoints.gguf.test_llama_cpp import llama_server, needs_programs
from tests.frontend.images import towers
from tests.frontend.images.pictures import noise, saved
from tests.frontend.images.test_generation import EXACT
from tests.frontend.images.test_towers import SEVERAL, assert_as_transformers, load, open_engine
from tests.models.checker import _divergences
from tests.models.rounded import run_rounded
from tests.models.tiny import edit_config, edit_tensors
from tokenloom import StartupError
from tokenloom._checkpoints.gguf.towers import tower_name

# The converter takes only the tokenizers that it knows. The tests use the checkpoint's own.
ANY_TOKENIZER = "from conversion.base import TextModel\nTextModel.get_vocab_base_pre = lambda *_: 'qwen35'\n"
CHANGES = {
    "qwen3_5": {"linear_value_head_dim": 32},  # llama.cpp takes only square states
    # It does not turn a frequency that lies past its axis's section, where transformers turns it by time.
    "qwen3_vl": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    },
}
MOST_TOKENS = {"qwen": 100, "gemma3": None, "gemma4": 70}  # as in the checkpoints; a file does not say


def as_published(folder, family):
    """Where transformers now saves a checkpoint in a way that the converter does not know."""
    config = json.loads((folder / "config.json").read_text())
    if family == "gemma3":
        edit_config(folder, file="preprocessor_config.json", image_seq_length=49)
        edit_tensors(
            folder / "model.safetensors",
            lambda tensors: {
                name.replace("_tower.", "_tower.vision_model."): x for name, x in tensors.items()
            },
        )
    if family == "gemma4_unified":
        edit_config(folder, audio_config={"audio_embed_dim": 64})
        edit_config(folder, text_config=config["text_config"] | {"moe_intermediate_size": None})
    if family == "qwen3_vl_moe":
        edit_tensors(
            folder / "model.safetensors",
            lambda tensors: {
                name: x.mT.contiguous()
                if ".experts." in name and x.shape[1] == (192 if "up" in name else 128)
                else x
                for name, x in tensors.items()
            },
        )


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    folders = [root / family.replace(" ", "_") for family in towers.FAMILIES]
    for family, folder in zip(towers.FAMILIES, folders, strict=True):
        towers.save(folder, family, **CHANGES.get(family.removesuffix("_moe"), {}))
        as_published(folder, family)
    convert(folders, "--outtype", "bf16", "--mmproj")
    for folder in folders:
        folder.with_suffix(".gguf").rename(root / f"mmproj-{folder.name}.gguf")
    hybrids = [folder for folder in folders if "qwen3_5" in folder.name]
    convert(hybrids, "--outtype", "bf16", "--no-mtp", first=ANY_TOKENIZER)
    convert([folder for folder in folders if folder not in hybrids], "--outtype", "bf16", first=ANY_TOKENIZER)
    return root


@needs_llama_cpp
@pytest.mark.parametrize("family", towers.FAMILIES)
def test_the_two_files_are_their_checkpoint(converted, family):
    folder = converted / family.replace(" ", "_")
    file, most = folder.with_suffix(".gguf"), MOST_TOKENS[towers.kind_of(family)]
    ours, theirs = load(file, image_max_tokens=most).vision, load(folder).vision
    assert replace(ours.tiling, processor="") == replace(theirs.tiling, processor="")  # spelled otherwise
    tile = np.asarray(noise(*ours.tiling.pixels_of((7, 7 if family == "gemma3" else 4))))
    # The converter widens some tensors, and the inputs of those are then not rounded.
    np.testing.assert_allclose(ours.encode(tile), wanted := theirs.encode(tile), atol=0.05 * wanted.std())
    with open_engine(file, image_max_tokens=most, tokenizer_path=folder) as engine:
        assert_as_transformers(engine, family, folder, SEVERAL)


@needs_llama_cpp
@needs_programs
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "qwen3_vl_moe", "gemma3"])
def test_the_token_after_an_image_agrees_with_llama_cpp(converted, family, tmp_path, monkeypatch):
    """The picture has a size that neither side changes."""
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<media>")
    folder, file = converted / family, converted / f"{family}.gguf"
    picture, count = (noise(56, 56), 49) if family == "gemma3" else (noise(80, 64), 80)
    ids, data = (
        [4, towers.OPENER, *[towers.IMAGE] * count, towers.CLOSER, 4, 2],
        base64.b64encode(saved(picture)),
    )
    with llama_server(file, tmp_path, "--mmproj", converted / f"mmproj-{family}.gguf", "--no-warmup") as post:
        prompt = {"prompt_string": "<mask><media><mask><bos>", "multimodal_data": [data.decode()]}
        answer = post("/completion", prompt=prompt, n_predict=1, n_probs=301, logit_bias=[[4, 100]])
    entries = sorted(answer["completion_probabilities"][0]["top_logprobs"], key=lambda entry: entry["id"])
    assert answer["tokens_evaluated"] == len(ids)
    with open_engine(file, tokenizer_path=folder) as engine:
        options = {"max_new_tokens": 1, "return_logprob": True, "token_ids_logprob": list(range(301))}
        [ours] = engine.generate(ids, image_data=picture, **options)[0].logprobs
    found = _divergences([entry["logprob"] for entry in entries], [value for value, _ in ours.chosen])
    reference = towers.Reference(folder, towers.inputs_of(family, picture))
    explained = _divergences(
        reference(torch.tensor([ids])).logits, run_rounded(reference, ids, "bf16").logits
    )
    assert found < 2 * 4 * explained.median()  # both sides round, and one token may be four times the usual


@needs_llama_cpp
def test_a_projector_is_found_or_named_and_a_wrong_one_is_refused(converted, tmp_path):
    file = shutil.copy(converted / "qwen3_vl.gguf", tmp_path / "Seer-UD-Q4_K_XL.gguf")
    own = converted / "mmproj-qwen3_vl.gguf"
    assert "--mmproj" in load(file).image_refusal
    with open_engine(file, mmproj=own, tp_size=2, threads=2, image_max_tokens=100) as engine:
        images = [part for part in SEVERAL if not isinstance(part, str)]
        prompt = "<|vision_start|><|image_pad|><|vision_end|>" * 3
        [before] = engine.generate(prompt, image_data=images, **EXACT)
        engine.update_weights_from_disk(file)
        [after] = engine.generate(prompt, image_data=images, **EXACT)
        assert (after.logprobs, after.cached_tokens) == (before.logprobs, 0)

    shutil.copy(own, beside := tmp_path / "mmproj-F16.gguf")
    assert load(file).vision
    metadata = {"general.architecture": "clip", "clip.projector_type": "qwen3vl_merger"}
    narrow = write(tmp_path / "narrow.gguf", metadata | {"clip.vision.projection_dim": 64}, {})
    (tmp_path / "cut.gguf").write_bytes(own.read_bytes()[:-999])
    for wrong, cause in (
        (converted / "mmproj-gemma3.gguf", "'gemma3' .* does not suit a qwen3vl model"),
        (converted / "mmproj-qwen3_5.gguf", "deepstack_visual_indexes"),
        (narrow, "for a model of width 64"),
        (tmp_path / "cut.gguf", "truncated"),
    ):
        with pytest.raises(StartupError, match=cause):
            load(file, mmproj=str(wrong))
        shutil.copy(wrong, beside)
        assert re.search(cause, load(file).image_refusal)


@needs_llama_cpp
def test_a_quantized_projector_stays_near_its_original(converted, tmp_path):
    links = [tmp_path / family for family in ("qwen3_vl", "gemma4_E")]
    for link in links:
        link.symlink_to(converted / link.name)
    convert(links, "--outtype", "q8_0", "--mmproj")
    for link in links:
        file = converted / f"{link.name}.gguf"
        exact, rounded = load(file).vision, load(file, mmproj=f"{link}.gguf").vision
        tile = np.asarray(noise(*exact.tiling.pixels_of((7, 4))))
        assert 0 < (rounded.encode(tile) - exact.encode(tile)).std() < 0.1 * exact.encode(tile).std()


def test_a_projector_of_the_models_name_comes_before_one_of_none():
    names = ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-A-2B-f16.gguf"]
    assert tower_name("A-2B-Q8_0.gguf", names) == names[2]
    assert tower_name("A-7B-Q8_0.gguf", names) == names[1]
    assert tower_name("A-7B-Q8_0.gguf", names[2:]) is None
