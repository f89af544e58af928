"""The CUDA back end on two shards, in Triton's interpreter and over gloo."""

from benchmarks.gpu import write_tokenizer
from tests.frontend.control.helpers import LONG, answer, open_engine
from tests.models.adapters import save_adapter
from tests.models.tiny import save_model

MODEL = {
    "hidden_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "tie_word_embeddings": True,
}


def test_two_shards_give_the_bits_and_the_pages_of_one(tmp_path, monkeypatch, threads):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    save_model(model, "qwen3_moe", **MODEL)
    write_tokenizer(model, 301)
    save_adapter(model, adapter, target_modules=["q_proj", "v_proj", "o_proj"])

    def run(size):
        tier = {"enable_hierarchical_cache": True, "hicache_storage_dir": str(tmp_path / f"tier-{size}")}
        settings = {"device": "cuda", "max_total_tokens": 256, "lora_paths": {"a": str(adapter)}}
        with open_engine(model, tp_size=size, **settings, **tier) as engine:
            [overlapped] = engine.generate(LONG[:33], max_new_tokens=3, seed=1, ignore_eos=True)
            adapted = answer(engine, [300, 5, 170], max_new_tokens=2, lora_path="a")
        stored = sorted(
            file.read_bytes() for file in (tmp_path / f"tier-{size}").rglob("*") if file.is_file()
        )
        assert max(map(len, stored)) > 3 * 2 * 16 * 32 * 2  # a whole page
        return overlapped.token_ids, adapted, stored

    whole, split = threads.map(run, (1, 2))
    assert whole == split
