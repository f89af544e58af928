"""Every feature that moves or reuses KV keeps its bits on models with a window, a state, or both."""

import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import blake2b

import pytest

from tests.checkpoints.gguf.files import Type, contents, random_blocks, write
from tests.cluster import helpers as cluster
from tests.executor.harness import Harness
from tests.frontend.control.helpers import answer, bits, load, open_engine, save_trained
from tests.models import recent
from tests.models.adapters import save_adapter
from tests.models.tiny import TOKENS, edit_config, save_model, tables_of
from tests.support import PROJECT, wait_until
from tests.worker.pages.split import helpers as split
from tests.worker.pages.split.helpers import new_prompt
from tests.worker.pages.tiers.test_tiers import OPTIONS, cached, on_disk, open_tiered, wait_until_written
from tokenloom import RequestError, StartupError
from tokenloom._backends.cpu import machine
from tokenloom._backends.runner import Span
from tokenloom._bench import profile
from tokenloom._checkpoints.revision import Revision
from tokenloom._executor.drafting.factory import load_drafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._models.loader import load_model
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import LogprobOptions
from tokenloom._scheduler.cache.digests import next_digest, root_digest

WINDOWED, BOTH, DELTA = "gemma3", "lfm3", "qwen3_5"
SLIDING, FULL = recent.SLIDING, recent.FULL
FAMILIES = [WINDOWED, *recent.FAMILIES]
DROPS_THOUGHTS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "<s>assistant\n<think>\n"
)


@pytest.fixture(scope="module", autouse=True)
def importable_hooks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
        yield


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("groups") for name in FAMILIES}
    for name, folder in folders.items():
        if name == WINDOWED:
            layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING]}
            save_model(folder, "gemma3_text", head_dim=48, sliding_window=40, **layers)
        else:
            recent.save(folder, name)
        for file in tiny_model.glob("tokenizer*"):
            shutil.copy(file, folder)
    return folders


@pytest.fixture(scope="module")
def plains(models):
    """Read each prompt in one step, and reuse nothing."""
    settings = {"disable_radix_cache": True, "chunked_prefill_size": -1, "speculative_algorithm": "NONE"}
    with (
        cluster.open_engine(models[WINDOWED], **settings) as windowed,
        cluster.open_engine(models[BOTH], **settings) as both,
        cluster.open_engine(models[DELTA], **settings) as delta,
    ):
        yield {WINDOWED: windowed, BOTH: both, DELTA: delta}


def loaded(folder, checkpoint=None, is_draft=False, **settings):
    config = EngineConfig(model_path=str(folder), threads=1, **settings)
    return load_model(config, lambda done, total: None, checkpoint, is_draft=is_draft)


def evict(engine):
    wait_until_written(engine)
    for _ in range(4):
        answer(engine, new_prompt())


@pytest.mark.parametrize("family", FAMILIES)
def test_random_traffic_keeps_its_bits_while_pages_pass_between_groups(models, family):
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(models[WINDOWED])}
    model, rng = loaded(models[family], max_total_tokens=384), random.Random(0)
    drafter = load_drafter(EngineConfig(model_path="", threads=1, speculative_num_steps=3, **drafting), model)
    drafter.weighs_own_drafts = True  # so that depths do not depend on the clock
    harness = partial(Harness, model.runner, model.vocab_size, model.page_count, groups=model.groups)
    options = {"temperature": 8.0, "logprobs": LogprobOptions(top=1)}  # so hot that drafts often agree
    busy = harness(speculator=Speculator(drafter, lambda: 0.0), chunked_prefill_size=29)
    requests = [([], None)]
    for index in range(24):
        if index % 4 == 3:
            busy.stepper.scheduler.retract_all()
        if index % 8 == 7:  # so that the retracted read their replies again
            assert busy.stepper.scheduler.flush(despite_waiting=True)
        earlier, reply = rng.choice(requests)
        earlier = earlier + (reply.tokens if reply else [])
        prompt = earlier[: rng.choice([200, rng.randrange(200)])] + rng.choices(
            TOKENS, k=rng.choice([1, 9, 60])
        )
        requests.append((prompt, busy.submit(prompt, 40, **options)))
        for _ in range(rng.choice([0, 0, 3, 30])):
            if busy.stepper.has_work:
                busy.step()
    busy.drain()
    plain = harness(disable_radix_cache=True, chunked_prefill_size=-1)
    prompts, replies = zip(*requests[1:], strict=True)
    assert list(replies) == [plain.run(prompt, 40, **options) for prompt in prompts]
    assert any(reply.cached_tokens for reply in replies) and any(reply.retractions for reply in replies)
    assert 0 < sum(each.drafts.accepted for each in replies) < sum(each.drafts.drafted for each in replies)


