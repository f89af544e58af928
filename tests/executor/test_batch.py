from tests.executor.fake_runner import VOCAB_SIZE, FakeRunner
from tokenloom._backends.runner import Span
from tokenloom._executor.batch import GenerationBatch, ReadoutChunk
from tokenloom._executor.drafting.interface import Draft
from tokenloom._executor.drafting.verification import DraftCheck
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import LogprobOptions, Sampling, Submit


def sequence(id, length, **fields):
    request = Submit(id=id, prompt=[1] * length, max_new_tokens=9, sampling=Sampling(seed=0), **fields)
    return SequenceState(request, VOCAB_SIZE, {}, None)


def test_sampled_rows_come_first_and_a_tree_wants_each_node_once():
    scored = sequence(0, 4, logprobs=LogprobOptions(prompt_start=2))
    unfinished, drafting, decoding = sequence(1, 9), sequence(2, 6), sequence(3, 8)
    drafting.adapter = 5
    chunks = [
        Chunk(0, [1] * 4, 0, [0]),
        Chunk(1, [1] * 3, 0, [1]),
        Chunk(2, [1], 5, [2]),
        Chunk(3, [1], 7, [3]),
    ]
    tree = DraftCheck(Draft([10, 11, 12], [-1, 0, 0]), chunks[2], FakeRunner(8, VOCAB_SIZE), lambda _: [7])

    batch = GenerationBatch(chunks, dict(enumerate([scored, unfinished, drafting, decoding])), {2: tree})

    assert [Span(*span) for span in batch.spans] == [
        Span([1] * 3, 0, [1]),
        Span([1, 10, 11], 5, [2], adapter=5),
        Span([1, 10, 12], 5, [7], adapter=5),
        Span([1], 7, [3]),
        Span([1] * 4, 0, [0]),
    ]
    assert batch.wanted_rows == [3, 4, 5, 8, 9, 12, 13]
    assert batch.first_rows == {1: 0, 2: 3, 3: 9, 0: 10}
    assert batch.picking == [drafting, decoding]
    assert batch.readouts == [ReadoutChunk(scored, output_offset=3, end=4)]
