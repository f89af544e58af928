"""Requests and readings that the operations tests share."""

import json

from prometheus_client.parser import text_string_to_metric_families

HOOKS = [f"{name}=tests.frontend.monitor.hooks:{name}" for name in ("hold", "dawdle", "crash")]
PROMPT = list(range(100, 140))


def body(tokens=8, hook=None, gate=None, input_ids=PROMPT, sampling=None, **fields):
    """For /generate."""
    params = {"max_new_tokens": tokens, "ignore_eos": True, **(sampling or {})}
    if gate:
        hook, params["custom_params"] = "hold", {"gate": str(gate)}
    return {"input_ids": input_ids, "sampling_params": params, "custom_logit_processor": hook, **fields}


def stream(http, *arguments, **fields):
    return http.stream("POST", "/generate", json=body(*arguments, stream=True, **fields))


def last_event(response):
    *_, last, done = (line.removeprefix("data: ") for line in response.iter_lines() if line)
    assert done == "[DONE]"
    return json.loads(last)


def scrape(http):
    """The samples of /metrics by name, without histograms' buckets."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples if "le" not in sample.labels)
    return {sample.name.removeprefix("sglang:"): sample.value for sample in samples}
