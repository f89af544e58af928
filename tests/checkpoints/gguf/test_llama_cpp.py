"""The families of 2026 as llama.cpp's converter writes them, and as its programs then run them.

LLAMA_CPP_BIN names the folder of llama-perplexity, llama-quantize and llama-server. See also `files.py`.
"""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from tests.checkpoints.gguf.files import convert, needs_llama_cpp
from tests.checkpoints.gguf.test_architectures import assert_close
from tests.checkpoints.gguf.test_recent_architectures import ARCHITECTURES, CHANGES, assert_same_model
from tests.executor.drafting import test_multi_token as heads
from tests.executor.drafting.multi_token_heads import TorchHead
from tests.frontend.pooling import test_recent_models as poolers
from tests.frontend.pooling.samples import TEXTS, assert_same_vectors
from tests.models import test_real_checkpoints as real
from tests.models.checker import _divergences
from tests.models.recent import YARN, save
from tests.models.rounded import run_rounded
from tests.models.tiny import edit_config, load, logits_of, reference_of, save_model
from tests.support import PROJECT, download_model, wait_until
from tokenloom import Engine

pytestmark = needs_llama_cpp
needs_programs = pytest.mark.skipif("LLAMA_CPP_BIN" not in os.environ, reason="LLAMA_CPP_BIN is not set")
PROGRAMS = Path(os.environ.get("LLAMA_CPP_BIN", ""))
EXACT = "--threads", "1", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"
KINDS = ["F32", "Q4_K_M"]
CONTEXT = 256  # far beyond every window, and the positions that YaRN stretches
BYTE_LEVEL = {"vocab_size": 49152}  # the converter takes only tokenizers that it knows, such as SmolLM2's
AS_LLAMA_CPP_NEEDS = {  # the published models are so too
    "qwen3_5": {"linear_value_head_dim": 32, "attention_bias": False},
    "qwen3_5_moe": {"linear_value_head_dim": 32},
    "granite 4": {"intermediate_size": 96},
    # It rounds the ends of YaRN's ramp, which the publisher does not. With this base they are whole.
    "gpt_oss": {"rope_parameters": YARN | {"rope_theta": 10766.0, "truncate": False}},
}
ENCODERS = {
    "gemma3_text": poolers.GEMMA_1 | BYTE_LEVEL,
    "modernbert": poolers.MODERNBERT | BYTE_LEVEL | {"bos_token_id": 1, "eos_token_id": 2, "sep_token_id": 2},
    "nomic_bert": {},
}
LETTERS = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz0123456789   "), 1536))
SENTENCES = TEXTS[2:4] + TEXTS[5:]


def save_byte_level_tokenizer(folder, model_dir):
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(model_dir / name, folder)


def save_gemma_tokenizer(folder):
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"abcdefghijklmnopqrstuvwxyz0123456789.,\u2581", "ab"]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    transformers.GemmaTokenizer(vocabulary, [("a", "b")]).save_pretrained(folder)


@pytest.fixture(scope="module")
def decoders(tmp_path_factory, model_dir):
    root = tmp_path_factory.mktemp("decoders")
    for family in ARCHITECTURES:
        folder, changes = root / family, CHANGES.get(family, {}) | AS_LLAMA_CPP_NEEDS.get(family, {})
        if family.startswith("gemma"):
            save(folder, family, torch.float32, **changes)
            save_gemma_tokenizer(folder)
            continue
        model = save(folder, family, torch.float32, **changes | BYTE_LEVEL)
        save_byte_level_tokenizer(folder, model_dir)
        if family in heads.ARCHITECTURES:
            TorchHead(model).add_to(folder, torch.float32)
    # The converter expects these as they were published.
    edit_config(root / "granite 4", layer_types=["attention"] * 2)
    unified = root / "gemma4_unified"
    edit_config(unified, architectures=["Gemma4UnifiedForConditionalGeneration"], moe_intermediate_size=None)
    # By this model_type, transformers would put Qwen's splitting rule on the tokenizer.
    moe = (root / "qwen3_5_moe/config.json").read_text()
    edit_config(root / "qwen3_5_moe", model_type="qwen3_5_text")
    convert(list(root.iterdir()), "--outtype", "f32")
    edit_config(unified, "architectures")
    (root / "qwen3_5_moe/config.json").write_text(moe)
    return root


