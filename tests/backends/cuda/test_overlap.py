"""Overlapped steps against synchronous ones, on a model whose logits are a hash of its KV."""

from time import monotonic

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.executor.fake_runner import GROUPS, VOCAB_SIZE, FakeRunner, fake_harness
from tests.executor.harness import Harness
from tokenloom._backends.logprobs import Logprobs
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.speculator import Speculator
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._executor.sampling.logprobs import score_rows
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.worker import Grammar, LogprobOptions
from tokenloom._worker.stepping import overlap
from tokenloom._worker.stepping.overlap import OverlappingStepper
from tokenloom._worker.stepping.stepper import Stepper


class QueueingRunner(FakeRunner):
    """Notes the order of launches and waits."""

    def __init__(self, page_count, vocab_size=VOCAB_SIZE, groups=None):
        super().__init__(page_count, vocab_size, groups)
        self.events = []
        self._picks = []

    def forward(self, spans, outputs):
        self.events.append("forward")
        super().forward(spans, outputs)

    def launch_scored(self, spans, outputs, draws, queries):
        self.events.append("launch")
        fed = [([max(self._picks[~t], 0) if t < 0 else t for t in tokens], *rest) for tokens, *rest in spans]
        super().forward(fed, outputs)
        self._picks = picks = self.sample(self.logits(0, len(draws)), draws) if draws else []
        scores = [self._score(query, picks[query.row]) for query in queries]
        return lambda: self.events.append("wait") or (picks, scores)

    def _score(self, query, token):
        options = LogprobOptions(top=query.top, token_ids=query.token_ids)
        [entry] = score_rows(self, self.logits(query.row, 1), [0], [token], [options], [query.temperature])
        values, tokens = zip((entry.logprob, token), *entry.top, *entry.chosen, strict=True)
        return Logprobs(list(tokens), list(values))


class Supplier:
    """Brings every whole page that a sequence lacks, a few steps late, as a peer or the second tier would."""

    def __init__(self, stepper, runner):
        self._scheduler, self._runner, self._settled = stepper.scheduler, runner, 0
        stepper.transfers = stepper.scheduler.exchange.supplier = self

    def may_supply(self, sequence, first_page):
        return first_page < sequence.reuse_limit // PAGE_TOKENS

    def settle(self):
        scheduler = self._scheduler
        self._settled += 1
        if self._settled % 4 and scheduler.has_work:
            return
        for sequence in list(scheduler.exchange.receiving.values()):
            count = len(scheduler.exchange.vacant_pages(sequence.id, 99))
            start = sequence.computed // PAGE_TOKENS * PAGE_TOKENS
            tokens = sequence.tokens[start : start + count * PAGE_TOKENS]
            FakeRunner.forward(self._runner, [(tokens, start, sequence.pages, None)], [])
            scheduler.fill(sequence.id, count, is_cached=True)
            scheduler.stop_receiving(sequence.id)

    def _ignore(self, *arguments):
        pass

    start = cancel = ended = submitted = _ignore


def overlapped(runner, page_count, vocab_size=VOCAB_SIZE, **options):
    return Harness(runner, vocab_size, page_count, stepper=OverlappingStepper, **options)


FEATURES = [{}] * 8 + [
    {"logprobs": LogprobOptions(top=1)},
    {"logprobs": LogprobOptions(tempered=True)},
    {"frequency_penalty": 0.5},
]
requests = st.builds(
    lambda stem, length, reply, stops, feature, **options: (
        [(stem + position) % VOCAB_SIZE for position in range(length)],
        reply,
        {"stop_token_ids": list(range(stops)), **feature, **options},
    ),
    stem=st.integers(0, 1),
    length=st.sampled_from([1, 5, 30, 31, 32, 33, 62]),
    reply=st.sampled_from([0, 1, 2, 3, 9, 40, 40, 66]),
    stops=st.sampled_from([0, 3, 30]),
    feature=st.sampled_from(FEATURES),
    temperature=st.sampled_from([0.0, 0.7]),
    seed=st.integers(0, 2),
    priority=st.integers(0, 1),
)
events = requests | requests | st.integers(1, 30) | st.sampled_from(["abort", "pause", "retract", "swap"])


@settings(max_examples=210, deadline=None, derandomize=True)
@given(
    events=st.lists(events, min_size=4, max_size=20),
    page_count=st.sampled_from([4, 6, 64]),
    chunk=st.sampled_from([7, 512]),
    policy=st.sampled_from(["fcfs", "priority"]),
    drafts=st.booleans(),
    kind=st.sampled_from(["plain", "supplied", "state"]),
)
def test_replies_are_those_of_synchronous_steps(events, page_count, chunk, policy, drafts, kind):
    speculator = Speculator(NgramDrafter(4)) if drafts else None
    options = {"chunked_prefill_size": chunk, "schedule_policy": policy, "speculator": speculator}
    groups = GROUPS.get(kind)
    page_count += page_count // 3 * groups.state_pages if groups else 0
    harness = overlapped(QueueingRunner(page_count, groups=groups), page_count, groups=groups, **options)
    stepper, submitted = harness.stepper, []
    if kind == "supplied":
        Supplier(stepper, stepper.executor.runner)
    for event in events:
        if isinstance(event, tuple):
            submitted.append((event, harness.submit(event[0], event[1], **event[2])))
        elif isinstance(event, int):
            for _ in range(event):
                if stepper.has_work:
                    harness.step()
                    stepper.scheduler.audit()
        elif event == "abort":
            stepper.abort([reply.id for _, reply in submitted if reply.finish is None][:1])
        else:
            stepper.catch_up()  # as the loop does before any command
            if event == "retract":
                stepper.scheduler.retract_all()
            elif event == "swap":
                executor = stepper.executor
                stepper.detach()
                stepper.attach(executor)
    harness.drain()

    reference = fake_harness()
    for (prompt, length, extra), reply in submitted:
        expected = reference.run(prompt, length, **extra)
        if reply.finish.type == "abort":
            assert reply.tokens == expected.tokens[: len(reply.tokens)]
        else:
            assert reply == expected
        # What the steps left in the cache, the rows that ran for nothing included, is sound.
        again = (prompt + reply.tokens + [1])[:120]
        assert harness.run(again, 2) == reference.run(again, 2)


