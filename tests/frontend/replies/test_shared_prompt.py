from array import array

from tests.frontend.scripted import ScriptedWorker, in_loop, request
from tokenloom._protocol.worker import Finish, LogprobOptions, Timings, TokenLogprob

DONE = {"finish": Finish("length"), "timings": Timings(0, 0, 0)}
SCORES = [TokenLogprob(5, None), TokenLogprob(6, -1.0)]


async def two_samples(tokenizer):
    worker = ScriptedWorker(tokenizer)
    asked = request(None, input_ids=[5, 6], n=2, logprobs=LogprobOptions(0), hidden_states="all")
    return worker, await worker.frontend.generate([asked])


@in_loop
async def test_only_the_first_sample_reads_the_prompt_out_even_if_it_comes_last(tokenizer):
    worker, generation = await two_samples(tokenizer)
    asked = [(submit.logprobs.prompt_start, submit.hidden_states) for submit in worker.submits]
    assert asked == [(0, "all"), (None, "last")]
    worker.say([8], id=1, hidden_states=array("f", [3, 4]).tobytes(), **DONE)
    worker.say([7], id=0, hidden_states=array("f", [1, 2, 3, 4]).tobytes(), prompt_logprobs=SCORES, **DONE)
    results = [
        (one.tokens, one.prompt_logprobs, [list(row) for row in one.hidden_states])
        for one in await generation.results()
    ]
    assert results == [([7], SCORES, [[1, 2], [3, 4]]), ([8], SCORES, [[1, 2], [3, 4]])]


@in_loop
async def test_the_others_fail_with_a_first_sample_that_never_ran(tokenizer):
    worker, generation = await two_samples(tokenizer)
    timed_out = Finish("abort", message="Too late.", status=503)
    worker.say([8], id=1)
    worker.say([], timed_out, id=0, timings=Timings(1, 0, 0))
    assert [one.finish async for one in generation if one.finish] == [timed_out, timed_out]
    assert worker.aborted == [1]


@in_loop
async def test_closing_ends_a_sample_that_is_held_back(tokenizer):
    worker, generation = await two_samples(tokenizer)
    worker.say([8], id=1, **DONE)
    generation.close()
    assert [delta.finish.type async for delta in generation] == ["abort", "abort"]
