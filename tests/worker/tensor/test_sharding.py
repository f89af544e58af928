"""Every family and precision, split between threads that stand for shards, against one shard."""

import json
import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.models import recent
from tests.models.test_families import FAMILIES
from tests.models.tiny import PAGES, TOKENS, logits_of, save_model, tables_of
from tokenloom._backends.cpu.backend import CpuBackend, open_group
from tokenloom._backends.cpu.tuning import open_device
from tokenloom._backends.runner import LowRank, Span
from tokenloom._backends.shards import ShardedBackend
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._graph.sharding import divide
from tokenloom._models.loader import load_model
from tokenloom._models.model import describe_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._worker.tensor.runner import own_deltas

UNEVEN = {"hidden_size": 160, "num_attention_heads": 10, "num_key_value_heads": 5}
NAMES = [
    "mistral",
    "qwen2",
    "qwen3 with biases",
    "qwen3_moe, partly dense",
    "gemma3",
    "phi3",
    "gpt2",
    "olmo2",
]
RECENT_NAMES = ["qwen3_5_moe", "qwen4_moe", "gemma4 E", "lfm3", "gpt_oss"]
PAGE_COUNT = 128
SHARED_BYTES = 1 << 16  # so little that most gathers take several turns


@pytest.fixture(autouse=True)
def own_weight_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(tmp_path))


@pytest.fixture(scope="module", params=NAMES)
def folder(request, tmp_path_factory):
    folder, (model_type, settings) = tmp_path_factory.mktemp("model"), FAMILIES[request.param]
    save_model(folder, model_type, **json.loads(json.dumps(settings)) | UNEVEN)
    return folder


def open_shard(folder, shard, size, memory, quantization=None, seconds=60.0):
    group = open_group(shard, size, memoryview(memory), seconds)
    graph = describe_model(json.loads((folder / "config.json").read_text()), Checkpoint(folder)).generating()
    graph, device = replace(graph, frees_windows=True), open_device(1 + shard % 2)
    backend = ShardedBackend(
        lambda own: CpuBackend(device, own, quantization, group=group), graph, shard, size
    )
    return backend, backend.load(PAGE_COUNT, lambda done, total: None)


def random_adapter(targets):
    random = np.random.default_rng(0)
    return {
        name: LowRank(
            *(random.standard_normal(shape, np.float32) / 8 for shape in ((3, inputs), (outputs, 3)))
        )
        for name, (outputs, inputs) in targets.items()
    }


@pytest.mark.parametrize(("quantization", "size"), [(None, 2), ("int8", 3), ("int4", 2)])
def test_shards_give_the_logits_of_one(folder, quantization, size):
    check_shards(folder, quantization, size)


@pytest.mark.parametrize("name", RECENT_NAMES)
def test_shards_of_a_recent_family_give_the_logits_of_one(tmp_path, name):
    recent.save(tmp_path / "model", name)
    for quantization in (None, "int8"):
        check_shards(tmp_path / "model", quantization, 2)


def check_shards(folder, quantization, size):
    def run(runner, deltas):
        runner.add_adapter(1, deltas)
        pages, others = tables_of(groups, 5)
        runner.forward([Span(TOKENS[:5], 0, pages, groups=others)], [])
        return [logits_of(runner, TOKENS[:71], 70, number, groups).tobytes() for number in (0, 1)]

    config = EngineConfig(model_path=str(folder), threads=1, quantization=quantization, max_total_tokens=4096)
    model = load_model(config, lambda done, total: None)
    whole, groups = model.runner, model.groups
    deltas = random_adapter(whole.adapter_targets())
    expected = run(whole, deltas)
    assert expected[0] != expected[1]
    for _ in range(2 if quantization == "int4" else 1):  # the second time from the weight cache
        memory = mmap.mmap(-1, SHARED_BYTES)
        shards = [open_shard(folder, shard, size, memory, quantization) for shard in range(size)]
        with ThreadPoolExecutor(size) as threads:
            results = [
                threads.submit(run, runner, own_deltas(backend.named, deltas)) for backend, runner in shards
            ]
        assert results[0].result() == expected
    parts, page = [runner.read_pages([0]) for _, runner in shards], whole.read_pages([0])
    assert np.array_equal(shards[0][0].layouts["full"].join(parts), page)
    assert all(part.size < page.size for part in parts)
    for name, matrices in whole.matrices.items():
        shares = [sum(matrix.outputs for matrix in runner.matrices[name]) for _, runner in shards]
        assert sum(shares) == sum(matrix.outputs if matrix.outputs > 1 else size for matrix in matrices)


def test_a_gather_gives_up_on_a_shard_that_never_comes(tmp_path):
    save_model(tmp_path, "llama")
    _, runner = open_shard(tmp_path, 0, 2, mmap.mmap(-1, SHARED_BYTES), seconds=0.01)
    with pytest.raises(RuntimeError, match="shard 1 does not answer"):
        runner.forward([Span([1], 0, PAGES)], [0])


def test_every_shard_gets_something_and_shard_0_the_most():
    for parts in range(1, 9):
        for count in range(parts, 400):
            sizes = divide(count, parts, 32)
            assert sum(sizes) == count and min(sizes) > 0 and sizes[0] == max(sizes)
