"""/metrics, under SGLang's names. The library only formats, and is imported by the first scrape."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from tokenloom._api.bodies import Body
from tokenloom._api.service import GET, PlainText, Route, Services
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.control import Load

if TYPE_CHECKING:
    from prometheus_client import Metric

# The metric's name, the attribute that holds its value, and its help.
_COUNTERS = (
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("cached_tokens_total", "cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("host_cached_tokens_total", "host_cached_tokens", "Cached tokens that came from the second tier."),
    ("transferred_tokens_total", "transferred_tokens", "Prompt tokens whose KV came from a prefill worker."),
    ("generation_tokens_total", "generated_tokens", "Tokens generated."),
    ("num_requests_total", "requests", "Requests that have ended."),
    ("num_aborted_requests_total", "aborted_requests", "Requests that were aborted or failed."),
    ("num_retracted_requests_total", "retractions", "Retractions of requests that have ended."),
)
_HISTOGRAMS = (
    ("time_to_first_token_seconds", "first_token_seconds", "From a request's arrival to its first token."),
    ("inter_token_latency_seconds", "inter_token_seconds", "Between the tokens of a reply."),
    ("e2e_request_latency_seconds", "request_seconds", "From a request's arrival to its end."),
    ("queue_time_seconds", "queue_seconds", "A request's wait for its first step."),
)
_GAUGES = (
    ("num_running_reqs", "num_running_reqs", "Requests that run."),
    ("num_queue_reqs", "num_waiting_reqs", "Requests that wait."),
    ("num_used_tokens", "num_used_tokens", "KV tokens that running requests hold."),
    ("max_total_num_tokens", "max_total_num_tokens", "The size of the KV pool."),
    ("token_usage", "token_usage", "The share of the KV pool that running requests hold."),
    ("gen_throughput", "gen_throughput", "Tokens generated a second, lately."),
    ("cache_hit_rate", "cache_hit_rate", "The share of all prompt tokens that came from the cache."),
    ("utilization", "utilization", "How full the replica is."),
    ("spec_accept_length", "accept_length", "Tokens that a decode step yields, on average."),
    ("spec_accept_rate", "accept_rate", "The share of drafted tokens that were accepted."),
)
_KEY_COUNTERS = (
    ("key_requests_total", "requests", "Requests that have ended."),
    ("key_prompt_tokens_total", "prompt_tokens", "Prompt tokens, cached ones included."),
    ("key_cached_tokens_total", "cached_tokens", "Prompt tokens that came from the prefix cache."),
    ("key_generation_tokens_total", "generated_tokens", "Tokens generated."),
)


async def metrics(services: Services, request: Body) -> PlainText:
    from prometheus_client import generate_latest

    frontends = services.frontends
    loads = await asyncio.gather(*(frontend.monitor.stats.loads() for frontend in frontends))
    return PlainText(generate_latest(_Snapshot(services, dict(zip(frontends, loads, strict=True)))).decode())


class _Snapshot:
    def __init__(self, services: Services, loads: dict[Frontend, list[Load]]) -> None:
        self._services = services
        self._loads = {frontend.model_name: each for frontend, each in loads.items()}
        self._stats = {frontend.model_name: frontend.monitor.stats for frontend in loads}

    def collect(self) -> Iterator[Metric]:
        yield from self._of_engines()
        yield from self._of_keys()
        if not self._services.is_single:
            yield from self._of_models()

    def _of_engines(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, attribute, text in _COUNTERS:
            counter = CounterMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            for model, stats in self._stats.items():
                counter.add_metric([model], getattr(stats, attribute))
            yield counter
        for name, attribute, text in _HISTOGRAMS:
            histogram = HistogramMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            for model, stats in self._stats.items():
                values = getattr(stats, attribute)
                buckets = zip([*map(str, values.bounds), "+Inf"], accumulate(values.counts), strict=True)
                histogram.add_metric([model], list(buckets), values.sum)
            yield histogram
        for name, attribute, text in _GAUGES:
            gauge = GaugeMetricFamily(f"sglang:{name}", text, labels=["model_name", "dp_rank"])
            for model, loads in self._loads.items():
                for load in loads:
                    drafts = load.speculative or {}
                    value = drafts.get(attribute, 0) if name.startswith("spec_") else getattr(load, attribute)
                    gauge.add_metric([model, str(load.dp_rank)], value)
            yield gauge

    def _of_keys(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        callers = {caller.name: caller for stats in self._stats.values() for caller in stats.by_key}
        if not callers:
            return
        for name, attribute, text in _KEY_COUNTERS:
            counter = CounterMetricFamily(f"tokenloom:{name}", text, labels=["model_name", "key"])
            for model, stats in self._stats.items():
                for caller, totals in stats.by_key.items():
                    counter.add_metric([model, caller.name], getattr(totals, attribute))
            yield counter
        refused = CounterMetricFamily(
            "tokenloom:key_refused_calls_total", "Calls that a key's limits refused.", labels=["key"]
        )
        open_calls = GaugeMetricFamily("tokenloom:key_open_calls", "Calls that run or wait.", labels=["key"])
        for name, caller in callers.items():
            refused.add_metric([name], caller.refused_calls)
            open_calls.add_metric([name], caller.open_calls)
        yield from (refused, open_calls)

    def _of_models(self) -> Iterator[Metric]:
        from prometheus_client.core import GaugeMetricFamily

        loaded = GaugeMetricFamily("tokenloom:model_loaded", "1 while it is loaded.", labels=["model_name"])
        memory = GaugeMetricFamily(
            "tokenloom:model_memory_bytes", "Its part of the memory budget.", labels=["model_name"]
        )
        for model in self._services.offered:
            loaded.add_metric([model.name], int(model.service is not None))
            memory.add_metric([model.name], model.memory_bytes if model.service else 0)
        yield from (loaded, memory)


ROUTES = (Route(("/metrics",), GET, metrics, Body, "Report to Prometheus", needs_key=False, scope="server"),)
