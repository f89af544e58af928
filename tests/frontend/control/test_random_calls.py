import random
import threading
from collections import Counter

from tests.frontend.control.helpers import (
    LONG,
    answer,
    assert_no_page_is_held,
    bits,
    open_engine,
    tensors_of,
    workers,
)
from tests.support import PROJECT
from tokenloom import RequestError

CALLERS, CALLS = 4, 250
CLIENTS = 4
OPTIONS = {"seed": 1, "ignore_eos": True, "return_logprob": True}
PROMPTS = [[*LONG[: 20 + 23 * index], index + 3] for index in range(6)]


def test_a_thousand_overlapping_calls_under_load(old, new, on_old, on_new, threads, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
    monkeypatch.setenv("AUDIT_LOG", str(tmp_path / "audits"))
    folders = {"old": old, "new": new}
    tensors = {name: tensors_of(folder) for name, folder in folders.items()}
    references = {"old": on_old, "new": on_new}
    tags = [None, ["weights"], ["kv_cache"]]
    done, replies = threading.Event(), []

    def call_at_random(seed):
        pick, outcomes = random.Random(seed), Counter()
        for _ in range(CALLS):
            name = pick.choice(list(folders))
            calls = [
                (2, engine.pause_generation, [pick.choice(["wait", "retract", "in_place"])], {}),
                (0.3, engine.pause_generation, [], {}),
                (5, engine.continue_generation, [], {}),
                (1, engine.release_memory_occupation, [pick.choice(tags)], {}),
                (4, engine.resume_memory_occupation, [pick.choice([None, *tags])], {}),
                (1, engine.update_weights_from_disk, [folders[name]], {"weight_version": name}),
                (1, engine.update_weights_from_tensor, [tensors[name]], {"weight_version": name}),
                (0.3, engine.update_weights_from_disk, [old / "absent"], {}),
                (0.2, engine.begin_weight_update, [], {}),
                (0.6, engine.end_weight_update, [], {}),
                (2, engine.flush_cache, [], {}),
                (0.3, engine.abort, [], {"abort_all": True}),
                (1, engine.set_internal_state, [], {"max_running_requests": pick.randint(1, 8)}),
                (1, engine.set_internal_state, [], {"chunked_prefill_size": pick.choice([7, 64, -1])}),
                (1, engine.get_loads, [], {}),
                (0.5, engine.get_server_info, [], {}),
            ]
            [(_, method, arguments, options)] = pick.choices(calls, [call[0] for call in calls])
            try:
                method(*arguments, **options)
                outcomes[200] += 1
            except RequestError as error:
                outcomes[error.status] += 1
        return outcomes

    def keep_asking(seed):
        pick = random.Random(seed)
        while not done.is_set():
            replies.extend(engine.generate(pick.sample(PROMPTS, 2), max_new_tokens=24, **OPTIONS))

    audited = {"logit_processors": ["unused=tests.frontend.control.auditing:unused"]}
    with open_engine(old, max_total_tokens=384, weight_version="old", **audited) as engine:
        worker = workers()
        clients = [threads.submit(keep_asking, seed) for seed in range(CLIENTS)]
        outcomes = sum(threads.map(call_at_random, range(CALLERS)), Counter())
        done.set()
        engine.resume_memory_occupation()
        engine.continue_generation()
        for client in clients:
            client.result()
        assert_no_page_is_held(engine)
        assert workers() == worker  # none has crashed and been replaced
        assert answer(engine) == answer(references[engine.get_model_info()["weight_version"]])

    audits = Counter((tmp_path / "audits").read_text().splitlines())
    assert audits.keys() == {"sound"} and audits.total() > 900
    assert outcomes.total() == 1000 and outcomes.keys() <= {200, 400, 409}
    assert any(len(reply.weight_versions) > 1 for reply in replies)
    assert any(reply.finish_reason == "length" for reply in replies)
    spans = {
        (
            span.version,
            tuple(reply.prompt_ids + reply.token_ids[: span.start]),
            tuple(bits(reply)[span.start : span.end]),
        )
        for reply in replies
        for span in reply.weight_versions
    }
    for version, prompt, found in spans:
        assert tuple(answer(references[version], list(prompt), max_new_tokens=len(found))) == found
