"""/metrics, under SGLang's names. The library only formats, and is imported by the first scrape."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from tokenloom._api.bodies import Body
from tokenloom._api.service import GET, PlainText, Route, Service
from tokenloom._frontend.monitor.stats import Stats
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


async def metrics(service: Service, request: Body) -> PlainText:
    from prometheus_client import generate_latest

    stats = service.frontend.monitor.stats
    return PlainText(
        generate_latest(_Snapshot(service.frontend.model_name, stats, await stats.loads())).decode()
    )


class _Snapshot:
    def __init__(self, model_name: str, stats: Stats, loads: list[Load]) -> None:
        self._model_name = model_name
        self._stats = stats
        self._loads = loads

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, attribute, text in _COUNTERS:
            counter = CounterMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            counter.add_metric([self._model_name], getattr(self._stats, attribute))
            yield counter
        for name, attribute, text in _HISTOGRAMS:
            values = getattr(self._stats, attribute)
            buckets = zip([*map(str, values.bounds), "+Inf"], accumulate(values.counts), strict=True)
            histogram = HistogramMetricFamily(f"sglang:{name}", text, labels=["model_name"])
            histogram.add_metric([self._model_name], list(buckets), values.sum)
            yield histogram
        for name, attribute, text in _GAUGES:
            gauge = GaugeMetricFamily(f"sglang:{name}", text, labels=["model_name", "dp_rank"])
            for load in self._loads:
                is_speculative = name.startswith("spec_")
                value = (
                    (load.speculative or {}).get(attribute, 0) if is_speculative else getattr(load, attribute)
                )
                gauge.add_metric([self._model_name, str(load.dp_rank)], value)
            yield gauge


ROUTES = (Route(("/metrics",), GET, metrics, Body, "Report to Prometheus", needs_key=False),)