@pytest.mark.parametrize("family", [BOTH, DELTA])
def test_a_crowd_in_a_small_pool_outlives_its_worker(models, plains, family, tmp_path):
    prompts = [cluster.as_prompt(case) for case in cluster.VARIED]
    with cluster.open_engine(models[family], max_total_tokens=192, chunked_prefill_size=23) as engine:
        *replies, _ = engine.generate([*prompts, cluster.trapped(tmp_path / "log", at=30)])
        assert cluster.strikes(tmp_path / "log") == 1
        assert cluster.bits(replies) == cluster.bits(plains[family].generate(prompts))
        info = load(engine)
        assert (info["num_used_tokens"], info["max_total_num_tokens"]) == (0, 192)
        assert len(answer(engine, new_prompt(150), max_new_tokens=42)) == 42


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in (BOTH, DELTA)])
def test_so_does_a_reply_of_every_other_family(models, family, tmp_path):
    log = tmp_path / "log"
    prompt = cluster.trapped(log, at=30, input_ids=cluster.PROMPT, return_logprob=True)
    with cluster.open_engine(models[family], max_total_tokens=192, chunked_prefill_size=23) as engine:
        moved = engine.generate([prompt])
        engine.flush_cache()
        assert cluster.bits(moved) == cluster.bits(engine.generate([prompt]))
    assert cluster.strikes(log) == 1


@pytest.fixture(scope="module")
def thinker(models, tmp_path_factory):
    folder = shutil.copytree(models[DELTA], tmp_path_factory.mktemp("thinker") / "model")
    edit_config(folder, file="tokenizer_config.json", chat_template=DROPS_THOUGHTS)
    edit_config(folder, max_position_embeddings=4096)
    return folder


@pytest.mark.parametrize(("ignore_eos", "most"), [(False, len("\n_assistant\n")), (True, 47)])
def test_a_turn_whose_template_drops_thoughts_recomputes_little(thinker, ignore_eos, most):
    messages, last, recomputed = [{"role": "system", "content": "Be brief. " * 20}], [], []
    with open_engine(thinker, max_total_tokens=2048) as engine:
        for turn in range(10):
            messages.append({"role": "user", "content": f"Question {turn}? " * (turn + 1)})
            [reply] = engine.chat(messages, max_new_tokens=40, seed=turn, ignore_eos=ignore_eos)
            prompt = reply.prompt_ids
            shared = next((at for at, token in enumerate(last) if token != prompt[at]), 0)
            recomputed.append(shared - reply.cached_tokens)
            messages.append({"role": "assistant", "content": f"Hm.</think>Answer {turn}."})
            last = prompt
    assert len(last) > 1000
    assert 0 <= min(recomputed) <= max(recomputed) <= most


@pytest.mark.parametrize("clients", [16, 1])
def test_sixteen_chats_compute_their_system_prompt_once(thinker, clients):
    system = {"role": "system", "content": "Be brief. " * 200}

    def ask(letter):
        messages = [system, {"role": "user", "content": letter * 40}]
        return engine.chat(messages, max_new_tokens=4)[0].cached_tokens

    with open_engine(thinker, max_total_tokens=4096) as engine, ThreadPoolExecutor(clients) as pool:
        hits = sorted(pool.map(ask, "abcdefghijklmnop"))
    assert hits[0] == 0 and hits[1] > len(system["content"])


def test_a_long_sequence_of_a_windowed_model_holds_under_a_quarter_of_its_kv(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 6, "sliding_window": 1024, "max_position_embeddings": 16_384}
    save_model(tmp_path, "gemma3_text", head_dim=32, **sizes | layers)
    every_layer = 16_000 // 32 * loaded(tmp_path, is_draft=True, max_total_tokens=32).page_bytes
    model = loaded(tmp_path, max_total_tokens=16_384)
    harness = Harness(model.runner, model.vocab_size, model.page_count, groups=model.groups)
    reply = harness.submit(random.Random(0).choices(TOKENS, k=16_000), 5)
    while not reply.tokens:
        harness.step()
    held = harness.stepper.scheduler.usage().used_pages * model.page_bytes
    assert every_layer / 6 < held < every_layer / 4


