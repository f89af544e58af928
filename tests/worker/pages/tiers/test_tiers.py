"""Prefixes come back from host memory and from disk, with the bits of a worker that computed them."""

import contextlib
import fcntl
import stat
from types import SimpleNamespace

import pytest

from tests.frontend.control.helpers import answer, bits, load, open_engine, save_trained
from tests.support import wait_until
from tests.worker.pages.split.helpers import bits as reply_bits
from tests.worker.pages.split.helpers import body, new_prompt, split, start_worker
from tokenloom import StartupError
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import Sampling, Submit
from tokenloom._scheduler.cache.prefix_cache import Node
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.shares import Shares
from tokenloom._worker.pages.incoming import Buffer
from tokenloom._worker.pages.tiers.tier import Tier

OPTIONS = {"max_new_tokens": 12, "seed": 1, "ignore_eos": True, "return_logprob": True}


def open_tiered(model, **settings):
    """The pool holds one prompt of 200 tokens. A stall in a timed load would turn later hits to misses."""
    hook = {"logit_processors": ["unused=tests.worker.pages.tiers.always_loading:unused"]}
    return open_engine(
        model, **{"max_total_tokens": 224, "enable_hierarchical_cache": True} | hook | settings
    )


def on_disk(model, folder, **settings):
    return open_tiered(model, hicache_ratio=0, hicache_storage_dir=str(folder), **settings)


def cached(engine, plain, prompt, **options):
    """The tokens that were not computed."""
    [reply] = engine.generate(prompt, **OPTIONS, **options)
    assert bits(reply) == answer(plain, prompt)
    return reply.cached_tokens


def evict(engine):
    wait_until_written(engine)
    answer(engine, new_prompt())


def wait_until_written(engine):
    wait_until(lambda: not load(engine)["hicache"].get("storage_pending_tokens"), "the disk has caught up")