@pytest.fixture(scope="module")
def encoders(tmp_path_factory, model_dir):
    root = tmp_path_factory.mktemp("encoders")
    for kind, settings in ENCODERS.items():
        poolers.save_encoder(root / kind, transformers.AutoModel, kind, **settings)
    edit_config(root / "nomic_bert", **poolers.NOMIC_PUBLISHED)  # the converter reads both spellings
    classifier = transformers.AutoModelForSequenceClassification
    poolers.save_encoder(root / "ranker", classifier, "modernbert", num_labels=1, **ENCODERS["modernbert"])
    save_model(root / "Qwen3-Reranker", "qwen3", torch.float32, head_dim=32, **BYTE_LEVEL)
    for name in "gemma3_text", "modernbert", "ranker", "Qwen3-Reranker":
        save_byte_level_tokenizer(root / name, model_dir)
    for name in "modernbert", "ranker":
        edit_config(root / name, layer_norm_eps=1e-5)  # as published, beside norm_eps
    edit_config(root / "ranker", file="tokenizer_config.json", sep_token="<|im_end|>")

    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    later = Pooling(64), Dense(64, 96, **plain), Dense(96, 64, **plain), Normalize()
    sentences = SentenceTransformer(modules=[Transformer(str(root / "gemma3_text")), *later], device="cpu")
    sentences.save_pretrained(str(root / "dense"), create_model_card=False)
    convert(list(root.iterdir()), "--outtype", "f32", "--sentence-transformers-dense-modules")
    return root


