"""The pauses in running streams while long prompts are read, by the size of the chunks and with the split.

    python benchmarks/decode_stalls.py MODEL [--quantization int8] [--streams 4] [--prompt-tokens 2000]

Every layout has the whole machine. Prompts are random token ids and speculation is off.
Needs the `test` extra.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from itertools import pairwise
from urllib.request import urlopen

from serving import complete, running

_LAYOUTS = {
    "one worker": [],
    "chunks of 512": ["--chunked-prefill-size", "512"],
    "chunks of 64": ["--chunked-prefill-size", "64"],
    "two replicas": ["--dp-size", "2"],
    "split": ["--disaggregation-mode", "both"],
}
_QUIET_SECONDS = 2


async def stream(port: int, first_token: int, times: list[float]) -> None:
    """Notes when each token comes, until it is cancelled."""
    sampling = {"max_new_tokens": None, "temperature": 0, "ignore_eos": True}
    body = json.dumps({"input_ids": [first_token], "sampling_params": sampling, "stream": True}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n".encode() + body)
    try:
        while True:
            await reader.readuntil(b"data: ")
            times.append(time.perf_counter())
    finally:
        writer.close()


async def measure(port: int, streams: int, prompts: int, prompt_tokens: int) -> str:
    times: list[list[float]] = [[] for _ in range(streams)]
    tasks = [asyncio.create_task(stream(port, 100 + index, one)) for index, one in enumerate(times)]
    await asyncio.sleep(_QUIET_SECONDS)
    began, waits = time.perf_counter(), []
    for _ in range(prompts):
        start = time.perf_counter()
        waits.append((await complete(port, prompt_tokens, 1))[0] - start)
    ended = time.perf_counter()
    await asyncio.sleep(_QUIET_SECONDS)  # so that the last pause has its end
    if any(task.done() for task in tasks):
        raise SystemExit("a stream filled the context before the prompts were read")
    gaps = [(after, 1000 * (after - before), before) for one in times for before, after in pairwise(one)]
    quiet = [gap for after, gap, _ in gaps if after <= began]
    busy = sorted(gap for after, gap, before in gaps if after > began and before < ended)
    return (
        f"{statistics.median(quiet):8.1f} {statistics.median(busy):8.1f} {busy[len(busy) * 99 // 100]:8.1f} "
        f"{busy[-1]:8.1f} {busy[-1] / statistics.median(quiet):7.1f} "
        f"{len(busy) / (ended - began):9.1f} {statistics.median(waits):9.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--only", nargs="+", choices=_LAYOUTS, default=list(_LAYOUTS))
    args = parser.parse_args()
    command = [sys.executable, "-m", "tokenloom", "serve", args.model, "--speculative-algorithm", "NONE"]
    command += ["--incremental-streaming-output"]
    command += ["--quantization", args.quantization] if args.quantization else []
    print(
        "Gaps between a stream's tokens in ms, when quiet and while prompts are read; a prompt's wait in s."
    )
    print("`steps` is the longest gap in quiet ones.")
    print(
        f"{'':14} {'quiet':>8} {'median':>8} {'p99':>8} {'longest':>8} {'steps':>7} "
        f"{'tokens/s':>9} {'prompt':>9}"
    )
    for name in args.only:
        with running(command + _LAYOUTS[name]) as (_, port):
            asyncio.run(complete(port, 64, 2))
            row = asyncio.run(measure(port, args.streams, args.prompts, args.prompt_tokens))
            print(f"{name:14} {row}", flush=True)
            with urlopen(f"http://127.0.0.1:{port}/v1/loads?include=disagg") as reply:
                sections = [replica.get("disaggregation", {}) for replica in json.load(reply)["loads"]]
            if any(section.get("recomputed_reqs") for section in sections):
                raise SystemExit("the decode worker computed a prompt itself")


if __name__ == "__main__":
    main()