def test_sessions_adapters_scores_sleep_and_new_weights(models, plains, tmp_path):
    model, plain = models[BOTH], plains[BOTH]
    save_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "v_proj"])
    with open_engine(model, max_total_tokens=4096, lora_paths={"tuned": str(tmp_path / "adapter")}) as engine:
        session, history = {"id": engine.open_session(streaming=True)}, []
        for _ in range(3):
            [reply] = engine.generate(turn := new_prompt(50), session_params=session, **OPTIONS)
            assert (bits(reply), reply.cached_tokens) == (
                answer(plain, history + turn),
                max(len(history) - 1, 0),
            )
            history += turn + reply.token_ids

        cold, warm = (engine.generate(history, lora_path="tuned", **OPTIONS)[0] for _ in range(2))
        assert (cold.cached_tokens, warm.cached_tokens) == (0, len(history) - 1)
        assert bits(cold) == bits(warm) != answer(plain, history)

        scoring = new_prompt(90), [new_prompt(9) for _ in range(3)], [5, 6]
        assert engine.score(*scoring).tobytes() == plain.score(*scoring).tobytes()

        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert [cached(engine, plain, history) for _ in range(2)] == [0, len(history) - 1]
        engine.update_weights_from_disk(save_trained(model, tmp_path / "trained"))
        assert answer(engine, history) != answer(plain, history)
        engine.update_weights_from_disk(model)
        assert cached(engine, plain, history) == 0


def test_a_causal_embedder_pools_the_same_in_chunks_and_after_a_shared_prefix(models):
    inputs = [TOKENS[:100] + new_prompt(20) for _ in range(3)]
    with (
        ThreadPoolExecutor(1) as thread,
        open_engine(models[BOTH], is_embedding=True, chunked_prefill_size=37) as engine,
        open_engine(models[BOTH], is_embedding=True, disable_radix_cache=True) as plain,
    ):
        engine.pause_generation()  # or the first input could be done before the others arrive
        vectors = thread.submit(engine.embed, inputs)
        wait_until(lambda: load(engine)["num_waiting_reqs"] == 3, "all the inputs wait")
        engine.continue_generation()
        assert vectors.result().tobytes() == plain.embed(inputs).tobytes()
        assert load(engine)["cache_hit_rate"] == 200 / 360


@pytest.mark.parametrize("family", [WINDOWED, BOTH])
def test_a_prefix_comes_back_from_host_memory(models, plains, family):
    with open_tiered(models[family], hicache_ratio=10, max_total_tokens=320) as engine:
        prompt = new_prompt()
        assert cached(engine, plains[family], prompt) == 0
        evict(engine)
        assert cached(engine, plains[family], prompt) == 192
        evict(engine)
        assert cached(engine, plains[family], prompt[:170] + new_prompt(30)) == 160


@pytest.mark.parametrize("family", [BOTH, DELTA])
def test_states_come_back_from_the_disk_and_a_damaged_page_is_a_miss(models, plains, family, tmp_path):
    prompts, plain = [new_prompt(), new_prompt()], plains[family]
    with on_disk(models[family], tmp_path, max_total_tokens=1024) as engine:
        for prompt in prompts:
            answer(engine, prompt)
        wait_until_written(engine)
    second = next_digest(next_digest(root_digest(None), prompts[1][:32]), prompts[1][32:64])
    [page] = tmp_path.glob(f"*/{second.hex()}.kv")
    page.write_bytes(page.read_bytes()[:-1])
    with on_disk(models[family], tmp_path, max_total_tokens=1024, tp_size=2, threads=2) as engine:
        assert [cached(engine, plain, prompt) for prompt in (*prompts, prompts[1])] == [192, 0, 199]


def test_a_windowed_models_pages_are_stored_as_if_it_had_one_group(models, plains, tmp_path):
    """As the first release did, so that its pages still open."""
    folder, prompt = models[WINDOWED], new_prompt()
    with on_disk(folder, tmp_path, chunked_prefill_size=50) as engine:
        answer(engine, prompt)
        wait_until_written(engine)
    revision = Revision(folder, by_content=True)
    whole = loaded(folder, revision, is_draft=True, max_total_tokens=256)
    pages, groups = tables_of(whole.groups, 192)
    assert groups is None
    whole.runner.forward([Span(prompt[:192], 0, pages)], [])
    facts = f"{revision.stored_names[0]} {whole.numerics} auto None 32 {whole.page_bytes}"
    identity, digest = blake2b(facts.encode(), digest_size=32).hexdigest(), root_digest(None)
    for index, row in enumerate(whole.runner.read_pages(pages)):
        digest = next_digest(digest, prompt[32 * index : 32 * index + 32])
        entry = (tmp_path / identity / f"{digest.hex()}.kv").read_bytes()
        assert entry.startswith(b"tokenloom kv page 1\n") and entry[100:] == row.tobytes()
    with on_disk(folder, tmp_path, chunked_prefill_size=50) as engine:
        assert cached(engine, plains[WINDOWED], prompt) == 192


