import shutil
import tempfile

import pytest
import torch

from tests.executor.drafting.eagle_heads import TorchHead
from tests.frontend.control.helpers import (
    ENDLESS,
    LONG,
    NORM,
    answer,
    bits,
    load,
    open_engine,
    perturbed,
    save_like,
    save_tiny,
    tensors_of,
    wait_for,
)
from tests.frontend.images import pictures
from tokenloom import RequestError

EMBEDDINGS = "model.embed_tokens.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def version(engine):
    return engine.generate(LONG, max_new_tokens=1)[0].weight_version


def test_old_kv_is_never_served_after_an_update(engine, on_old, on_new, new):
    assert answer(engine) == answer(on_old) != answer(on_new)
    stream = engine.stream(LONG, seed=1, return_logprob=True, **ENDLESS)
    pieces = [next(stream)]
    engine.pause_generation("in_place")
    engine.update_weights_from_disk(new, weight_version="new")
    engine.continue_generation()
    assert answer(engine) == answer(on_new) and version(engine) == "new"

    while sum(piece.weight_version == "new" for piece in pieces) < 5:
        pieces.append(next(stream))
    engine.abort(abort_all=True)
    pieces += stream
    whole = [pair for piece in pieces if piece.logprobs for pair in bits(piece)]
    before, after = pieces[-1].weight_versions
    assert (before.version, before.start, after.version, after.end) == ("old", 0, "new", len(whole))
    assert whole[: before.end] == answer(on_old, max_new_tokens=before.end)
    prompt = LONG + [token for token, _ in whole[: after.start]]
    assert whole[after.start :] == answer(on_new, prompt, max_new_tokens=after.end - after.start)


def test_a_prompt_that_is_half_scored_is_scored_again(engine, on_new, new, threads):
    options = {"max_new_tokens": 0, "return_logprob": True, "logprob_start_len": 0}
    engine.set_internal_state(chunked_prefill_size=1)
    scoring = threads.submit(engine.generate, LONG * 40, **options)
    wait_for(engine, num_running_reqs=1)
    engine.pause_generation("in_place")
    engine.set_internal_state(chunked_prefill_size=512)
    engine.update_weights_from_disk(new)
    engine.continue_generation()
    assert scoring.result()[0].prompt_logprobs == on_new.generate(LONG * 40, **options)[0].prompt_logprobs


@pytest.mark.parametrize(
    "convert",
    [torch.nn.Parameter, torch.Tensor.bfloat16, torch.Tensor.numpy, lambda each: each.t().contiguous().t()],
    ids=["float32", "bfloat16", "numpy", "strided"],
)
def test_tensors_from_memory_equal_the_checkpoint_that_torch_saves(engine, on_new, trained, convert):
    state = trained | {"lm_head.weight": trained[EMBEDDINGS]}
    engine.update_weights_from_tensor({name: convert(each) for name, each in state.items()})
    assert answer(engine) == answer(on_new) and version(engine).startswith("update-")


def test_buckets_apply_at_once(engine, on_old, on_new, trained):
    engine.begin_weight_update()
    engine.update_weights_from_tensor({"left.by.a.trainer.that.died": torch.ones(1)})
    engine.begin_weight_update()
    for pair in trained.items():
        engine.update_weights_from_tensor([pair], weight_version="buckets")
    assert (answer(engine), version(engine)) == (answer(on_old), "old")
    engine.end_weight_update()
    assert (answer(engine), version(engine)) == (answer(on_new), "buckets")
    with pytest.raises(RequestError, match="No weight update has begun"):
        engine.end_weight_update()


