"""A GGUF file of each type, with each feature."""

import io
import shutil
import zipfile

import gguf
import httpx
import numpy as np
import pytest
import tokenizers
import torch

import tokenloom
from tests.api.grpc.clients import connect
from tests.checkpoints.gguf.files import Type, contents, random_blocks, write
from tests.frontend.control.helpers import save_tiny
from tests.models.adapters import save_adapter
from tests.models.checker import check_same_bits
from tests.models.tiny import TOKENS, load, logits_of, save_model
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.weights import BLOCKS
from tokenloom._protocol.errors import StartupError

SIZES = {"hidden_size": 256, "intermediate_size": 256}
NAMES = ["F16", "BF16", *map(str.upper, BLOCKS), "IQ3_S", "IQ1_M", "TQ1_0"]  # and one of each widened form
MIXED = ["Q4_K", "Q6_K", "Q5_0", "Q8_0", "IQ3_S", "F16"]
PROMPTS = [TOKENS[:90], TOKENS[100:107]]
OPTIONS = {"max_new_tokens": 12, "temperature": 1.0, "seed": 1, "return_logprob": True, "ignore_eos": True}
SETTINGS = {"threads": 1, "max_total_tokens": 1024}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"), **SIZES)


def quantized(folder, path, names, seed=0, architecture="llama", as_floats=False, **more):
    """The matrices take the types in turn. `as_floats` writes their values instead."""
    metadata, tensors = contents(folder, architecture)
    for index, (name, values) in enumerate(sorted(tensors.items())):
        kind = Type[names[index % len(names)]]
        if values.ndim > 1 and "gate_inp" not in name:
            is_float = kind in (Type.F16, Type.BF16)
            rows = (
                gguf.quantize(values, kind)
                if is_float
                else random_blocks(kind, values.shape, seed + index)[0]
            )
            tensors[name] = gguf.dequantize(rows, kind) if as_floats else (rows, kind)
    return write(path, metadata | more, tensors)


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    return quantized(original, tmp_path_factory.mktemp("mixed") / "model.gguf", MIXED)


@pytest.fixture(scope="module")
def engine(file):
    with tokenloom.Engine(file, **SETTINGS) as running:
        yield running


def replies(engine, **options):
    return [(reply.token_ids, reply.logprobs) for reply in engine.generate(PROMPTS, **OPTIONS | options)]


def assert_computes_its_values(file, floats):
    """Only the inputs of each product are rounded, to 8 bits, while other weights would give other logits."""
    found, expected = (logits_of(load(path, threads=1), TOKENS[:64]) for path in (file, floats))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.1


@pytest.mark.parametrize("name", NAMES)
def test_a_type_computes_its_values_with_the_same_bits_on_every_path(original, tmp_path, name):
    file = quantized(original, tmp_path / "model.gguf", [name])
    assert_computes_its_values(file, quantized(original, tmp_path / "floats.gguf", [name], as_floats=True))
    check_same_bits(file)


