"""Stands in for a router: sends one request to two servers at once."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support import start_server, wait_until

SAMPLING = {"max_new_tokens": 12, "temperature": 1.0, "sampling_seed": 3, "ignore_eos": True}
_rooms, _prompts = itertools.count(1), itertools.count()


def new_room():
    return next(_rooms)


def new_prompt(length=200):
    """Shares not even its first token with the last 200, nor with a text of letters."""
    number = next(_prompts)
    return [100 + number % 200, *random.Random(number).choices(range(3, 253), k=length - 1)]


def body(prompt, **fields):
    sampling = SAMPLING | fields.pop("sampling_params", {})
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **fields}


def bits(reply):
    return reply["output_ids"], reply["meta_info"]["output_token_logprobs"]


def moved(reply):
    return reply["meta_info"].get("transferred_tokens", 0)


class Worker:
    def __init__(self, server, http):
        self.server, self.http, self.url = server, http, server.url

    def post(self, fields, route="/generate"):
        return self.http.post(route, json=fields)

    def ask(self, fields, route="/generate"):
        response = self.post(fields, route)
        assert response.status_code == 200, response.text
        return response.json()

    def load(self, replica=0):
        return self.http.get("/v1/loads").json()["loads"][replica]

    def gauge(self, name):
        return self.load()["disaggregation"][name]

    def room(self):
        """The fields that pair a request with this prefill server."""
        port = self.http.get("/server_info").json()["bootstrap_port"]
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": new_room()}

    def wait_until_drained(self):
        wait_until(lambda: self.load()["num_total_tokens"] == 0, "no page is held", seconds=30)

    @contextlib.contextmanager
    def paused(self):
        assert self.post({"mode": "in_place"}, "/pause_generation").is_success
        try:
            yield
        finally:
            self.post({}, "/continue_generation")


@contextlib.contextmanager
def start_worker(model, mode="null", *flags):
    port = ("--disaggregation-bootstrap-port", 0) if mode == "prefill" else ()
    common = ("--threads", 1, "--max-total-tokens", 16384, "--served-model-name", "tiny", *port)
    with (
        start_server("--disaggregation-mode", mode, *common, *flags, model=model) as server,
        httpx.Client(base_url=server.url, timeout=50) as http,  # less than the wait for a peer
    ):
        yield Worker(server, http)


def send_both(prefill, decode, fields, route="/generate", decode_fields=None):
    """The two responses."""
    fields = prefill.room() | fields
    with ThreadPoolExecutor(1) as threads:
        decoding = threads.submit(decode.post, fields | (decode_fields or {}), route)
        return prefill.post(fields, route), decoding.result()


def split(prefill, decode, fields, route="/generate", decode_fields=None):
    """The decode server's reply."""
    responses = send_both(prefill, decode, fields, route, decode_fields)
    assert [one.status_code for one in responses] == [200, 200], [one.text for one in responses]
    return responses[1].json()
