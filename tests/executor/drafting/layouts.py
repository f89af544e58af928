"""Runs one request on each layout through which a target's pages travel."""

from tests.models.tiny import TOKENS
from tests.support import PROJECT
from tokenloom import Engine


def assert_same_drafts_on_every_layout(folder, tmp_path, monkeypatch, **common):
    """A head reads features that came with the pages, so its counts show whether they came whole."""
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
    common["logit_processors"] = ["still=tests.models.still_clock:unused"]
    disk = {"enable_hierarchical_cache": True, "hicache_ratio": 0, "hicache_storage_dir": tmp_path / "kv"}

    def run(**settings):
        with Engine(folder, threads=1, **common, **settings) as engine:
            [reply] = engine.generate(
                TOKENS[:200], max_new_tokens=60, ignore_eos=True, temperature=4.0, seed=1
            )
        return (reply.token_ids, reply.drafts), reply.cached_tokens

    expected, _ = run()
    assert 0 < expected[1].accepted < expected[1].drafted
    assert run(tp_size=2, **disk) == (expected, 0)
    found, cached = run(**disk)
    assert found == expected and cached >= 160
    assert run(disaggregation_mode="both")[0] == expected
