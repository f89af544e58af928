"""Plans each step and takes in its results."""

from collections import Counter
from typing import NamedTuple

from tokenloom._protocol.cache_groups import CacheGroups
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pairing import Fetched
from tokenloom._protocol.steps import Chunk, PageCopy, Plan
from tokenloom._protocol.worker import Finish, Output, Submit
from tokenloom._scheduler.admission import Admission
from tokenloom._scheduler.budgets import fit_tiles
from tokenloom._scheduler.cache.grouped_manager import GroupedKVManager
from tokenloom._scheduler.cache.kv_manager import KVManager
from tokenloom._scheduler.cache.prefix_cache import Watcher
from tokenloom._scheduler.open_sequences import OpenSequences
from tokenloom._scheduler.pacing import Pacer
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings
from tokenloom._scheduler.step_times import Work
from tokenloom._scheduler.waiting_queue import PREFIX_RANKED


class Usage(NamedTuple):
    """A snapshot of the scheduler, for reports of load."""

    running: int
    max_running: int
    waiting: int
    retracted: int  # of the waiting
    waiting_tokens: int
    waiting_uncached_tokens: int
    page_count: int
    used_pages: int
    cached_pages: int  # that no sequence uses
    cache_hit_rate: float


class Scheduler:
    """Call `plan`, run what it returns, then `commit`. Between the two, only `extend` and `borrow`."""

    def __init__(self, settings: Settings, page_count: int, groups: CacheGroups | None = None) -> None:
        if groups and (groups.window_pages or groups.state_pages):
            self._kv: KVManager = GroupedKVManager(page_count, settings.cache_prefixes, groups)
        else:
            self._kv = KVManager(page_count, settings.cache_prefixes)
        self._kv.chunk_tokens = settings.prompt_budget
        self._open = open_sequences = OpenSequences(self._kv, settings.policy)
        self._admission = Admission(settings, self._kv, open_sequences)
        self.sequences, self.exchange = open_sequences.sequences, open_sequences.exchange
        # Every step reads these, so they are one look-up away.
        self._queue, self._reading, self._decoding = (
            open_sequences.queue,
            open_sequences.reading,
            open_sequences.decoding,
        )
        self.held_back: set[int] = set()  # while these decode, they keep their pages and get no chunk
        self.work = Work(0, [])  # of the latest plan
        self._shares = open_sequences.shares
        self._pacer = Pacer()
        self._read_in_step: list[tuple[Sequence, int]] = []
        self._arrival_count = 0
        self._stalled_at: object = None  # the `_admission_state` in which no sequence could start
        self._has_backlog = False  # the last plan left sequences waiting

    @property
    def has_work(self) -> bool:
        """False while every sequence is held back, or waits for pages from outside or for memory."""
        if self._ready_to_decode():
            return True
        return len(self.sequences) > len(self._decoding) and not self._is_stalled()

    @property
    def queue_timeout(self) -> float | None:
        return self._admission.settings.queue_timeout

    def watch(self, watcher: Watcher) -> None:
        self._kv.watch(watcher)

    def configure(self, settings: Settings) -> None:
        """Sequences that run go on, even past a lower limit."""
        self._admission.settings = (
            settings.for_encoder() if self._admission.settings.whole_prompts else settings
        )
        self._queue.policy = settings.policy
        self._kv.chunk_tokens = settings.prompt_budget

    def check_queue_limit(self, caller: str, held_elsewhere: int = 0) -> None:
        """Raise `RequestError` if the queue is full, unless other keys have filled this one's part of it."""
        settings = self._admission.settings
        # A burst that the next step has places for is not a queue.
        places = 0 if self._has_backlog else max(settings.max_running - self._open.running_count(), 0)
        if len(self._queue.sequences) + held_elsewhere - places < settings.max_queued:
            return
        waiting = {name: share.open - share.running for name, share in self._shares.callers.items()}
        own = waiting.pop(caller, 0) + held_elsewhere
        rivals = sum(count > 0 for count in waiting.values())
        if not rivals or own >= -(-settings.max_queued // (rivals + 1)):
            raise RequestError(f"The queue is full: max_queued_requests is {settings.max_queued}.", 429)

    def add(self, request: Submit, submitted_at: float) -> None:
        """Queue a valid request that fits the pool, or raise `RequestError` if the queue is full."""
        if request.reply is None:  # otherwise another worker has already accepted it
            self.check_queue_limit(request.caller)
        member = self._shares.join(request)
        sequence = Sequence(request, member, self._arrival_count, submitted_at, self._pacer.step_count)
        self._arrival_count += 1
        self.sequences[request.id] = sequence
        self._queue.add(sequence)

    def abort(self, sequence_id: int, finish: Finish, now: float) -> Output:
        sequence = self.sequences[sequence_id]
        output = Output(sequence_id, finish=finish)
        if sequence.first_output_at is None:
            output.cached_tokens, output.fetched = sequence.cached_tokens, sequence.fetched
        self._end(sequence, output, now)
        return output

    def expire(self, now: float) -> list[Output]:
        """End the sequences that have waited too long for their first step."""
        timeout = self._admission.settings.queue_timeout
        if timeout is None:
            return []
        return [
            self.abort(sequence.id, _timed_out(timeout), now)
            for sequence in self._queue.unstarted_since(now - timeout)
        ]

    def fill(self, sequence_id: int, page_count: int, is_cached: bool) -> None:
        """That many of `exchange.vacant_pages` have been written, from the second tier or else by a peer."""
        self._count_fetched(sequence_id, self.exchange.fill(sequence_id, page_count), is_cached)

    def vacant_states(self, sequence_id: int) -> list[list[int]]:
        """Each is to get the state after the filled pages, and `fill_state` must follow at once."""
        return self._kv.vacant_states(self.exchange.receiving[sequence_id], self._open.kept_back())

    def fill_state(self, sequence_id: int, is_cached: bool) -> None:
        """Nothing more may come after this."""
        self._count_fetched(sequence_id, self._kv.fill_state(self.sequences[sequence_id]), is_cached)

    def stop_receiving(self, sequence_id: int) -> None:
        """No more pages will come, so the rest is computed."""
        self._open.stop_receiving(sequence_id)

    def release_kept(self, sequence_id: int) -> None:
        """Nobody needs an offered sequence's pages any longer, whether or not it has ended."""
        if sequence := self.sequences.get(sequence_id):
            sequence.is_offered = False
        self.exchange.release_kept(sequence_id)

    def retract_all(self) -> int:
        """Send the running sequences back to the queue, and return how many there were."""
        running = self._open.running()
        for sequence in running:
            self._open.retract(sequence)
        self.exchange.release_all_kept()
        self._kv.audit_idle()
        return len(running)

    def usage(self) -> Usage:
        waiting = self._queue.sequences
        tokens = sum(len(sequence.tokens) for sequence in waiting)
        cached = sum(self._kv.match(sequence).token_count for sequence in waiting[:PREFIX_RANKED])
        return Usage(
            self._open.running_count(),
            self._admission.settings.max_running,
            len(waiting),
            sum(sequence.retractions > 0 for sequence in waiting),
            tokens,
            tokens - cached,
            *self._kv.page_counts(),
            self._admission.cached_tokens / max(self._admission.prompt_tokens, 1),
        )

    def flush(self, despite_waiting: bool = False) -> bool:
        """Empty the prefix cache, unless a sequence is waiting or running."""
        if self._open.running_count() or (self.sequences and not despite_waiting):
            return False
        self.exchange.release_all_kept()
        self._kv.flush()
        return True

    def plan(self, now: float) -> Plan:
        """There is a chunk unless idle, or unless pages come from outside or are kept for it."""
        for sequence in self._kv.filled(self._decoding):
            self._open.grow(sequence, len(sequence.tokens))
        copies: list[PageCopy] = []
        if self._reading or (len(self.sequences) > len(self._decoding) and not self._is_stalled()):
            self._read_in_step = self._admission.plan(copies, now)
            self._has_backlog = bool(self._queue.sequences)
            only_waits = not self._reading and (self._has_backlog or self.exchange.receiving)
            self._stalled_at = self._admission_state() if only_waits else None
        self._pacer.step_count += 1
        streams = decoding = self._ready_to_decode()
        if self._read_in_step or self._shares.crowd_count:
            streams, decoding = self._divide(decoding)

        chunks = []
        for sequence in decoding:
            start = sequence.computed
            sequence.computed = start + 1
            chunks.append(Chunk(sequence.id, sequence.tokens[start:], start, sequence.pages, sequence.groups))
        for sequence, token_count in self._read_in_step:
            start = sequence.computed
            sequence.computed = end = start + token_count
            chunks.append(
                Chunk(sequence.id, sequence.tokens[start:end], start, sequence.pages, sequence.groups)
            )
        self.work = Work(len(streams), chunks[len(streams) :])
        return Plan(copies, chunks)

    def record_time(self, work: Work, seconds: float, outputs: list[Output]) -> None:
        """How long a planned step took, by which later steps are sized."""
        rows = work.streams + len(work.extra)
        if work.extra and (rows > 1 or len(work.extra[0].tokens) > 1):
            self._pacer.times.record(work, seconds)
        elif rows:
            has_drafts = sum([len(output.tokens) for output in outputs]) > rows
            self._pacer.times.record_plain(rows, seconds, has_drafts)

    def extend(self, sequence_id: int, token_count: int) -> bool:
        """Lengthen a planned chunk's pages to hold a draft. `commit` takes back what is not accepted.

        Neither this nor `borrow` takes the pages that are kept back for the running sequences.
        """
        return self._kv.extend(self.sequences[sequence_id], token_count, self._open.kept_back())

    def borrow(self, count: int) -> list[int]:
        """Scratch pages until `commit`: all that are asked for, or none."""
        return self._kv.borrow(count, self._open.kept_back())

    def commit(self, outputs: list[Output], now: float) -> None:
        """Take the step's outputs, and fill in their cache counts, timings and retractions.

        A sequence whose last pending token was run must have an output with a token or a finish.
        With several tokens, all but the last were drafts, whose KV is in the sequence's pages.
        """
        if self._read_in_step:
            self._commit_reading()
        sequences = self.sequences
        ended = []
        for output in outputs:
            sequence = sequences[output.id]
            sequence.tokens += output.tokens
            if len(output.tokens) > 1:
                sequence.computed = len(sequence.tokens) - 1
            if sequence.first_output_at is None:
                sequence.first_output_at = now
                output.cached_tokens, output.fetched = sequence.cached_tokens, sequence.fetched
            if output.finish is not None:
                ended.append(output)
        if self._kv.has_loans:
            self._kv.end_loans()
        for output in ended:
            self._end(sequences[output.id], output, now)

    def audit(self) -> None:
        """Check who owns every page. Slow; a constant-time check runs whenever the scheduler falls idle."""
        running = self._open.running()
        self._kv.audit([*running, *self.exchange.kept.values()])
        counts = Counter(share for one in running for share in (one.member.caller, one.member.call))
        for member in (sequence.member for sequence in self.sequences.values()):
            if (member.caller.running, member.call.running) != (counts[member.caller], counts[member.call]):
                raise AssertionError("a key or a call miscounts its running sequences")

    def _ready_to_decode(self) -> list[Sequence]:
        held_back = self.held_back
        return [each for each in self._decoding if each.id not in held_back] if held_back else self._decoding

    def _divide(self, decoding: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Settles what this step reads. Returns the streams, and all that decode in it, the streams first."""
        settings = self._admission.settings
        if settings.whole_prompts:
            return decoding, decoding
        streams, crowd, reads = self._pacer.divide(settings, decoding, self._read_in_step)
        self._read_in_step = fit_tiles(reads)
        if self._kv.has_groups and reads:
            self._plan_groups()  # which may retract any of them
            streams, crowd = ([one for one in some if one.has_pages] for some in (streams, crowd))
        return streams, streams + crowd

    def _plan_groups(self) -> None:
        """Find blocks for the chunks of prompts, and then pages for their snapshots."""
        for sequence, token_count in self._read_in_step:
            self._open.grow(sequence, sequence.computed + token_count)
        self._read_in_step = [read for read in self._read_in_step if read[0].has_pages]
        waiting, reserve = self._queue.sequences[:PREFIX_RANKED], self._open.kept_back()
        for sequence, token_count in self._read_in_step:
            self._kv.plan_snapshots(sequence, sequence.computed + token_count, waiting, reserve)

    def _count_fetched(self, sequence_id: int, gained: int, is_cached: bool) -> None:
        sequence = self.sequences[sequence_id]
        if sequence.retractions or not gained:
            return  # a request reports what it found when it first started
        sequence.fetched = fetched = sequence.fetched or Fetched()
        if is_cached:
            fetched.host += gained
            sequence.cached_tokens += gained
            self._admission.cached_tokens += gained
        else:
            fetched.transferred += gained

    def _is_stalled(self) -> bool:
        """Whether admission has started nothing, and would start nothing now."""
        return self._stalled_at == self._admission_state()

    def _admission_state(self) -> object:
        """Changes with whatever may let a sequence start.

        Between two admissions no change undoes another: while no sequence arrives, they only end, go back
        to the queue, or leave the exchange. Free pages need no count, since only those events add any.
        """
        exchange = self.exchange
        return (
            self._admission.settings,
            self._arrival_count,
            len(self.sequences),
            len(self._queue.sequences),
            exchange.fill_count,
            len(exchange.receiving),
            len(exchange.kept),
        )

    def _commit_reading(self) -> None:
        for sequence, _ in self._read_in_step:
            self._kv.publish(sequence)
            if not sequence.pending:
                self._reading.remove(sequence)
                self._decoding.append(sequence)
        self._read_in_step = []

    def _end(self, sequence: Sequence, output: Output, now: float) -> None:
        output.timings = sequence.timings(now)
        output.retractions = sequence.retractions
        del self.sequences[sequence.id]
        finish = output.finish or Finish("abort")
        if sequence.has_pages:
            self._open.stop_running(sequence, keeps_pages=sequence.is_offered and finish.type != "abort")
        else:
            self._queue.remove(sequence)
            self._has_backlog = self._has_backlog and bool(self._queue.sequences)
        self._shares.leave(sequence.member)
        if self.exchange.supplier is not None:
            self.exchange.supplier.ended(sequence.id, finish)
        if not self.sequences and not self.exchange.kept:
            self._kv.audit_idle()


def _timed_out(timeout: float) -> Finish:
    message = f"The request waited in the queue for longer than queue_timeout, {timeout:g} seconds."
    return Finish("abort", message=message, status=503)
