"""/metrics and the throughput line."""

import re
import time

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.monitor.helpers import PROMPT, body, scrape, stream
from tests.support import wait_until

NAME = 'a "model"\\'
LINE = re.compile(r"(\d+) running, 0 waiting, KV \d+% used; ([\d.]+) tokens/s written")


@pytest.fixture(scope="module")
def served(serving):
    flags = "--enable-metrics", "--served-model-name", NAME, "--max-total-tokens", 512, "--log-interval", 0.1
    with serving(*flags) as pair:
        yield pair


def growth(http, before):
    return {name: value - before[name] for name, value in scrape(http).items()}


def test_the_names_are_sglangs_and_gauges_name_their_rank(served):
    _, http = served
    families = list(text_string_to_metric_families(http.get("/metrics").text))
    expected = {
        "gauge": "num_running_reqs num_queue_reqs num_used_tokens max_total_num_tokens token_usage "
        "gen_throughput cache_hit_rate utilization spec_accept_length spec_accept_rate",
        "counter": "prompt_tokens generation_tokens cached_tokens num_requests num_aborted_requests "
        "num_retracted_requests host_cached_tokens transferred_tokens",
        "histogram": "time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds "
        "queue_time_seconds",
    }
    assert {(family.type, family.name) for family in families} == {
        (kind, f"sglang:{name}") for kind, names in expected.items() for name in names.split()
    }
    for family in families:
        labels = family.samples[0].labels
        assert (labels["model_name"], labels.get("dp_rank")) == (
            NAME,
            "0" if family.type == "gauge" else None,
        )


def test_the_numbers_equal_what_the_replies_report_and_leave_out_probes(served):
    _, http = served
    before = scrape(http)
    replies = [http.post("/generate", json=body(8, "dawdle")).json()["meta_info"] for _ in range(2)]
    assert http.get("/health_generate").status_code == 200
    grown = growth(http, before)
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (2 * len(PROMPT), 16)
    assert grown["cached_tokens_total"] == sum(reply["cached_tokens"] for reply in replies) > 0
    assert (grown["num_requests_total"], grown["num_aborted_requests_total"]) == (2, 0)
    assert (grown["time_to_first_token_seconds_count"], grown["inter_token_latency_seconds_count"]) == (2, 14)
    assert grown["queue_time_seconds_sum"] == pytest.approx(sum(one["timings"]["queued"] for one in replies))
    parts = grown["time_to_first_token_seconds_sum"] + grown["inter_token_latency_seconds_sum"]
    whole = sum(reply["e2e_latency"] for reply in replies)
    assert 16 * 0.02 <= parts <= grown["e2e_request_latency_seconds_sum"] <= whole


def test_retractions_are_counted(served):
    _, http = served
    before = scrape(http)
    replies = http.post("/generate", json=body(300, input_ids=[[200], [201], [202]])).json()
    retractions = sum(reply["meta_info"]["num_retractions"] for reply in replies)
    assert growth(http, before)["num_retracted_requests_total"] == retractions > 0


def test_gauges_and_the_log_follow_the_work_and_an_idle_server_sleeps(served):
    server, http = served
    logged = len(server.log())
    with stream(http, 450, "dawdle"):
        gauges = scrape(http)
        assert (gauges["num_running_reqs"], gauges["max_total_num_tokens"]) == (1, 512)
        assert gauges["token_usage"] == pytest.approx(gauges["num_used_tokens"] / 512, abs=0.01)
        assert gauges["num_used_tokens"] > len(PROMPT)
        wait_until(
            lambda: any(
                count == "1" and 0 < float(rate) < 70 for count, rate in LINE.findall(server.log()[logged:])
            ),
            "a line shows one stream, at no more than its 50 tokens a second",
        )
    wait_until(lambda: scrape(http)["num_running_reqs"] == 0, "it is idle")

    process = psutil.Process(server.process.pid)

    def is_asleep():
        before = server.log(), process.num_ctx_switches()
        time.sleep(0.35)
        return before == (server.log(), process.num_ctx_switches())

    wait_until(is_asleep, "it neither logs nor wakes")


def test_the_log_level_silences_all_but_the_ready_line(serving):
    with serving("--log-level", "warning", "--log-interval", 0.01) as (server, http):
        assert http.post("/generate", json=body(8, "dawdle")).status_code == 200
        (line,) = server.log().splitlines()
        assert "is ready" in line
