"""SmolVLM from its two files."""

import json
import shutil

import gguf
import pytest
from safetensors.torch import load_file, save_file

import tokenloom
from tests.checkpoints.gguf.files import contents, convert, needs_llama_cpp, write
from tests.frontend.images.pictures import noise, save_tiny, user
from tokenloom._checkpoints.gguf.projector import projector_name

VISION = {
    "image_size": 32,
    "preproc_image_size": 96,
    "patch_size": 4,
    "embedding_length": 48,
    "block_count": 2,
    "attention.head_count": 2,
    "attention.layer_norm_epsilon": 1e-6,
    "projector.scale_factor": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing") / "original"
    model, processor = save_tiny(folder)
    model.config.text_config.architectures = ["VLlama3ForCausalLM"]  # the converter goes by it
    model.save_pretrained(folder)  # in float32, as the GGUF files will be
    processor.image_processor.save_pretrained(folder)
    return folder


def reply(path):
    with tokenloom.Engine(path, threads=1, max_total_tokens=1024) as engine:
        found = engine.chat(
            [user(noise(70, 40), "What is it?")], max_new_tokens=4, temperature=0, return_logprob=True
        )[0]
    return found.prompt_ids, found.logprobs


@pytest.fixture(scope="module")
def expected(original):
    return reply(original)


@pytest.mark.parametrize("is_early", [False, True])
def test_the_projector_beside_the_model_gives_its_checkpoints_bits(original, expected, tmp_path, is_early):
    text, tensors = shutil.copytree(original, tmp_path / "text"), load_file(original / "model.safetensors")
    seeing = [name for name in tensors if "vision_model" in name or "connector" in name]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    tower = {names.get_name(name, (".weight", ".bias")): tensors.pop(name).numpy() for name in seeing}
    if is_early:
        tower = {
            name.replace("_up", "_x").replace("_down", "_up").replace("_x", "_down"): tower[name]
            for name in tower
        }
    metadata = {"general.architecture": "clip", "clip.projector_type": "idefics3"}
    write(
        tmp_path / "mmproj-seer-f16.gguf",
        metadata | {f"clip.vision.{key}": VISION[key] for key in VISION},
        tower,
    )

    save_file(
        {name.replace("text_model.", ""): tensors[name] for name in tensors}, text / "model.safetensors"
    )
    (text / "config.json").write_text(
        json.dumps(json.loads((original / "config.json").read_text())["text_config"])
    )
    metadata, tensors = contents(text)
    metadata |= {
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.chat_template": (text / "chat_template.jinja").read_text(),
    }
    assert reply(write(tmp_path / "seer-F32.gguf", metadata, tensors)) == expected


@needs_llama_cpp
def test_the_converters_two_files(original, expected):
    convert([original], "--outtype", "f32", "--mmproj")
    original.with_suffix(".gguf").rename(original.with_name("mmproj-original.gguf"))
    convert([original], "--outtype", "f32")
    assert reply(original.with_suffix(".gguf")) == expected


def test_a_projector_is_found_by_its_models_name():
    files = ["mmproj-A-2B-f16.gguf", "mmproj-A-2B-Q8_0.gguf", "mmproj-A-2B-Video-f16.gguf"]
    assert projector_name("A-2B-f16.gguf", files) == files[0]
    assert projector_name("A-2B-Q4_K_M-00001-of-00002.gguf", files) == files[1]
    assert projector_name("A-7B-Q8_0.gguf", files) is None
