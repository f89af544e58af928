"""The layouts that cross machines, on virtual hosts whose links are slowed and cut.

    python benchmarks/networked.py MODEL [--quantization int8] [--only split,ray,trainer]

Fails if a reply differs from that of one plain server. MODEL is of Llama's kind.
Needs root and the `test` extra.
"""

import argparse
import contextlib
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import save
from virtual_hosts import Host, enter_network, host

from tokenloom._hub import resolve_model

_RANDOM = random.Random(0)
_ADMIN_KEY = secrets.token_hex()
_WORKER = "tokenloom._worker"
_PROMPT_TOKENS, _PAGED_TOKENS = 2000, 1984  # only whole pages travel


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"Failed: {complaint}.")


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        require(time.monotonic() < deadline, f"waited in vain until {what}")
        time.sleep(0.05)


@contextlib.contextmanager
def serving(on: Host, *arguments: object) -> Iterator[httpx.Client]:
    """The server ends with its host."""
    command = [sys.executable, "-m", "tokenloom", "serve", *arguments, "--host", on.address, "--threads", 1]
    command += ["--max-total-tokens", 16384, "--speculative-algorithm", "NONE", "--admin-api-key", _ADMIN_KEY]
    url, headers = f"http://{on.address}:30000", {"Authorization": f"Bearer {_ADMIN_KEY}"}
    with tempfile.NamedTemporaryFile() as output:
        process, log = on.start(*command, stdout=output, stderr=output), Path(output.name)
        try:
            wait_until(lambda: process.poll() is not None or "is ready" in log.read_text(), "it starts")
            require(process.poll() is None, "a server did not start")
            with httpx.Client(base_url=url, headers=headers, timeout=180, trust_env=False) as http:
                yield http
        except BaseException:
            print(log.read_text(), file=sys.stderr)
            raise


def request(prompt_tokens: int, new_tokens: int) -> dict:
    return {
        "input_ids": [_RANDOM.randrange(100, 30_000) for _ in range(prompt_tokens)],
        "sampling_params": {"max_new_tokens": new_tokens, "sampling_seed": 1, "ignore_eos": True},
        "return_logprob": True,
    }


def post(http: httpx.Client, route: str, body: dict) -> dict:
    response = http.post(route, json=body)
    require(response.is_success, f"{route} answered {response.text}")
    return response.json()


def bits(http: httpx.Client, body: dict) -> list:
    return post(http, "/generate", body)["meta_info"]["output_token_logprobs"]


def check(plain: httpx.Client, body: dict, logprobs: list) -> None:
    require(logprobs == bits(plain, body), "a reply differs from the plain server's")


def load(http: httpx.Client) -> dict:
    return http.get("/v1/loads").json()["loads"][0]


def split(plain: httpx.Client, model: list) -> None:
    flags = [*model, "--disaggregation-timeout", 10, "--disaggregation-mode"]
    with (
        host() as reader,
        host() as writer,
        serving(reader, *flags, "prefill") as prefill,
        serving(writer, *flags, "decode") as decode,
        ThreadPoolExecutor() as threads,
    ):

        def transferred(case: str, meanwhile: Callable[[], None] = lambda: None) -> int:
            body = request(_PROMPT_TOKENS, 1)
            paired = body | {"bootstrap_host": reader.address, "bootstrap_room": _RANDOM.getrandbits(63)}
            start = time.monotonic()
            _, reply = (threads.submit(post, http, "/generate", paired) for http in (prefill, decode))
            meanwhile()
            meta = reply.result()["meta_info"]
            seconds, tokens = time.monotonic() - start, meta.get("transferred_tokens", 0)
            check(plain, body, meta["output_token_logprobs"])
            print(f"split, {case}: {tokens} tokens came over the link, and the reply after {seconds:.1f} s")
            return tokens

        def cut_midway() -> None:
            before = load(decode)["disaggregation"]["transferred_tokens"]
            wait_until(lambda: load(decode)["disaggregation"]["transferred_tokens"] > before, "pages come")
            reader.cut()

        transferred("warm-up")
        for rate in ("10gbit", "1gbit", "100mbit"):
            reader.limit_sending(rate)
            require(transferred(rate) == _PAGED_TOKENS, "the decode worker computed pages itself")
        require(0 < transferred("cut midway", cut_midway) < _PAGED_TOKENS, "the cut came at the wrong time")
        reader.reconnect()
        wait_until(
            lambda: not any(load(http)["num_total_tokens"] for http in (prefill, decode)), "pages are free"
        )
        require(transferred("reconnected") == _PAGED_TOKENS, "the link did not come back")


