"""Qwen3.5 on two uneven shards, in Triton's interpreter and over gloo."""

from benchmarks.gpu import write_tokenizer
from tests.frontend.control.helpers import LONG, answer, open_engine
from tests.models import recent

MODEL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", recent.FULL],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "num_experts": 2,
}


def test_two_shards_give_the_bits_and_the_states_of_one(tmp_path, monkeypatch, threads):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model = tmp_path / "model"
    recent.save(model, "qwen3_5_moe", **MODEL)
    write_tokenizer(model, 301)

    def run(size):
        folder = tmp_path / f"tier-{size}"
        tier = {"enable_hierarchical_cache": True, "hicache_storage_dir": str(folder)}
        with open_engine(model, tp_size=size, device="cuda", max_total_tokens=256, **tier) as engine:
            reply = answer(engine, LONG[:33], max_new_tokens=2)
        stored = sorted(file.read_bytes() for file in folder.rglob("*") if file.is_file())
        assert max(map(len, stored)) > 4 * (3 * 32 * 16 + 3 * 112)  # a state, which is larger than a page
        return reply, stored

    whole, split = threads.map(run, (1, 2))
    assert whole == split
