"""A real model on real text, against transformers in float32 and against llama.cpp's formats."""

import pytest
from transformers import AutoTokenizer

from benchmarks.fidelity import mean_kl, q4_0, q8_0, tokenloom_logits, torch_logits
from tests.models.checker import assert_logits_explained
from tests.models.tiny import load, reference_of
from tests.support import PROJECT


@pytest.fixture(scope="module")
def texts(model_dir):
    text = (PROJECT / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(model_dir).encode(" ".join(text.split()))
    return [tokens[:400], tokens[1000:1400]]


@pytest.fixture(scope="module")
def reference(model_dir, texts):
    return torch_logits(model_dir, texts)


def test_default_precision(model_dir, texts):
    found = tokenloom_logits(model_dir, texts[:1], None)
    assert_logits_explained(found, reference_of(model_dir), texts[0], "bf16", trained=True)


@pytest.mark.parametrize(("quantization", "rounding"), [("int8", q8_0), ("int4", q4_0)])
def test_quantized_is_no_worse_than_llama_cpp(model_dir, texts, reference, quantization, rounding):
    theirs = mean_kl(reference, torch_logits(model_dir, texts, rounding))
    assert mean_kl(reference, tokenloom_logits(model_dir, texts, quantization)) <= theirs


def test_int4_takes_no_more_bytes_than_q4_0(model_dir):
    matrices = load(model_dir, quantization="int4").matrices
    ours = sum(matrix.bytes.size for group in matrices.values() for matrix in group)
    theirs = sum(
        matrix.outputs * matrix.width / 32 * (34 if name == "head" else 18)
        for name, group in matrices.items()
        for matrix in group
    )
    assert ours <= theirs