@pytest.mark.parametrize("logprobs", [None, LogprobOptions(top=2)])
def test_a_step_is_launched_before_the_last_is_waited_for(logprobs):
    runner = QueueingRunner(8)
    harness = overlapped(runner, 8)
    assert len(harness.run([1, 2, 3], 4, logprobs=logprobs).tokens) == 4
    assert runner.events == ["launch", *["launch", "wait"] * 3, "wait"]
    assert not harness.stepper.has_work and not harness.stepper.executor.sequences


def test_sequences_that_fill_the_pool_are_retracted_while_steps_overlap():
    harness = overlapped(QueueingRunner(5), 5)
    replies = [harness.submit([index] * 20, 90) for index in range(3)]
    harness.drain()
    assert any(reply.retractions for reply in replies)
    assert replies == [fake_harness().run([index] * 20, 90) for index in range(3)]


@pytest.mark.parametrize("begun", [1, 19])
def test_a_reply_that_another_worker_began_goes_on_while_steps_overlap(begun):
    options = {"temperature": 1.0, "seed": 3}
    expected = fake_harness().run([4] * 30, 20, **options).tokens
    runner = QueueingRunner(8)
    harness = overlapped(runner, 8, speculator=Speculator(NgramDrafter(4)))
    resumed = harness.run([4] * 30, 20, reply=expected[:begun], **options)
    assert (resumed.tokens, resumed.finish.type) == (expected[begun:], "length")
    assert runner.events[0] == "launch"


def test_the_queue_times_out_while_every_sequence_waits_for_pages(monkeypatch):
    harness = overlapped(QueueingRunner(8), 8, max_running_requests=1, queue_timeout=60.0)
    stepper = harness.stepper
    Supplier(stepper, stepper.executor.runner)
    harness.submit([1] * 40, 2)
    queued = harness.submit([2], 2)
    monkeypatch.setattr(overlap, "monotonic", lambda: monotonic() + 100)
    assert [(output.id, output.finish.status) for output in stepper.step()] == [(queued.id, 503)]


def test_a_failed_pick_ends_only_its_request():
    class Overflowing(QueueingRunner):
        def sample(self, logits, draws):
            tokens = super().sample(logits, draws)
            return [-1 if draw[-1] == 12 else token for draw, token in zip(draws, tokens, strict=True)]

    harness = overlapped(Overflowing(8), 8)
    failing, other = harness.submit([1] * 10, 9), harness.submit([2] * 20, 9)
    harness.drain()
    assert (len(failing.tokens), failing.finish.status) == (2, 500)
    assert other == fake_harness().run([2] * 20, 9)


@pytest.mark.parametrize("repeats", [False, True])
def test_drafts_take_over_only_while_they_pay(repeats):
    class Counting(QueueingRunner):
        def sample(self, logits, draws):
            return [draw[-1] % (3 if repeats else VOCAB_SIZE) for draw in draws]

    runner = Counting(8)
    speculator = Speculator(
        NgramDrafter(4), clock=lambda: 0.0
    )  # or this machine's timings would price the rows
    reply = overlapped(runner, 8, speculator=speculator).run([0], 90)
    assert reply.tokens == [position % (3 if repeats else VOCAB_SIZE) for position in range(1, 91)]
    assert reply.drafts.steps + reply.drafts.accepted == 89
    assert runner.events.count("launch") == (16 if repeats else 85)


def test_a_grammar_makes_steps_synchronous_while_it_runs(model_dir):
    vocab = 49152
    compiler = GrammarCompiler(str(model_dir), vocab, [2])
    runner, grammar = QueueingRunner(8, vocab), Grammar("regex", "[a-f]{6}")
    harness = overlapped(runner, 8, vocab, compiler=compiler)
    reference = fake_harness(vocab_size=vocab, compiler=compiler)
    expected = reference.run([5], 20, grammar=grammar)  # which also compiles it
    plain = harness.submit([7], 20)
    harness.step()
    constrained = harness.submit([5], 20, grammar=grammar)
    harness.drain()
    assert (plain, constrained) == (reference.run([7], 20), expected)
    assert "forward" in runner.events and runner.events[-2:] == ["wait", "wait"]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("groups", [None, GROUPS["both"]])
def test_sitting_out_steps_and_paced_chunks_change_no_token(overlaps, groups):
    def tokens(kind, has_keys):
        harness = Harness(QueueingRunner(900, groups=groups), VOCAB_SIZE, 900, stepper=kind, groups=groups)
        replies, row_counts = [], set()
        for call, (key, count, length) in enumerate([("a", 40, 9), ("b", 1, 5), ("c", 2, 300)]):
            whose = {"caller": key, "call": call} if has_keys else {}
            prompts = [[(call + index + at) % VOCAB_SIZE for at in range(length)] for index in range(count)]
            replies += [harness.submit(prompt, 30, **whose) for prompt in prompts]
            for _ in range(8):
                harness.step()
                row_counts.add(len(harness.stepper.last_chunks))
        harness.drain()
        assert (min(row_counts) < 40) == has_keys
        return [reply.tokens for reply in replies]

    assert tokens(OverlappingStepper if overlaps else Stepper, True) == tokens(Stepper, False)
