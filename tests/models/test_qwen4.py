"""Qwen4's table of n-grams, its GGUF form and its refusals. `test_recent_families.py` checks the rest."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.cuda.test_refusals import open_cuda
from tests.checkpoints.gguf.files import Type, convert, needs_llama_cpp, random_blocks, write
from tests.checkpoints.gguf.test_architectures import assert_close
from tests.checkpoints.gguf.test_llama_cpp import (
    needs_programs,
    run,
    save_byte_level_tokenizer,
    their_logprobs,
)
from tests.frontend.control.helpers import answer
from tests.frontend.control.helpers import bits as reply_bits
from tests.models import recent
from tests.models.checker import _divergences, check_logits
from tests.models.rounded import run_rounded
from tests.models.tiny import TOKENS, edit_config, load, logits_of, reference_of
from tests.worker.pages.split.helpers import new_prompt
from tests.worker.pages.tiers.test_tiers import OPTIONS, on_disk, wait_until_written
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.disk_table import DiskTable
from tokenloom._checkpoints.revision import Revision
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

NGRAMS = "model.layers.2.ple.ple_embedding"
TABLE = f"{NGRAMS}.ngram_embedding"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    recent.save(folder := tmp_path_factory.mktemp("qwen4"), "qwen4_moe")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def loaded(folder, checkpoint=None, **settings):
    config = EngineConfig(model_path=str(folder), threads=1, max_total_tokens=1024, **settings)
    return load_model(config, lambda done, total: None, checkpoint)


def bits(model):
    return logits_of(model.runner, TOKENS[:100], groups=model.groups).tobytes()


def test_an_end_of_text_cuts_the_ngrams(folder):
    """The indexer has no choice to make, so the bound is as tight as for any family."""
    edit_config(folder, indexer_budget=1024)
    check_logits(reference_of(folder), folder, [2 if token % 4 == 0 else token for token in TOKENS])


def test_float32_weights_show_that_the_indexer_chooses_as_transformers_does(tmp_path):
    """Attention is in the last layer, so a close choice that goes the other way changes only its token."""
    kinds = ["linear_attention", "linear_attention", recent.FULL]
    reference = recent.save(tmp_path, "qwen4", torch.float32, layer_types=kinds)
    found = logits_of(load(tmp_path, threads=1))
    exact = reference(torch.tensor([TOKENS])).logits[0].numpy()
    errors = np.linalg.norm(found - exact, axis=1)
    assert np.mean(errors > errors[:48].max()) < 0.15  # the first tokens see all keys


def test_a_table_that_is_cut_short_in_use_is_an_error(folder):
    model = loaded(folder)
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(OSError, match="cut short"):
        bits(model)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(f"{TABLE}.shard_2.weight"), "do not fit their table"),
        (lambda tensors: tensors.pop(f"{TABLE}.shard_1.weight"), "no tensor .*shard_1"),
        (lambda tensors: tensors.pop(f"{NGRAMS}.layer_multipliers"), "no tensor .*layer_multipliers"),
        (lambda tensors: tensors[f"{NGRAMS}.ngram_heads_vocab_sizes"].zero_(), "do not fit their table"),
        (lambda tensors: tensors.update({f"{TABLE}.shard_1.weight": torch.ones(299, 32)}), "one float type"),
    ],
)
def test_a_damaged_table_is_refused(folder, edit, cause):
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=cause):
        loaded(folder)


@pytest.mark.parametrize("names", [[f"{TABLE}.weight"], [f"{TABLE}.shard_{i}.weight" for i in range(3)]])
def test_a_table_in_fp8_with_one_scale_gives_the_bits_of_its_values(folder, names):
    tensors, scale = load_file(folder / "model.safetensors"), torch.tensor([3e-3], dtype=torch.bfloat16)
    table = torch.cat([tensors.pop(f"{TABLE}.shard_{index}.weight") for index in range(3)])
    parts = (table / scale).to(torch.float8_e4m3fn).chunk(len(names))
    codes = {name: part.clone() for name, part in zip(names, parts, strict=True)}
    values = {name: each.float() * scale.float() for name, each in codes.items()}
    save_file(tensors | values, folder / "model.safetensors")
    expected = bits(loaded(folder))

    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    tensors |= codes | {f"{TABLE}.weight_scale": scale}
    save_file(tensors, folder / "model.safetensors")
    assert bits(loaded(folder, Revision(folder))) == expected

    save_file(tensors | {f"{names[-1]}_scale_inv": scale * 2}, folder / "model.safetensors")
    with pytest.raises(StartupError, match="FP8 with a single scale"):
        loaded(folder)


def test_a_table_cannot_be_sent(folder):
    name, sent = f"{TABLE}.shard_0.weight", folder / "sent"
    save_file({name: load_file(folder / "model.safetensors")[name]}, sent)
    with pytest.raises(StartupError, match="only be updated from disk"):
        loaded(folder, Revision(folder, [sent]))


@pytest.mark.parametrize("kind", [Type.IQ4_NL, Type.Q8_0, Type.Q4_K, Type.IQ3_S])
def test_a_quantized_table_gives_its_exact_rows_or_is_refused(tmp_path, kind):
    blocks, rows = random_blocks(kind, (50, 256)), np.array([49, 0, 7, 7, 31])
    metadata = {"general.architecture": "qwen3", "qwen3.block_count": 1}
    checkpoint = Checkpoint(write(tmp_path / "model.gguf", metadata, {"token_embd.weight": blocks}))
    if kind == Type.IQ3_S:
        with pytest.raises(StartupError, match="row by row"):
            DiskTable(checkpoint, ["model.embed_tokens.weight"], 256)
    else:
        read = DiskTable(checkpoint, ["model.embed_tokens.weight"], 256).open()
        assert np.array_equal(read(rows), gguf.dequantize(*blocks)[rows])


def test_its_pages_come_back_from_the_disk_into_shards(folder, tiny_model, tmp_path):
    for file in tiny_model.glob("tokenizer*"):
        shutil.copy(file, folder)
    prompt = new_prompt()
    with on_disk(folder, tmp_path / "pages", max_total_tokens=1024) as engine:
        expected = answer(engine, prompt)
        wait_until_written(engine)
    with on_disk(folder, tmp_path / "pages", max_total_tokens=1024, tp_size=2, threads=2) as engine:
        [reply] = engine.generate(prompt, **OPTIONS)
    assert (reply_bits(reply), reply.cached_tokens) == (expected, 192)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, model_dir):
    """Every expert is used, so that another order of sums tips no choice of one."""
    folder = tmp_path_factory.mktemp("converted") / "model"
    sizes = {"vocab_size": 49152, "num_experts_per_tok": 6, "linear_value_head_dim": 32}
    recent.save(folder, "qwen4_moe", torch.float32, "qwen4_exp_text", **sizes)
    save_byte_level_tokenizer(folder, model_dir)
    convert([folder], "--outtype", "f32")
    return folder


@needs_llama_cpp
def test_a_file_from_the_converter_gives_its_checkpoints_logits(converted):
    paths = f"{converted}.gguf", converted
    assert_close(*(logits_of(load(path, threads=1), TOKENS[:120]) for path in paths))


@needs_llama_cpp
@needs_programs
@pytest.mark.parametrize("kind", ["F32", "Q4_K_M"])
def test_logprobs_agree_with_llama_cpp(converted, kind, tmp_path):
    """Within the indexer's budget. Past it, llama.cpp sees up to three keys that transformers does not."""
    file, precision, sides = shutil.copy(f"{converted}.gguf", tmp_path), "f32", 1
    gguf.GGUFReader(file, "r+").fields["qwen4exp.attention.indexer.top_k"].parts[-1][0] = 1024
    if kind != "F32":
        run("llama-quantize", file, tmp_path / "quantized.gguf", kind, 1)
        file, precision, sides = tmp_path / "quantized.gguf", "blocks", 2
    tokens, theirs = their_logprobs(file, tmp_path)
    reference, scored = reference_of(converted), slice(len(tokens) // 2, -1)
    reference.model.layers[1].self_attn.indexer.token_budget = 1024
    found = _divergences(theirs, logits_of(load(file, threads=1), tokens)[scored])
    exact, noisy = reference(torch.tensor([tokens])), run_rounded(reference, tokens, precision)
    explained = _divergences(exact.logits[0, scored], noisy.logits[0, scored])
    assert found.median() < 1.5 * sides * explained.median()


@pytest.mark.parametrize("algorithm", ["NEXTN", "EAGLE"])
def test_its_multi_token_head_is_refused_by_name(original, algorithm):
    with pytest.raises(StartupError, match="model_type 'qwen4_moe_text'"):
        loaded(original, speculative_algorithm=algorithm)


def test_cuda_refuses_it_by_the_name_of_an_op(original):
    with pytest.raises(StartupError, match=r"--device cuda cannot run this model's \w+ op"):
        load_model(EngineConfig(model_path=str(original)), print, opener=lambda _, graph: open_cuda(graph))
