import numpy as np
import pytest
import torch
import xxhash

from tests.models.tiny import PAGES, TOKENS, load, logits_of, save_llama
from tokenloom._backends.cpu import _core
from tokenloom._backends.runner import Span
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.errors import StartupError

PRECISIONS = [None, "int8", "int4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder)
    return folder


def test_the_core_and_the_scheduler_agree_on_a_page():
    assert _core.PAGE_TOKENS == PAGE_TOKENS


@pytest.mark.parametrize("quantization", PRECISIONS)
def test_same_bits_on_every_instruction_set(folder, quantization, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_GIB", "0")
    digests = set()
    for isa in _core.usable_isas():
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        runner = load(folder, quantization=quantization)
        assert runner.device.isa == isa
        digests.add(xxhash.xxh3_128_digest(logits_of(runner)))
    assert len(digests) == 1


@pytest.mark.parametrize("quantization", PRECISIONS)
def test_same_bits_for_any_chunking_and_thread_count(folder, quantization):
    expected = logits_of(load(folder, quantization=quantization, threads=1))
    for chunk, threads in [(1, 2), (5, 3), (23, 1), (24, 7), (255, 2)]:
        found = logits_of(load(folder, quantization=quantization, threads=threads), chunk=chunk)
        assert found.tobytes() == expected.tobytes()


def test_sequences_that_share_pages_get_the_bits_they_get_alone(folder):
    runner = load(folder)
    tails = [[index] * (1 + index % 3) for index in range(40)]
    alone = [logits_of(runner, TOKENS[:530] + tail)[-1] for tail in tails]
    for index in range(len(tails)):
        runner.copy_page(16, 20 + index)
    spans = [Span(tail, 530, [*PAGES[:16], 20 + index]) for index, tail in enumerate(tails)]
    runner.forward(spans, (np.cumsum([len(tail) for tail in tails]) - 1).tolist())
    assert runner.logits(0, len(tails)).tobytes() == np.stack(alone).tobytes()


def test_what_a_page_held_before_changes_nothing(folder):
    runner = load(folder)
    expected = logits_of(runner, TOKENS[:5])
    for poison in (np.nan, np.inf, 3e38):
        runner.forward([Span(TOKENS[:32], 0, PAGES, np.full((32, 128), poison, np.float32))], [])
        assert logits_of(runner, TOKENS[:5]).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_dtype_bfloat16_gives_the_bits_of_a_checkpoint_saved_that_way(tmp_path, dtype):
    def round_norms(model):
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16() if parameter.dim() == 1 else parameter)

    save_llama(tmp_path / "wide", dtype=dtype, edit=round_norms).bfloat16().save_pretrained(
        tmp_path / "narrow"
    )
    expected = logits_of(load(tmp_path / "narrow"), TOKENS[:40]).tobytes()
    assert logits_of(load(tmp_path / "wide", dtype="bfloat16"), TOKENS[:40]).tobytes() == expected
    assert logits_of(load(tmp_path / "wide"), TOKENS[:40]).tobytes() != expected


def test_packing_bfloat16_loses_nothing():
    weights = torch.randn(96, 640, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights[::9, ::11] *= 1e-9
    weights[3, 5] = 0
    device, ones = _core.Device(1), np.ones(640, np.float32)
    matrix = _core.Matrix(device, _core.Format.bf12, 96, 640, False)
    matrix.pack([weights.view(torch.uint8).numpy()], _core.Dtype.bf16, ones)
    assert matrix.bytes.size == weights.numel() * 1.5

    program, norm = _core.Program(device), _core.RowNorm(ones)
    x = program.add_slot(640)
    program.add_lookup(_core.Lookup(matrix, ones, _core.LookupBy.token), x)
    program.set_head(
        _core.Linear(matrix, norm, np.zeros(0, np.float32), False, _core.Activation.none), x, norm
    )
    program.forward([Span([0] * 640, 0, [], np.eye(640, dtype=np.float32))], list(range(640)))
    columns = [program.logits(first, 160).copy() for first in range(0, 640, 160)]
    assert np.array_equal(np.concatenate(columns).T, weights.float().numpy())


@pytest.mark.parametrize(
    ("span", "outputs"),
    [
        (Span([301], 0, [0]), [0]),
        (Span([-1], 0, [0]), [0]),
        (Span([1], 0, [128]), [0]),
        (Span([1], 32, [0]), [0]),
        (Span([1], -1, [0]), [0]),
        (Span([], 0, [0]), []),
        (Span([1], 0, [0]), [1]),
        (Span([1, 2], 0, [0]), [1, 0]),
        (Span([1], 0, [0], np.zeros((2, 128), np.float32)), [0]),
    ],
)
def test_a_step_that_would_leave_its_memory_is_refused(folder, span, outputs):
    with pytest.raises((IndexError, ValueError)):
        load(folder).forward([span], outputs)


def test_an_instruction_set_that_this_cpu_lacks_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_ISA", "altivec")
    with pytest.raises(StartupError, match=r"altivec.*scalar"):
        load(folder)
