"""Follows each request from the frontend's few calls, and hands what it learns to those who keep it."""

import logging
from time import monotonic

from tokenloom._frontend.callers import Caller, current_caller
from tokenloom._frontend.control.operations import Control
from tokenloom._frontend.monitor.health import Health
from tokenloom._frontend.monitor.record import ReceivedRequest, ReplyRecord, RequestRecord, caller_headers
from tokenloom._frontend.monitor.stats import KeyTotals, Stats
from tokenloom._frontend.monitor.throughput_log import ThroughputLog
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import Output, Ready

_log = logging.getLogger("tokenloom")


class Monitor:
    def __init__(self, config: EngineConfig, info: Ready, control: Control, health: Health) -> None:
        self.stats = Stats(control)
        self.unwatched: set[str] = set()  # the rids of health probes
        self._control = control
        self._throughput = ThroughputLog(self.stats, health, config.log_interval)
        self._records: dict[tuple[Caller, str], RequestRecord] = {}
        self._replies: dict[int, tuple[RequestRecord, ReplyRecord]] = {}
        self._dump = self._tracer = None
        if config.crash_dump_folder is not None:
            from tokenloom._frontend.monitor.crash_dump import CrashDump

            self._dump = CrashDump(config.crash_dump_folder, config, info.numerics, control)
        if config.enable_trace:
            from tokenloom._frontend.monitor.tracing import Tracer

            self._tracer = Tracer(config.otlp_traces_endpoint, config.served_model_name or config.model_path)
        elif config.otlp_traces_endpoint is not None:
            raise StartupError("--otlp-traces-endpoint needs --enable-trace.")

    def on_start(self, id: int, rid: str, plan: Plan, tokens: list[int], received: ReceivedRequest) -> None:
        """For each reply. `tokens` is the list in which it will grow."""
        if rid in self.unwatched:
            return
        if not self._records:
            self._throughput.work_began()
        caller = current_caller()
        record = self._records.get((caller, rid))
        if record is None:
            caller.spend(len(plan.submit.prompt))
            if caller.name:
                self.stats.by_key.setdefault(caller, KeyTotals())
            record = RequestRecord(
                caller,
                rid,
                received.request,
                plan,
                self._control.weight_version,
                caller_headers(),
                received.at,
                monotonic(),
            )
            self._records[caller, rid] = record
        record.replies.append(ReplyRecord(tokens))
        record.unfinished += 1
        self._replies[id] = record, record.replies[-1]

    def on_step(self, outputs: list[Output], dp_rank: int) -> None:
        now, stats, replica = monotonic(), self.stats, self.stats.by_replica[dp_rank]
        for output in outputs:
            entry = self._replies.get(output.id)
            if entry is None:
                continue
            record, reply = entry
            count = len(output.tokens)
            if reply.first_token_at is not None:
                if count:
                    stats.inter_token_seconds.add(now - reply.last_token_at, count)
                    replica.later_tokens += count
                    replica.later_token_seconds += now - reply.last_token_at
            elif count or output.finish is None or output.finish.type != "abort":
                reply.first_token_at = now
                reply.cached_tokens = output.cached_tokens or 0
                stats.first_token_seconds.add(now - record.arrived_at)
                stats.prompt_tokens += len(record.plan.submit.prompt)
                stats.cached_tokens += reply.cached_tokens
                if fetched := output.fetched:
                    stats.host_cached_tokens += fetched.host
                    stats.transferred_tokens += fetched.transferred
                replica.replies += 1
                replica.first_tokens += count
                replica.first_token_seconds += now - record.arrived_at
                replica.prompt_tokens += len(record.plan.submit.prompt)
                replica.cached_tokens += reply.cached_tokens
                if record.caller.name:
                    stats.by_key[record.caller].prompt_tokens += len(record.plan.submit.prompt)
                    stats.by_key[record.caller].cached_tokens += reply.cached_tokens
            reply.last_token_at = now
            stats.generated_tokens += count
            if record.caller.name:
                stats.by_key[record.caller].generated_tokens += count
                record.caller.spend(count)

    def on_finish(self, id: int, delta: Delta) -> None:
        entry = self._replies.pop(id, None)
        if entry is None or delta.finish is None:
            return
        (record, reply), stats = entry, self.stats
        reply.ended_at, reply.finish, reply.timings = monotonic(), delta.finish, delta.timings
        record.weight_version = delta.weight_version  # it may have waited through an update
        stats.requests += 1
        stats.aborted_requests += delta.finish.type == "abort"
        if record.caller.name:
            stats.by_key[record.caller].requests += 1
        stats.retractions += delta.retractions
        stats.request_seconds.add(reply.ended_at - record.arrived_at)
        if delta.timings is not None:
            stats.queue_seconds.add(delta.timings.queued)
        where = "" if delta.dp_rank is None else f" on replica {delta.dp_rank}"
        _log.debug(
            "Request %r ended by %s after %d tokens%s.",
            record.rid,
            delta.finish.type,
            len(reply.tokens),
            where,
        )
        record.unfinished -= 1
        if not record.unfinished:
            self._retire(record)

    def save_crash_dump(self, reason: str) -> None:
        """Does nothing without a crash dump folder."""
        if self._dump is not None:
            self._dump.save(reason, self._records.values())

    def close(self) -> None:
        """Blocks for a few seconds at most, to send the last spans."""
        self._throughput.close()
        if self._tracer is not None:
            self._tracer.close()

    def _retire(self, record: RequestRecord) -> None:
        del self._records[record.caller, record.rid]
        if not self._records:
            self._throughput.work_ended()
        if self._dump is not None:
            self._dump.remember(record)
        if self._tracer is not None:
            self._tracer.export(record)