def entries(folder):
    return sorted(folder.glob("*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    return save_trained(model, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module", params=["memory", "disk", "both"])
def engine(request, model, tmp_path_factory):
    ratio = {"memory": 2, "disk": 0, "both": 0.5}[request.param]
    folder = None if request.param == "memory" else str(tmp_path_factory.mktemp("pages"))
    with open_tiered(model, hicache_ratio=ratio, hicache_storage_dir=folder) as engine:
        yield engine


def test_an_evicted_prefix_comes_back(engine, plain):
    prompt = new_prompt()
    assert cached(engine, plain, prompt) == 0
    evict(engine)
    assert cached(engine, plain, prompt) == 192
    evict(engine)
    assert cached(engine, plain, prompt[:100] + new_prompt(100)) == 96
    evict(engine)
    assert cached(engine, plain, prompt, cache_salt="another") == 0


def test_a_flush_empties_the_tier_too(engine, plain):
    prompt = new_prompt()
    answer(engine, prompt)
    evict(engine)
    engine.flush_cache()
    assert cached(engine, plain, prompt) == 0


def test_new_weights_find_nothing_stale(engine, model, plain, trained):
    prompt = new_prompt()
    answer(engine, prompt)
    evict(engine)
    engine.update_weights_from_disk(trained)
    with open_engine(trained) as fresh:
        assert cached(engine, fresh, prompt) == 0
    engine.update_weights_from_disk(model)
    cached(engine, plain, prompt)


def test_releasing_memory_empties_host_memory(engine, plain):
    prompt = new_prompt()
    answer(engine, prompt)
    evict(engine)
    engine.release_memory_occupation()
    assert load(engine)["hicache"]["host_used_tokens"] == 0
    engine.resume_memory_occupation()
    cached(engine, plain, prompt)


def test_a_crowd_that_is_retracted_keeps_its_bits(engine, plain):
    starts = [new_prompt(64) for _ in range(3)]
    prompts = [starts[index % 3] + new_prompt(5 + 3 * index) for index in range(9)]
    options = OPTIONS | {"max_new_tokens": 40}
    replies = engine.generate(prompts, **options)
    assert list(map(bits, replies)) == list(map(bits, plain.generate(prompts, **options)))
    assert load(engine)["num_used_tokens"] == 0


def test_host_memory_is_bounded_and_keeps_the_heads_of_prefixes(model, plain):
    with open_tiered(model, hicache_ratio=0.5) as engine:
        prompt = new_prompt()
        answer(engine, prompt)
        evict(engine)
        assert load(engine)["hicache"] == {"host_used_tokens": 96, "host_total_tokens": 96}
        assert cached(engine, plain, prompt) == 96


def test_host_hits_are_reported(model):
    flags = ("--enable-hierarchical-cache", "--hicache-size", 0.05, "--max-total-tokens", 128)
    with start_worker(model, "null", *flags) as server:
        request = body(new_prompt(100))
        first, _, again = map(server.ask, (request, body(new_prompt(100)), request))
        assert reply_bits(again) == reply_bits(first)
        assert first["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 0}
        assert again["meta_info"]["cached_tokens_details"] == {"device": 0, "host": 96}
        assert 'host_cached_tokens_total{model_name="tiny"} 96' in server.http.get("/metrics").text


def test_the_disk_survives_a_restart_and_a_damaged_entry_is_a_miss(model, plain, tmp_path):
    prompt, folder = new_prompt(), tmp_path / "pages"
    with on_disk(model, folder) as engine:
        answer(engine, prompt)
        load(engine)
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    with on_disk(model, folder, quantization="int8") as engine:
        assert engine.generate(prompt, **OPTIONS)[0].cached_tokens == 0
    with on_disk(model, folder) as engine:
        assert cached(engine, plain, prompt) == 192
        load(engine)
    third = entries(folder)[2]
    whole = third.read_bytes()
    third.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with on_disk(model, folder) as engine:
        assert cached(engine, plain, prompt) == 64
        wait_until_written(engine)
        assert third.read_bytes() == whole


def test_a_disk_that_hangs_or_fails_harms_no_request(model, plain, tmp_path):
    with on_disk(model, tmp_path) as engine:
        with (tmp_path / "kv-usage").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (tmp_path / "kv-partial").mkdir()  # every write will fail, as on a full disk
            for _ in range(2):
                assert cached(engine, plain, new_prompt()) == 0
            assert load(engine)["hicache"]["storage_pending_tokens"] == 384
        wait_until_written(engine)
        assert load(engine)["hicache"]["storage_failed_tokens"] == 384
        (tmp_path / "kv-partial").rmdir()
        prompt = new_prompt()
        answer(engine, prompt)
        evict(engine)
        assert cached(engine, plain, prompt) == 192


def test_a_prefill_server_sends_what_another_left_on_disk(model, plain, tmp_path):
    request = body(new_prompt())
    flags = ("--enable-hierarchical-cache", "--hicache-storage-dir", tmp_path)
    with contextlib.ExitStack() as stack:
        prefill, decode, other = (
            stack.enter_context(start_worker(model, *words))
            for words in (("prefill", *flags), ("decode",), ("null", *flags))
        )
        expected = other.ask(request)
        wait_until(lambda: len(entries(tmp_path)) == 6, "the pages are on disk")
        reply = split(prefill, decode, request)
        assert (reply_bits(reply), reply["meta_info"]["transferred_tokens"]) == (reply_bits(expected), 192)
        assert prefill.load()["hicache"]["storage_read_tokens"] == 192


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_the_costs_that_a_worker_measures_favour_loading(model, plain, tmp_path, tier):
    settings = {"hicache_ratio": 0, "hicache_storage_dir": str(tmp_path)} if tier == "disk" else {}
    with open_tiered(model, logit_processors=[], **settings) as engine:

        def comes_back():
            answer(engine, prompt := new_prompt())
            evict(engine)
            return cached(engine, plain, prompt) == 192

        # A first load is tried unmeasured, and so is a rare later one, but not three in a row.
        wait_until(lambda: all(comes_back() for _ in range(3)), "three prompts in a row come back")


def test_a_page_is_loaded_only_while_that_beats_computing_it(tmp_path):
    config = EngineConfig(model_path="", hicache_ratio=1, hicache_storage_dir=str(tmp_path))
    pool = SimpleNamespace(
        page_bytes=8,
        state_bytes=0,
        state_weight=0,
        batch_pages=4,
        identities=lambda: [b""],
        read_nodes=lambda nodes: (b"" for _ in nodes),
    )
    tier = Tier(config, pool, 4, Buffer(4, lambda: None), lambda: None)

    def arriving(arrival):
        request = Submit(id=0, prompt=new_prompt(), max_new_tokens=1, sampling=Sampling(seed=0))
        return Sequence(request, Shares().join(request), arrival, 0, 0)

    in_memory, elsewhere, probe = map(arriving, (1, 2, 16))
    node = Node(None, (), 0)
    node.digest = in_memory.digest(0)
    tier.evicting([node])

    def loads():
        return [tier.may_supply(sequence, 0) for sequence in (in_memory, elsewhere, probe)]

    tier.costs.write.add(seconds=1, pages=10)
    tier.costs.disk.add(seconds=5, pages=1)
    assert loads() == [True, True, True]
    tier.costs.compute.add(seconds=2, pages=1)
    assert loads() == [True, False, True]
    tier.costs.compute.add(seconds=0.01, pages=1)
    assert loads() == [False, False, True]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enable_hierarchical_cache": False, "hicache_size": 1}, "hicache_size needs enable_hierarchical"),
        ({"disable_radix_cache": True}, "excludes disable_radix_cache"),
        ({"hicache_ratio": 0}, "there is no tier"),
        ({"hicache_size": 1e-9}, "below one page"),
        ({"hicache_storage_dir": __file__}, "cannot be used"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(model, settings, cause):
    with pytest.raises(StartupError, match=cause):
        open_tiered(model, **settings)