def start_ray(on: Host, *flags: str) -> None:
    # Without this file, Ray asks for a cloud's metadata even when usage stats are off.
    on.start("sh", "-c", "echo 'provider: {type: local}' > ~/ray_bootstrap_config.yaml").wait()
    command = [Path(sys.executable).with_name("ray"), "start", "--node-ip-address", on.address, *flags]
    process = on.start(*command, "--object-store-memory", 80 << 20, stdout=subprocess.DEVNULL)
    require(process.wait() == 0, "Ray did not start")


def streamed(http: httpx.Client, body: dict, times: list[float]) -> list:
    logprobs = []
    with http.stream("POST", "/generate", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                logprobs += json.loads(line.removeprefix("data: "))["meta_info"]["output_token_logprobs"]
                times.append(time.monotonic())
    return logprobs


def ray(plain: httpx.Client, model: list) -> None:
    with host() as head, host() as first, host() as second, host() as third:
        address, nodes = f"{head.address}:6379", (first, second, third)
        start_ray(head, "--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats")
        for node in nodes:
            start_ray(node, "--address", address, "--num-cpus=1")
        flags = ["--dp-size", 2, "--ray-address", address, "--incremental-streaming-output"]
        with serving(head, *model, *flags) as http, ThreadPoolExecutor(4) as threads:
            lost = next(node for node in nodes if node.runs(_WORKER))
            bodies = [request(40, 200) | {"routed_dp_rank": replica} for replica in (0, 1, 0, 1)]
            times: list[list[float]] = [[] for _ in bodies]
            streams = threads.map(streamed, [http] * len(bodies), bodies, times)
            wait_until(lambda: min(map(len, times)) > 10, "all streams run")
            lost.cut()
            cut_at, replies = time.monotonic(), list(streams)
            wait_until(
                lambda: not any(http.get("/server_info").json()["rank_outages"]), "both replicas serve"
            )
            outage = time.monotonic() - cut_at
            pause = max(after - before for one in times for before, after in pairwise(one))
            for body, logprobs in zip(bodies, replies, strict=True):
                check(plain, body, logprobs)
                check(plain, body, bits(http, body))
            lost.reconnect()
            wait_until(lambda: not lost.runs(_WORKER), "the worker that was cut off ends")
            print(
                f"ray, a host cut off: streams paused for {pause:.0f} s, and its replica for {outage:.0f} s"
            )


def trainer(plain: httpx.Client, model: list) -> None:
    """Leaves `plain` with other weights."""
    name, width = "model.norm.weight", json.loads((model[0] / "config.json").read_text())["hidden_size"]
    body = request(40, 8)
    before = bits(plain, body)
    plain.post("/update_weights_from_tensor", content=save({name: np.ones(width, np.float32)}))
    require(bits(plain, body) != before, "the update changed nothing")
    with host() as training, ThreadPoolExecutor() as threads:
        script = Path(__file__).with_name("networked_trainer.py")
        command = [
            "env",
            "GLOO_SOCKET_IFNAME=eth0",
            sys.executable,
            script,
            training.address,
            29600,
            3,
            width,
        ]
        training.start(*command, stderr=subprocess.DEVNULL)
        group = {"master_address": training.address, "master_port": 29600, "world_size": 3, "timeout": 60}
        tensors = {"names": [name], "dtypes": ["float32"], "shapes": [[width]]}

        def receive(rank: int) -> None:
            with host() as rolling, serving(rolling, *model) as http:
                post(http, "/init_weights_update_group", group | {"backend": "gloo", "rank_offset": rank})
                post(http, "/update_weights_from_distributed", tensors)
                check(plain, body, bits(http, body))

        list(threads.map(receive, (1, 2)))
    print("trainer: servers on two hosts took weights over gloo from a third")


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in (split, ray, trainer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--only", default=",".join(scenarios))
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(scenarios):
        parser.error(f"there is no scenario {min(unknown)}")
    model = [resolve_model(args.model), *(["--quantization", args.quantization] if args.quantization else [])]
    enter_network()
    os.environ.update({name: secrets.token_hex() for name in ("TOKENLOOM_CLUSTER_SECRET", "RAY_AUTH_TOKEN")})
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with host() as alone, serving(alone, *model) as plain:
        for name, scenario in scenarios.items():
            if name in args.only.split(","):
                scenario(plain, model)


if __name__ == "__main__":
    main()