def test_bad_weights_leave_the_old_ones_serving(engine, on_old, old, new, trained, tmp_path):
    stream = engine.stream(LONG, **ENDLESS)
    next(stream)
    engine.pause_generation("in_place")
    cut = shutil.copytree(new, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes()[:-9])
    poisoned = trained[QUERIES].index_fill(0, torch.tensor([5]), torch.nan)
    for folder, cause in [
        (tmp_path / "absent", "neither a folder"),
        (cut, "truncated"),
        (save_tiny(tmp_path / "narrow", intermediate_size=64), "another model"),
        (save_like(old, tmp_path / "part", {NORM: trained[NORM]}), "has no tensor"),
        (save_like(old, tmp_path / "nan", trained | {QUERIES: poisoned}), "NaN"),
    ]:
        with pytest.raises(RequestError, match=cause):
            engine.update_weights_from_disk(folder, weight_version="bad", abort_all_requests=True)
    for bad, cause in [
        ({"module.norm.weight": trained[NORM]}, "no tensor named module.norm.weight"),
        ({QUERIES: trained[QUERIES][1:]}, "has shape"),
        ({QUERIES: poisoned}, "NaN"),
        ({QUERIES: trained[QUERIES].long()}, "I64"),
        ({QUERIES: trained[QUERIES].double()}, "float64"),
        ({QUERIES: [1.0]}, "is a list"),
        ({"lm_head.weight": trained[EMBEDDINGS]}, "tied"),
    ]:
        with pytest.raises(RequestError, match=cause):
            engine.update_weights_from_tensor({NORM: trained[NORM]} | bad, weight_version="bad")
    wait_for(engine, num_running_reqs=1)
    engine.continue_generation()
    assert (answer(engine), version(engine)) == (answer(on_old), "old")
    engine.update_weights_from_disk(new, abort_all_requests=True)
    last = list(stream)[-1]
    assert (last.finish_reason, last.weight_version) == ("abort", "old")


@pytest.mark.parametrize("order", ["update first", "resume first"])
def test_a_folder_that_is_overwritten_during_sleep(engine, on_old, on_new, old, new, tmp_path, order):
    folder = shutil.copytree(old, tmp_path / "policy")
    engine.update_weights_from_disk(folder, weight_version="1")
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    assert (answer(engine), version(engine)) == (answer(on_old), "1")

    engine.release_memory_occupation()
    shutil.copy(new / "model.safetensors", folder)
    if order == "resume first":
        engine.resume_memory_occupation()
        assert engine.get_model_info()["weight_version"] == version(engine) != "1"
    engine.update_weights_from_disk(folder, weight_version="2")
    assert engine.is_sleeping() == (order == "update first")
    engine.resume_memory_occupation()
    assert (answer(engine), version(engine)) == (answer(on_new), "2")


def test_a_trainer_may_delete_its_older_checkpoints(on_old, on_new, old, new, tmp_path):
    first, second, third = (
        shutil.copytree(source, tmp_path / str(step)) for step, source in enumerate([old, new, old])
    )
    tool = {"type": "function", "function": {"name": "now"}}

    def constrained(engine):
        options = {"max_new_tokens": 40, "seed": 1}
        called = engine.chat(
            [{"role": "user", "content": "a"}], tools=[tool], tool_choice="required", **options
        )
        return called[0].token_ids, engine.generate("a", regex="[a-z]{5}", **options)[0].text

    with open_engine(first) as engine:
        engine.update_weights_from_disk(second)
        shutil.rmtree(first)
        assert constrained(engine) == constrained(on_new)

        engine.release_memory_occupation()
        shutil.rmtree(second)
        engine.resume_memory_occupation(["weights"])
        with pytest.raises(RequestError, match=r"config\.json"):
            engine.resume_memory_occupation(["kv_cache"])
        engine.update_weights_from_disk(third, weight_version="3")
        engine.resume_memory_occupation(["kv_cache"])
        assert (answer(engine), version(engine)) == (answer(on_old), "3")


def test_a_checkpoint_supersedes_the_tensors_collected_before_it(engine, on_new, old, new):
    engine.begin_weight_update()
    engine.update_weights_from_tensor(tensors_of(old), weight_version="stale")
    engine.update_weights_from_disk(new, weight_version="new")
    engine.end_weight_update()
    assert (answer(engine), version(engine)) == (answer(on_new), "new")


