"""What a model that is large for its machine relies on. The files have holes, so they take no disk."""

import ctypes
import json
import mmap
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends import oracle
from tests.backends.coded import coded_weight
from tests.backends.test_cpu_memory import on_linux, resident_mib
from tests.graph.parts import mixture_of
from tests.models import recent
from tests.models.test_qwen4 import NGRAMS, TABLE, bits, loaded
from tests.models.tiny import edit_config, save_llama
from tokenloom._backends.cpu import machine
from tokenloom._backends.runner import Span
from tokenloom._checkpoints.tensor import Tensor
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Expert, Projection, Supplied
from tokenloom._protocol.errors import StartupError


def save_with_hole(folder, tensors, name, skipped):
    """Replaces the checkpoint with one whose tensor `name` begins with so many more rows of zeros."""
    (folder / "model.safetensors").unlink()
    table = tensors.pop(name)
    rows, count = table.view(torch.uint8).numpy(), skipped + len(table)
    entry = {"dtype": "BF16", "shape": [count, table.shape[1]], "data_offsets": [0, count * rows.shape[1]]}
    header = json.dumps({name: entry}).encode()
    with (folder / "table").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(skipped * rows.shape[1], 1)
        file.write(rows.tobytes())
    save_file(tensors, folder / "rest")
    index = {"weight_map": {name: "table"} | dict.fromkeys(tensors, "rest")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_model_larger_than_the_free_memory_is_refused_with_the_sizes_before_it_loads(tmp_path, monkeypatch):
    save_llama(tmp_path, tie_word_embeddings=True)
    save_with_hole(tmp_path, load_file(tmp_path / "model.safetensors"), "model.embed_tokens.weight", 1 << 30)
    edit_config(tmp_path, vocab_size=301 + (1 << 30))
    read = Tensor.read
    monkeypatch.setattr(Tensor, "read", lambda self: pytest.fail("read") if self.shape[1:] else read(self))
    monkeypatch.setattr(machine, "available_bytes", lambda: 3 << 30)
    sizes = r"needs 200\.13 GiB and 3\.00 GiB is available\. Its weights take 200\.00 GiB"  # at 12.5 bits
    with pytest.raises(StartupError, match=sizes):
        loaded(tmp_path)


@on_linux
def test_a_terabyte_of_ngrams_takes_no_memory(tmp_path):
    recent.save(tmp_path, "qwen4_moe")
    small, tensors, skipped = loaded(tmp_path), load_file(tmp_path / "model.safetensors"), 1 << 34
    tensors[f"{TABLE}.weight"] = torch.cat([tensors.pop(f"{TABLE}.shard_{i}.weight") for i in range(3)])
    tensors[f"{NGRAMS}.ngram_heads_offsets"] += skipped
    save_with_hole(tmp_path, tensors, f"{TABLE}.weight", skipped)
    before, large = resident_mib(), loaded(tmp_path)
    (tmp_path / "table").unlink()  # it stays open
    assert large.weight_bytes == small.weight_bytes
    assert bits(large) == bits(small)
    assert resident_mib() - before < 200


class Watch:
    """Gives an array's whole pages back to the system, and then tells whether any has been read."""

    def __init__(self, array):
        lead, self._libc = -array.ctypes.data % mmap.PAGESIZE, ctypes.CDLL(None)
        self._pages = (array.size - lead) // mmap.PAGESIZE
        self._range = ctypes.c_void_p(array.ctypes.data + lead), ctypes.c_size_t(self._pages * mmap.PAGESIZE)
        self._libc.madvise(*self._range, mmap.MADV_NOHUGEPAGE)
        assert self._libc.madvise(*self._range, mmap.MADV_DONTNEED) == 0

    def was_read(self):
        present = (ctypes.c_ubyte * self._pages)()
        assert self._libc.mincore(*self._range, present) == 0
        return any(flags & 1 for flags in present)


@on_linux
@pytest.mark.parametrize("dtype", ["q4_k", "f16"])
@pytest.mark.parametrize("choices", [[[3, 9]], [[0, 15], [15, 6]] * 20], ids=["decode", "prefill"])
def test_a_step_reads_only_the_experts_that_it_uses(dtype, choices):
    square = Projection(coded_weight(np.random.default_rng(0), dtype, 1024, 1024))
    router = Projection(oracle.ArrayWeight(np.eye(16, 1024, dtype=np.float32)))
    mixture = mixture_of(Supplied(1024), router, [Expert(square, square, square)] * 16, 2, True)
    runner, rows = oracle.load(Graph(mixture), threads=2), np.zeros((len(choices), 1024), np.float32)
    np.put_along_axis(rows, np.array(choices), 1, 1)
    watches = [Watch(matrix.bytes) for matrix in runner.matrices["experts"]]  # each one's up, then its down
    oracle.states(runner, Span([0] * len(rows), 0, [], supplied=rows))
    assert [watch.was_read() for watch in watches] == np.isin(np.arange(32) // 2, choices).tolist()