@pytest.mark.parametrize("family", [BOTH, DELTA])
def test_blocks_and_a_state_travel_from_a_prefill_worker(models, plains, family):
    flags = "--chunked-prefill-size", 48
    with (
        split.start_worker(models[family], "prefill", *flags) as prefill,
        split.start_worker(models[family], "decode", *flags) as decode,
    ):
        known = new_prompt(300)
        prefill.ask(split.body(known[:289]))  # which leaves a snapshot just where the last page ends
        for prompt in (*map(new_prompt, (32, 33, 64, 700)), known):
            reply = split.split(prefill, decode, split.body(prompt))
            found = [(token, logprob) for logprob, token, *_ in reply["meta_info"]["output_token_logprobs"]]
            assert found == answer(plains[family], prompt, seed=3, temperature=1.0)
            assert split.moved(reply) == (len(prompt) - 1) // 32 * 32
        prefill.wait_until_drained()


@pytest.mark.parametrize("family", [WINDOWED, DELTA])
def test_8_bit_kv_has_bits_of_its_own_and_keeps_them_in_the_tiers_in_shards_and_split(
    models, plains, family, tmp_path
):
    folder, prompt, int8 = models[family], new_prompt(), {"kv_cache_dtype": "int8"}
    with cluster.open_engine(folder, disable_radix_cache=True, speculative_algorithm="NONE", **int8) as plain:
        assert answer(plain, prompt) != answer(plains[family], prompt)
        with on_disk(folder, tmp_path, max_total_tokens=1024, chunked_prefill_size=50, **int8) as engine:
            assert cached(engine, plain, prompt) == 0
            wait_until_written(engine)
        with on_disk(folder, tmp_path, max_total_tokens=1024, tp_size=2, threads=2, **int8) as engine:
            assert cached(engine, plain, prompt) == 192
        with on_disk(folder, tmp_path, max_total_tokens=1024) as engine:
            assert cached(engine, plains[family], prompt) == 0
        with (
            split.start_worker(folder, "prefill", "--kv-cache-dtype", "int8") as prefill,
            split.start_worker(folder, "decode", "--kv-cache-dtype", "int8") as decode,
        ):
            reply = split.split(prefill, decode, split.body(prompt))
        found = [(token, logprob) for logprob, token, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert found == answer(plain, prompt, seed=3, temperature=1.0) and split.moved(reply) == 192


def test_a_recurrent_draft_model_is_refused(models):
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(models[DELTA])}
    target = loaded(models[BOTH], max_total_tokens=256)
    config = EngineConfig(model_path="", **drafting)
    with pytest.raises(StartupError, match=r"qwen3_5\w* has recurrent layers"):
        load_drafter(config, target)


@pytest.mark.parametrize("flag", [None, "int8"])
def test_only_a_flag_makes_a_quantized_draft_model_warn(tiny_model, tmp_path, caplog, flag):
    metadata, tensors = contents(tiny_model)
    name = "blk.0.attn_output.weight"
    tensors[name] = random_blocks(Type.Q8_0, tensors[name].shape, 0)[0], Type.Q8_0
    config = EngineConfig(
        model_path="",
        speculative_algorithm="STANDALONE",
        speculative_draft_model_path=str(write(tmp_path / "draft.gguf", metadata, tensors)),
        speculative_draft_model_quantization=flag,
    )
    with caplog.at_level(logging.WARNING, "tokenloom"):
        load_drafter(config, loaded(tiny_model, max_total_tokens=256))
    assert ("applies only to float matrices" in caplog.text) == bool(flag)


def test_a_pool_holds_its_tokens_in_every_group(models, monkeypatch):
    model = loaded(models[BOTH], max_total_tokens=1000)
    least = 32 * (1 + model.groups.window_pages) + model.groups.state_pages
    assert model.pool.blocks == 32 and model.page_count > least > 64
    needed = model.weight_bytes + (128 << 20) + least * model.page_bytes
    monkeypatch.setattr(machine, "available_bytes", lambda: needed)
    assert loaded(models[BOTH]).pool == loaded(models[BOTH], max_total_tokens=1000).pool == (least, 32)
    with pytest.raises(StartupError, match="--max-total-tokens 1025 needs"):
        loaded(models[BOTH], max_total_tokens=1025)


def test_a_hybrid_is_profiled(models, monkeypatch, capsys):
    monkeypatch.setattr(profile, "_ROUNDS", 1)
    monkeypatch.setattr(profile, "_SECONDS_PER_CASE", 0.05)
    profile.run(
        EngineConfig(model_path=str(models[BOTH]), threads=1), streams=40, context=64, prompt_tokens=8
    )
    assert "40 streams at 64 tokens" in capsys.readouterr().out


def test_a_model_that_looks_tokens_up_in_each_layer_refuses_embeddings(models):
    with (
        open_engine(models["gemma4 E"]) as engine,
        pytest.raises(RequestError, match="input_embeds does not"),
    ):
        engine.generate([{"input_embeds": [[0.0] * 128]}])
