"""Every family gives 813c91a's bits at every precision. Select with `-k "qwen2 and int8"`."""

import pytest

from tests.release import checkpoints, replies
from tests.release.replies import PRECISIONS, open_engine, recorded

BITS = recorded("bits")


def saved(folder, family, precision):
    dtype, settings = PRECISIONS[precision]
    return checkpoints.save(folder / family, family, dtype), settings


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", checkpoints.DECODERS + checkpoints.POOLED)
def test_a_family(family, precision, tmp_path):
    folder, settings = saved(tmp_path, family, precision)
    written = b"".join(path.read_bytes() for path in sorted(folder.iterdir()))
    assert replies.digest(written) == BITS["checkpoints"][f"{family} {precision}"], "checkpoints.py changed"
    with open_engine(folder, **settings) as engine:
        assert replies.answers(engine, family) == BITS[f"{family} {precision}"]
        assert engine.get_server_info()["numerics"] == "cpu-1"


@pytest.mark.parametrize(
    ("family", "precision"),
    [("llama", "bf16"), ("qwen3_moe", "int8"), ("phi3", "int4"), ("gemma3_text", "f16"), ("gpt2", "int8")],
)
def test_two_shards(family, precision, tmp_path):
    folder, settings = saved(tmp_path, family, precision)
    with open_engine(folder, tp_size=2, threads=2, **settings) as engine:
        assert replies.answers(engine, family) == BITS[f"{family} {precision}"]


@pytest.mark.parametrize("precision", ["bf16", "f32", "int8", "int4"])
def test_a_lora_adapter(adapter, precision, tmp_path):
    folder, settings = saved(tmp_path, "llama", precision)
    with open_engine(folder, lora_paths={"tuned": str(adapter)}, **settings) as engine:
        assert replies.generated(engine, lora_path="tuned") == BITS[f"adapter {precision}"]


@pytest.mark.parametrize("kind", ["eagle", "eagle3"])
def test_a_head_drafts_and_changes_no_bit(llama, kind, tmp_path):
    head = checkpoints.save(tmp_path / kind, kind)
    with open_engine(llama, speculative_algorithm=kind.upper(), speculative_draft_model_path=head) as engine:
        [reply] = engine.generate(replies.SHORT, **replies.REPLY, temperature=0)
        assert reply.drafts.drafted and replies.summary(reply) == BITS["llama bf16"]["greedy"]
        assert replies.generated(engine) == BITS["llama bf16"]


@pytest.fixture(scope="module")
def engine(llama):
    with open_engine(llama) as engine:
        yield engine


@pytest.mark.parametrize("name", replies.SAMPLING)
def test_a_sampling_option(engine, name):
    assert replies.sampled(engine, name) == BITS["sampling"][name]
