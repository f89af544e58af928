"""Holds `tokenloom fit`'s estimates against a real server's memory, and its speed for one client."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from urllib.request import Request, urlopen

from served import serve

from tokenloom._bench.fit import CHAT_TOKENS


def post(url: str, body: dict) -> tuple[dict, float]:
    start = time.perf_counter()
    with urlopen(Request(url, json.dumps(body).encode(), {"content-type": "application/json"})) as reply:
        return json.load(reply), time.perf_counter() - start


def decoding_speed(url: str, new_tokens: int) -> float:
    """The prompt is cached by the first call, so the second is all decoding."""
    prompt = [100 + 7 * index % 150 for index in range(CHAT_TOKENS - new_tokens)]
    for count in (1, new_tokens):
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        _, seconds = post(f"{url}/generate", {"input_ids": prompt, "sampling_params": sampling})
    return new_tokens / seconds


def reading_speed(url: str) -> float:
    inputs = [[1000 + 7 * index % 150 for index in range(128)]] * 16
    return 16 * 128 / post(f"{url}/encode", {"input_ids": inputs})[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[@int8]")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for entry in arguments.models:
        model, _, precision = entry.partition("@")
        printed = subprocess.check_output([sys.executable, "-m", "tokenloom", "fit", model, "--json"])
        choices = json.loads(printed)["choices"]
        told = next(each for each in choices if each["choice"] == precision) if precision else choices[0]
        flags = ["--speculative-algorithm", "NONE", *(["--quantization", precision] if precision else [])]
        with serve(model, *flags) as served:
            speed = statistics.median(
                decoding_speed(served.url, arguments.new_tokens)
                if told["task"] == "generate"
                else reading_speed(served.url)
                for _ in range(arguments.rounds)
            )
            memory = served.status_bytes("VmRSS")
        told_memory, told_speed = told["memory_bytes"], told["tokens_per_second"]
        print(
            f"{entry}: {told_memory / 1e6:,.0f} MB for {memory / 1e6:,.0f} "
            f"({told_memory / memory - 1:+.0%}), {told_speed:,.1f} tokens/s for {speed:,.1f} "
            f"({told_speed / speed - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
