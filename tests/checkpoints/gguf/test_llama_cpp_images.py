"""A model and its `mmproj` file give the logprobs that llama-server gives after the same picture."""

import base64
import copy
import itertools
import string

import numpy as np
import pytest
import torch

from tests.checkpoints.gguf.files import convert, needs_llama_cpp
from tests.checkpoints.gguf.test_llama_cpp import (
    BYTE_LEVEL,
    KINDS,
    assert_logprobs_agree,
    llama_server,
    needs_programs,
    save_byte_level_tokenizer,
)
from tests.checkpoints.gguf.test_towers import ANY_TOKENIZER, MOST_TOKENS, as_published
from tests.frontend.images import towers
from tests.frontend.images.pictures import noise, saved
from tests.frontend.images.test_towers import open_engine
from tests.models.checker import _divergences
from tests.models.rounded import run_rounded
from tests.models.tiny import edit_config, edit_tensors

pytestmark = [needs_llama_cpp, needs_programs]
# With others, llama.cpp leaves some frequencies on a fourth axis, where text does not turn them.
EVEN_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
FAMILIES = {
    "qwen3_5": {"linear_value_head_dim": 32},
    "qwen3_vl": {"rope_parameters": EVEN_SECTIONS},
    "gemma4 E": {"hidden_size": 1536},  # by which llama.cpp knows that an image's tokens are causal
    "gemma4 large": {},
    "gemma4_unified": {},
}
PICTURES = {"qwen": noise(80, 64), "gemma4": noise(120, 84)}  # which neither side scales
LENGTH = 40
# The converter names no activation for Gemma 4's tower, so llama.cpp would take the wrong one.
WITH_GELU = """
from conversion.gemma import Gemma4VisionAudioModel as Tower
write = Tower.set_gguf_parameters
Tower.set_gguf_parameters = lambda self: (write(self), self.gguf_writer.add_vision_use_gelu(True))
"""


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")
    folders = [root / family for family in FAMILIES]
    with pytest.MonkeyPatch.context() as patch:
        for family in (
            "gemma4 E",
            "gemma4 large",
        ):  # llama.cpp takes only towers with the published proportions
            *others, tower = towers.FAMILIES[family]
            patch.setitem(
                towers.FAMILIES, family, (*others, tower | {"head_dim": 16, "num_key_value_heads": 4})
            )
        for folder in folders:
            towers.save(folder, folder.name, torch.float32, **copy.deepcopy(FAMILIES[folder.name]))
            as_published(folder, folder.name)
    sound = {"model.embed_audio.embedding_projection.weight": torch.zeros(128, 640)}  # which it insists on
    edit_tensors(root / "gemma4_unified/model.safetensors", lambda tensors: tensors | sound)
    edit_config(root / "gemma4_unified", audio_config={"audio_embed_dim": 640})
    convert(folders, "--outtype", "f32", "--mmproj", first=WITH_GELU)
    for folder in folders:
        folder.with_suffix(".gguf").rename(root / f"mmproj-{folder.name}.gguf")
    convert(folders[:1], "--outtype", "f32", "--no-mtp", first=ANY_TOKENIZER)
    convert(folders[1:], "--outtype", "f32", first=ANY_TOKENIZER)
    return root


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_after_a_picture_agree_with_llama_cpp(converted, family, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<picture>")
    kind, folder, vocabulary = towers.kind_of(family), converted / family, towers.tokens_of(family)
    file, picture, every_id = folder.with_suffix(".gguf"), PICTURES[kind], list(range(301))
    letters = [[vocabulary.index(letter), 100] for letter in string.ascii_lowercase]  # each is a whole token
    prompt = {
        "prompt_string": "see<picture>it",
        "multimodal_data": [base64.b64encode(saved(picture)).decode()],
    }
    with llama_server(file, tmp_path, "--mmproj", converted / f"mmproj-{family}.gguf") as post:
        reply = post("/completion", prompt=prompt, n_predict=LENGTH, n_probs=301, logit_bias=letters, seed=1)
    theirs = np.full((LENGTH, 301), -100.0)
    for row, step in zip(theirs, reply["completion_probabilities"], strict=True):
        for entry in step["top_logprobs"]:
            row[entry["id"]] = entry["logprob"]

    text = f"{'<bos>' * (kind != 'qwen')}see{towers._MARKS[kind]}it{reply['content'][:-1]}"
    options = {"max_new_tokens": 1, "logprob_start_len": 0, "token_ids_logprob": every_id}
    with open_engine(file, tokenizer_path=folder, image_max_tokens=MOST_TOKENS[kind]) as engine:
        [own] = engine.generate(text, image_data=[picture], **options)
    assert len(own.prompt_ids) == reply["tokens_evaluated"] + LENGTH - 1
    entries = (*own.prompt_logprobs, *own.logprobs)[-LENGTH:]
    found = _divergences(theirs, np.array([[value for value, _ in entry.chosen] for entry in entries]))

    reference = towers.Reference(folder, towers.inputs_of(family, picture))
    exact, noisy = reference(torch.tensor([own.prompt_ids])), run_rounded(reference, own.prompt_ids, "f32")
    explained = _divergences(exact.logits[0, -LENGTH:], noisy.logits[0, -LENGTH:])
    assert found.median() < 1.5 * 2 * explained.median()  # llama.cpp's towers round to float16 in places


def test_qwen3_vls_logprobs_of_text_agree_too(model_dir, tmp_path):
    folders = [tmp_path / "qwen3_vl", tmp_path / "qwen3_vl_moe"]
    for folder in folders:
        changes = BYTE_LEVEL | {"rope_parameters": EVEN_SECTIONS.copy()}
        as_published(towers.save(folder, folder.name, torch.float32, **changes), folder.name)
        save_byte_level_tokenizer(folder, model_dir)
    convert(folders, "--outtype", "f32")
    for folder, kind in itertools.product(folders, KINDS):
        assert_logprobs_agree(folder, kind, tmp_path, reference_of=lambda path: towers.Reference(path, {}))
