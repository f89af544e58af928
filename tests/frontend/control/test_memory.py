import contextlib
import sys

import pytest

from tests.frontend.control.helpers import (
    NORM,
    answer,
    assert_no_page_is_held,
    load,
    open_engine,
    resident_bytes,
    save_tiny,
    tensors_of,
    workers,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20


@contextlib.contextmanager
def watched(folder, **settings):
    """An engine, and a function that gives its worker's resident size."""
    others = workers()
    with open_engine(folder, **settings) as engine:
        [pid] = workers() - others
        yield engine, lambda: resident_bytes(pid)


def test_a_release_returns_nine_tenths_of_the_resident_memory(old, tmp_path):
    shape = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "num_hidden_layers": 4}
    folder = save_tiny(tmp_path, vocab_size=200_000, **shape)
    prompts = [[index + 3] * 127 for index in range(16)]  # they fill the pool
    with watched(old) as (engine, resident):
        answer(engine)
        bare = resident()  # Python, its modules and a model of half a megabyte
    with watched(folder, max_total_tokens=2048) as (engine, resident):
        expected = answer(engine)
        kv = load(engine)["memory"]["kv_cache_gb"] * 1024 * MIB
        for _ in range(2):  # with the weights of the start, then with reloaded ones
            engine.generate(prompts, max_new_tokens=1)
            full = resident()
            assert full - bare > kv + 40 * MIB and kv == 64 * MIB
            engine.release_memory_occupation(["kv_cache"])
            assert full - resident() >= 0.9 * kv
            engine.release_memory_occupation(["weights"])
            assert full - resident() >= 0.9 * (full - bare)
            engine.resume_memory_occupation(["weights"])
            assert engine.is_sleeping()
            engine.resume_memory_occupation(["kv_cache"])
            assert answer(engine) == expected


def test_aborts_after_retraction_and_updates_leave_memory_flat(old):
    norm, sizes, retracted = tensors_of(old)[NORM], [], 0
    with watched(old, max_total_tokens=512) as (engine, resident):
        for round in range(20):
            prompts = [[round + 3, index + 3] * 4 for index in range(8)]
            stream = engine.stream(prompts, max_new_tokens=500, ignore_eos=True)
            next(stream)
            while (now := load(engine))["num_running_reqs"] and not now["queues"]["retracted"]:
                pass
            retracted += now["queues"]["retracted"] > 0
            if round % 2:
                engine.update_weights_from_tensor({NORM: norm})
            engine.abort(abort_all=True)
            assert sum(piece.finish_reason is not None for piece in stream) == 8
            assert_no_page_is_held(engine)
            sizes.append(resident())
    assert retracted and max(sizes[-4:]) - max(sizes[2:6]) < 2 * MIB
