"""`tp_size` through `Engine`, with real processes."""

import gzip
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.cluster.helpers import HOOKS, braked
from tests.frontend.control.helpers import (
    LONG,
    NORM,
    answer,
    bits,
    open_engine,
    resident_bytes,
    save_tiny,
    workers,
)
from tests.frontend.images import pictures
from tests.models import recent
from tests.models.adapters import save_adapter
from tests.support import download_model, wait_until
from tokenloom import Engine, RequestError, StartupError

REQUESTS = [
    {"text": "The capital of France is", "temperature": 0},
    {"text": "one two three " * 30, "temperature": 0, "logprob_start_len": 0},  # gets drafts
    {"text": "one two three " * 20 + "four", "n": 2, "top_p": 0.9, "return_hidden_states": "last"},
    {"text": "A number:", "regex": "[0-9]{1,8}", "frequency_penalty": 0.5},
]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def open_shards(folder, **settings):
    """The engine, and its shards' process ids."""
    before = workers()
    engine = open_engine(folder, **settings)
    [first] = workers() - before
    return engine, [first, *(child.pid for child in psutil.Process(first).children())]


def context_switches(pids):
    statuses = [file.read_text() for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/status")]
    return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]


@pytest.fixture(scope="module")
def split(old):
    with open_engine(old, tp_size=2) as engine:
        yield engine


def test_two_shards_each_hold_a_share_of_quantized_weights_and_give_the_bits_of_one():
    results, sizes = [], []
    for size in (1, 2):
        engine, pids = open_shards(download_model(), tp_size=size, quantization="int4", max_total_tokens=1024)
        with engine:
            replies = engine.generate(
                REQUESTS, max_new_tokens=10, seed=5, return_logprob=True, top_logprobs_num=3
            )
            results.append([(r.token_ids, r.logprobs, r.prompt_logprobs, r.hidden_states) for r in replies])
            assert engine.get_server_info()["tp_size"] == size == len(pids)
            engine.release_memory_occupation(["kv_cache"])
            held = list(map(resident_bytes, pids))
            engine.release_memory_occupation()
            sizes.append([before - resident_bytes(pid) for before, pid in zip(held, pids, strict=True)])
        wait_until(lambda pids=pids: not any(map(is_running, pids)), "all shards have ended")
    assert results[0] == results[1]
    [whole], shares = sizes
    assert all(0.35 * whole < share < 0.7 * whole for share in shares), sizes


def test_gloo_gives_the_same_bits(old, on_old):
    with open_engine(old, tp_size=2, tp_backend="gloo") as engine:
        assert answer(engine) == answer(on_old)


def test_each_replica_has_its_own_shards(old, on_old):
    with open_engine(old, tp_size=2, dp_size=2) as engine:
        assert answer(engine, routed_dp_rank=0) == answer(engine, routed_dp_rank=1) == answer(on_old)


def test_weights_and_adapters_change_on_every_shard(split, old, new, trained, on_old, on_new, tmp_path):
    save_adapter(old, tmp_path)
    for engine in (split, on_old, on_new):
        engine.load_lora_adapter("a", str(tmp_path))
    assert answer(split, lora_path="a") == answer(on_old, lora_path="a") != answer(split)

    split.update_weights_from_tensor(trained)
    with pytest.raises(RequestError, match="NaN"):
        split.update_weights_from_tensor({NORM: trained[NORM] * float("nan")})
    for tags in (["kv_cache"], ["weights"]):
        split.release_memory_occupation(tags)
        split.resume_memory_occupation(tags)
        assert answer(split, lora_path="a") == answer(on_new, lora_path="a")
    split.unload_lora_adapter("a")
    split.update_weights_from_disk(old)
    assert answer(split) == answer(on_old)


def test_pages_on_disk_suit_any_number_of_shards(tmp_path):
    model = save_tiny(tmp_path / "model", hidden_size=96, num_attention_heads=6, num_key_value_heads=3)
    tier = {"enable_hierarchical_cache": True, "hicache_storage_dir": str(tmp_path / "tier")}
    replies = []
    for size in (2, 1, 3):
        with open_engine(model, tp_size=size, **tier) as engine:
            replies += engine.generate(LONG, max_new_tokens=8, seed=1, return_logprob=True)
    assert [reply.cached_tokens >= 160 for reply in replies] == [False, True, True]
    assert bits(replies[0]) == bits(replies[1]) == bits(replies[2])