def run(program, *arguments):
    done = subprocess.run([PROGRAMS / program, *map(str, arguments)], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def their_logprobs(file, folder, text=LETTERS):
    """The first tokens of a text, and llama.cpp's logprobs after each of their second half but the last."""
    flags = "--ctx-size", CONTEXT, "--batch-size", CONTEXT, "--chunks", 1, "--prompt", text
    run("llama-perplexity", "--model", file, *EXACT, *flags, "--save-all-logits", folder / "logits")
    data = (folder / "logits").read_bytes()
    _, vocab_size, _, *tokens = np.frombuffer(data, "<i4", 3 + CONTEXT, 8).tolist()
    # A row has a step and a least value in float32, and then 16 bits for each token.
    rows = np.frombuffer(data, "<u2", offset=20 + 4 * CONTEXT).reshape(CONTEXT // 2 - 1, -1)
    step, least = np.hsplit(rows[:, :4].copy().view("<f4"), 2)
    return tokens, least + step * rows[:, 4 : 4 + vocab_size]


def assert_logprobs_agree(folder, kind, scratch, text=LETTERS, reference_of=reference_of):
    """In F32 only we round. With blocks both sides round their inputs, each adding its own divergence."""
    file, precision, sides = Path(f"{folder}.gguf"), "f32", 1
    if kind != "F32":
        run("llama-quantize", file, scratch / "quantized.gguf", kind, 1)
        file, precision, sides = scratch / "quantized.gguf", "blocks", 2
    tokens, theirs = their_logprobs(file, scratch, text)
    reference, scored = reference_of(folder), slice(CONTEXT // 2, -1)
    ours = logits_of(load(file, threads=1), tokens)[scored]
    found = _divergences(theirs, np.maximum(ours, ours.max(-1, keepdims=True) - 16))  # as theirs are stored
    exact, noisy = reference(torch.tensor([tokens])), run_rounded(reference, tokens, precision)
    explained = _divergences(exact.logits[0, scored], noisy.logits[0, scored])
    # As in `assert_logits_explained`. A mean would be swayed by a token whose experts nearly tie.
    for share in 0.5, 0.75:
        assert found.quantile(share) < 1.5 * sides * explained.quantile(share)
    return tokens


@contextlib.contextmanager
def llama_server(file, folder, *flags):
    """Yields a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = PROGRAMS / "llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([*command, *EXACT, *flags], stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text(errors="replace")[-2000:]
            with contextlib.suppress(httpx.TransportError):
                return http.get("/health").is_success

        try:
            wait_until(is_ready, "llama-server is ready")
            yield lambda path, **body: http.post(path, json=body).raise_for_status().json()
        finally:
            process.kill()


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_decoders_file_is_its_checkpoint(decoders, family):
    file, folder = decoders / f"{family}.gguf", decoders / family
    assert_same_model(family, file, folder)
    if family in heads.ARCHITECTURES:
        assert_close(heads.logits(file), heads.logits(folder))


def test_a_head_that_is_converted_alone_is_the_same(decoders, tmp_path):
    (tmp_path / "head").symlink_to(decoders / "qwen3_5")
    convert([tmp_path / "head"], "--outtype", "f32", "--mtp")
    file, head = decoders / "qwen3_5.gguf", str(tmp_path / "head.gguf")
    assert np.array_equal(heads.logits(file, speculative_draft_model_path=head), heads.logits(file))


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_file_is_its_checkpoint(encoders, name):
    assert np.array_equal(poolers.states(encoders / f"{name}.gguf"), poolers.states(encoders / name))


@needs_programs
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_logprobs_agree_with_llama_cpp(decoders, family, kind, tmp_path):
    assert_logprobs_agree(decoders / family, kind, tmp_path)


@needs_programs
def test_so_do_qwen4s(model_dir, tmp_path):
    """Within the indexer's budget. Beyond it, llama.cpp attends to more tokens than transformers does."""
    changes = {"model_type": "qwen4_exp_text", "linear_value_head_dim": 32, "indexer_budget": CONTEXT}
    save(folder := tmp_path / "model", "qwen4_moe", torch.float32, **changes | BYTE_LEVEL)
    save_byte_level_tokenizer(folder, model_dir)
    convert([folder], "--outtype", "f32")
    for kind in KINDS:
        assert_logprobs_agree(folder, kind, tmp_path)


@needs_programs
def test_so_do_the_real_granites_and_its_tokens(tmp_path):
    (folder := tmp_path / "granite").symlink_to(download_model(real.GRANITE))
    convert([folder], "--outtype", "bf16")
    text = " ".join((PROJECT / "LICENSE").read_text().split()[:600])
    tokens = assert_logprobs_agree(folder, "Q8_0", tmp_path, text)  # "blocks" has no step for every 256
    with Engine(tmp_path / "quantized.gguf", threads=1, max_total_tokens=1024) as engine:
        assert engine.tokenize(text)[:CONTEXT] == tokens


@needs_programs
@pytest.mark.parametrize("name", ENCODERS)
def test_every_state_of_an_encoder_agrees_with_llama_cpp(encoders, name, tmp_path):
    file = encoders / f"{name}.gguf"
    with llama_server(file, tmp_path, "--embeddings", "--pooling", "none") as post:
        [theirs] = post("/embeddings", input=poolers.IDS)
    assert_same_vectors(poolers.states(file), theirs["embedding"])


@needs_programs
def test_embedding_gemmas_vectors_agree_with_llama_cpp(encoders, tmp_path):
    file = encoders / "dense.gguf"
    with llama_server(file, tmp_path, "--embeddings") as post, Engine(file, threads=1) as engine:
        theirs = [each["embedding"] for each in post("/v1/embeddings", input=SENTENCES)["data"]]
        assert_same_vectors(engine.embed(SENTENCES), theirs)


@needs_programs
@pytest.mark.parametrize("name", ["ranker", "Qwen3-Reranker"])
def test_a_rerankers_scores_agree_with_llama_cpp(encoders, name, tmp_path):
    file = encoders / f"{name}.gguf"
    with llama_server(file, tmp_path, "--reranking") as post, Engine(file, threads=1) as engine:
        results = post("/v1/rerank", query="A film?", documents=SENTENCES)["results"]
        ours = engine.rerank("A film?", SENTENCES)
    theirs = np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])
    if name == "ranker":  # llama.cpp gives its logits
        theirs = 1 / (1 + np.exp(-theirs))
    assert np.ptp(theirs) > 0.01
    np.testing.assert_allclose(ours, theirs, atol=0.003)