def test_some_tensors_are_never_laid_over_changed_files(engine, on_new, old, new, trained, tmp_path):
    folder = shutil.copytree(old, tmp_path / "policy")
    engine.update_weights_from_disk(folder)
    shutil.copy(new / "model.safetensors", folder)
    with pytest.raises(RequestError, match="have changed since"):
        engine.update_weights_from_tensor({NORM: trained[NORM]})
    engine.update_weights_from_tensor(trained)
    engine.release_memory_occupation()
    (folder / "model.safetensors").unlink()
    with pytest.raises(RequestError, match="has neither"):
        engine.resume_memory_occupation()
    assert engine.is_sleeping()
    engine.update_weights_from_disk(new)
    engine.resume_memory_occupation()
    assert answer(engine) == answer(on_new)


def test_a_quantized_engine_quantizes_updates_and_fills_no_disk(
    old, new, on_new, trained, tmp_path, monkeypatch
):
    cache, staging = tmp_path / "cache", tmp_path / "staging"
    staging.mkdir()
    monkeypatch.setenv("TOKENLOOM_CACHE_DIR", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(staging))
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": old}
    with (
        open_engine(new, quantization="int4") as fresh,
        open_engine(old, quantization="int4", **drafts) as engine,
    ):
        entries = set(cache.rglob("*.packed"))
        for _ in range(3):
            engine.update_weights_from_tensor(tensors_of(old))
            engine.update_weights_from_tensor({NORM: trained[NORM]})
            with pytest.raises(RequestError):
                engine.update_weights_from_tensor({"unknown": trained[NORM]})
            engine.update_weights_from_tensor(trained)
        assert answer(engine) == answer(fresh) != answer(on_new)
        engine.release_memory_occupation(["kv_cache"])
        engine.resume_memory_occupation()
        assert answer(engine) == answer(fresh)
        assert entries and set(cache.rglob("*.packed")) == entries
        assert len(list(staging.glob("*/*"))) == len(trained)
    assert not list(staging.iterdir())


def test_the_desired_state_brings_a_fresh_worker_to_the_same_state(engine, old, on_new, trained):
    engine.update_weights_from_tensor(trained, weight_version="7")
    engine.set_internal_state(max_running_requests=3)
    engine.pause_generation("retract")
    engine.release_memory_occupation()
    with open_engine(old) as fresh:
        for command in engine._control.state.commands_from(fresh._control.state):
            fresh._runtime.run(lambda command=command: fresh._control.call(command))
        [state] = fresh.get_loads()
        assert (state["max_running_requests"], state["memory"]["weight_gb"]) == (3, 0)
        fresh.resume_memory_occupation()
        fresh.continue_generation()
        assert (answer(fresh), version(fresh)) == (answer(on_new), "7")


def test_an_eagle_head_follows_the_weights_in_mid_reply(old, new, on_new, tmp_path):
    with open_engine(old, **TorchHead(None, "EAGLE").save(tmp_path)) as engine:
        engine.update_weights_from_disk(new)
        stream = engine.stream(LONG, seed=1, return_logprob=True, **ENDLESS)
        found = bits(next(stream))
        for tags in (["kv_cache"], ["weights"]):
            engine.release_memory_occupation(tags)
            reached = load(engine)["num_total_tokens"] - len(LONG)
            engine.resume_memory_occupation()
            while len(found) < reached + 20:
                found += bits(next(stream))
    assert found == answer(on_new, max_new_tokens=len(found))


def test_an_update_reaches_the_vision_tower(tmp_path):
    old = tmp_path / "old"
    pictures.save_tiny(old)
    tensors = tensors_of(old)
    tower = perturbed({name: each for name, each in tensors.items() if "vision_model" in name})
    new = save_like(old, tmp_path / "new", tensors | {name: tower[name].to(tensors[name]) for name in tower})

    def describe(engine):
        messages = [pictures.user(pictures.noise(60, 60, 1), "What is it?")]
        return bits(engine.chat(messages, max_new_tokens=4, seed=1, return_logprob=True)[0])

    with open_engine(old) as engine, open_engine(new, tokenizer_path=old) as fresh:
        before = describe(engine)
        engine.update_weights_from_tensor(tower)
        assert before != describe(engine) == describe(fresh)