def test_the_shards_of_a_hybrid_take_snapshots_and_accept_drafts(old, tmp_path):
    recent.save(tmp_path, "qwen3_5")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(old / name, tmp_path)
    results = []
    for size in (1, 2):
        with open_engine(tmp_path, tp_size=size) as engine:
            # Tokens that repeat get drafts, of which some are wrong.
            options = {"max_new_tokens": 40, "seed": 1, "return_logprob": True, "regex": "(aab|abb)+"}
            replies = [engine.generate("aababb" * 30, **options)[0] for _ in range(2)]
            assert replies[1].cached_tokens > 0
            assert 0 < replies[0].drafts.accepted < replies[0].drafts.drafted
            results += map(bits, replies)
    assert results == results[:1] * 4


def test_a_draft_model_and_a_vision_tower_stay_on_shard_0(old, new, on_old, tmp_path):
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(new)}
    with open_engine(old, tp_size=2, **drafts) as engine:
        assert answer(engine) == answer(on_old)
    pictures.save_tiny(tmp_path)
    answers = []
    for size in (1, 2):
        with Engine(tmp_path, threads=1, max_total_tokens=2048, tp_size=size) as engine:
            answers.append(answer(engine, "<image>What?", image_data=pictures.noise(40, 30)))
    assert answers[0] == answers[1]


def test_a_profile_shows_the_gathers(split, tmp_path):
    split.start_profile(tmp_path)
    answer(split)
    assert b'"gather"' in gzip.decompress(Path(split.stop_profile()[0]).read_bytes())


def test_idle_shards_do_not_wake_and_none_loads_torch(old):
    def is_asleep():
        before = context_switches(pids)
        time.sleep(0.3)
        return context_switches(pids) == before

    engine, pids = open_shards(old, tp_size=2)
    with engine:
        answer(engine)
        wait_until(is_asleep, "the shards are asleep")
        assert not any("libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_a_follower_that_dies_or_hangs(old, on_old, harm):
    options = {"max_new_tokens": 40, "seed": 1, "ignore_eos": True, "return_logprob": True}
    engine, pids = open_shards(old, tp_size=2, watchdog_timeout=4)
    with engine:
        os.kill(pids[1], signal.SIGSTOP)
        stream = engine.stream(LONG, **options)
        os.kill(pids[1], harm)
        assert [pair for piece in stream for pair in bits(piece)] == answer(on_old, **options)
        wait_until(lambda: not any(map(is_running, pids)), "the first shards have ended")


def test_a_follower_that_dies_in_mid_reply_changes_no_bit(old, on_old, caplog, tmp_path):
    options = {"max_new_tokens": 300, "seed": 1, "ignore_eos": True, "return_logprob": True}
    engine, pids = open_shards(old, tp_size=2, logit_processors=HOOKS)
    with engine:
        stream = engine.stream(LONG, **options | braked(tmp_path / "brake"))
        first = next(stream)
        os.kill(pids[1], signal.SIGKILL)
        (tmp_path / "brake").unlink()
        pieces = [first, *stream]
        assert [pair for piece in pieces for pair in bits(piece)] == answer(on_old, **options)
        assert "restarting, with 1 unfinished" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tp_size": 3}, "--tp-size 3 is more than the model's 2 KV heads"),
        ({"tp_size": 2, "tp_backend": "nccl"}, "--tp-backend nccl does not work"),
        ({"tp_backend": "gloo"}, "--tp-backend needs a --tp-size"),
        ({"tp_size": 2, "is_embedding": True}, "--tp-size does not work with a model that gives embeddings"),
    ],
)
def test_what_cannot_be_split_is_refused(old, settings, cause):
    with pytest.raises(StartupError, match=cause):
        open_engine(old, **settings)