@pytest.mark.parametrize(
    ("architecture", "model_type", "settings"),
    [
        ("qwen3moe", "qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}),
        ("phi3", "phi3", {}),
        ("gpt2", "gpt2", {"n_inner": 256}),
    ],
)
def test_stacked_and_joined_matrices_of_mixed_types(tmp_path, architecture, model_type, settings):
    save_model(tmp_path, model_type, **SIZES | settings)
    file, floats = (
        quantized(tmp_path, tmp_path / f"{as_floats}.gguf", MIXED, 0, architecture, as_floats)
        for as_floats in (False, True)
    )
    assert_computes_its_values(file, floats)
    check_same_bits(file)


@pytest.mark.parametrize("name", ["Q4_K", "IQ3_S"])
def test_a_scale_that_is_nan_is_refused(original, tmp_path, name):
    metadata, tensors = contents(original)
    rows, _ = tensors["blk.1.ffn_up.weight"] = random_blocks(Type[name], (256, 256))
    rows[200, :2] = 255
    with pytest.raises(StartupError, match=r"blk\.1\.ffn_up\.weight"):
        load(write(tmp_path / "model.gguf", metadata, tensors))


def test_cuda_refuses_quantized_weights_by_name(file):
    from tokenloom._backends.cuda.weights import Matrix

    with pytest.raises(StartupError, match=r"--device cuda cannot run .* q8_0"):
        Matrix([[Checkpoint(file).projection("model.layers.0.self_attn.q_proj", 256, 256, False)]])


def test_the_file_alone_gives_the_templates_and_defaults_and_keeps_its_name(original, tmp_path, start_server):
    more = {"general.sampling.top_k": 1, "general.sampling.temp": 0.6}
    more |= {"tokenizer.chat_templates": ["loud"], "tokenizer.chat_template.loud": "{{ eos_token }}!"}
    file = quantized(original, tmp_path / "model.gguf", MIXED, **more).rename(tmp_path / "sha256-0")
    with start_server(
        "--threads", 1, "--max-total-tokens", 1024, "--chat-template", "loud", model=file
    ) as server:
        client = httpx.Client(base_url=server.url, timeout=120)
        assert client.get("/v1/models").json()["data"][0]["id"] == str(file)
        assert client.get("/get_model_info").json()["model_path"] == str(file)
        request = {"messages": [{"role": "user", "content": "A long question"}], "max_tokens": 8}
        usual, greedy = (
            client.post("/v1/chat/completions", json=request | options).json()
            for options in ({}, {"temperature": 0})
        )
        assert usual["choices"][0]["message"] == greedy["choices"][0]["message"]
        assert usual["usage"]["prompt_tokens"] == 2
        assert "Loading weights" in server.log()


def test_a_router_is_sent_the_files_that_it_needs(file, start_server):
    flags = "--grpc-port", 0, "--threads", 1, "--max-total-tokens", 1024
    with start_server(*flags, model=file) as server, connect(server, None) as rpc:
        data = b"".join(chunk.data for chunk in rpc.scheduler.GetTokenizer())
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert set(files) == {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).token_to_id("</s>") == 2


def test_a_grammar_works_after_the_file_is_gone(file, tmp_path):
    with tokenloom.Engine(shutil.copy(file, tmp_path), **SETTINGS) as engine:
        (tmp_path / file.name).unlink()
        assert engine.generate("Well?", regex="yes|no", max_new_tokens=8)[0].text in ("yes", "no")


def test_shards_with_an_adapter_give_the_same_bits(engine, file, original, tmp_path):
    save_adapter(original, tmp_path)
    engine.load_lora_adapter("tuned", tmp_path)
    plain, tuned = replies(engine), replies(engine, lora_path="tuned")
    assert plain != tuned
    with tokenloom.Engine(
        file, tp_size=2, lora_paths={"tuned": str(tmp_path)}, **SETTINGS | {"threads": 2}
    ) as sharded:
        assert (replies(sharded), replies(sharded, lora_path="tuned")) == (plain, tuned)


def test_a_gguf_model_drafts_for_a_checkpoint(original, tmp_path):
    draft = write(tmp_path / "draft.gguf", *contents(original))
    check_same_bits(original, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft}
    with tokenloom.Engine(original, **SETTINGS | drafting) as engine:
        assert len(replies(engine)) == 2


def test_the_disk_tier_serves_a_later_start(engine, file, tmp_path):
    tier = {"enable_hierarchical_cache": True, "hicache_storage_dir": tmp_path, **SETTINGS}
    with tokenloom.Engine(file, **tier) as first:
        assert replies(first) == replies(engine)
    with tokenloom.Engine(file, **tier) as second:
        assert second.generate([PROMPTS[0]], max_new_tokens=1)[0].cached_tokens >= 64
        assert replies(second) == replies(engine)


def test_sleep_and_updates(engine, file, original, tmp_path):
    before = replies(engine)
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert replies(engine) == before

    with pytest.raises(tokenloom.RequestError, match=r"model\.norm\.weight cannot be sent to a GGUF model"):
        engine.update_weights_from_tensor({"model.norm.weight": torch.ones(256)})
    wider = save_tiny(tmp_path / "wider", **SIZES | {"intermediate_size": 512})
    with pytest.raises(tokenloom.RequestError, match="of another model"):
        engine.update_weights_from_disk(quantized(wider, tmp_path / "wider.gguf", MIXED))
    assert replies(engine) == before

    engine.update_weights_from_disk(quantized(original, tmp_path / "other.gguf", ["Q5_K"]))
    assert replies(engine) != before
    engine.update_weights_from_disk(file)
    assert replies(engine) == before
