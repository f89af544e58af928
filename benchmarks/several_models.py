"""What a chat model, an embedder and a reranker lose by sharing a server. About two minutes.

Each runs on a server of its own and on the shared one, in turns, since a machine's speed drifts. Then chat
and embeddings are busy on the shared server at once. It exits with 1 if any reply has other bits there.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from urllib.request import Request, urlopen

from served import serve

TEXTS = [f"Passage {index} tells how the river was bridged, and who paid for it. " * 4 for index in range(16)]
SALTS = count()


def post(url: str, path: str, body: dict) -> dict:
    body = body | {"cache_salt": str(next(SALTS))} if path == "/generate" else body
    with urlopen(
        Request(url + path, json.dumps(body).encode(), {"content-type": "application/json"})
    ) as reply:
        return json.load(reply)


def chat(url: str, model: str) -> object:
    sampling = {"temperature": 0.8, "sampling_seed": 1, "max_new_tokens": 32, "ignore_eos": True}
    body = {"model": model, "text": "Once upon a time", "sampling_params": sampling, "return_logprob": True}
    return post(url, "/generate", body)["meta_info"]["output_token_logprobs"]


def embed(url: str, model: str) -> object:
    return post(url, "/v1/embeddings", {"model": model, "input": TEXTS})["data"]


def rerank(url: str, model: str) -> object:
    return post(url, "/v2/rerank", {"model": model, "query": "Who paid?", "documents": TEXTS})["results"]


def keep_busy(call, url: str, model: str, seconds: float) -> tuple[float, float]:
    """Calls a second, and the longest call."""
    times = [time.perf_counter()]
    while times[-1] < times[0] + seconds:
        call(url, model)
        times.append(time.perf_counter())
    return (len(times) - 1) / (times[-1] - times[0]), max(map(float.__sub__, times[1:], times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    models, seconds = (
        {chat: arguments.chat, embed: arguments.embedder, rerank: arguments.reranker},
        arguments.seconds,
    )
    flags = ("--speculative-algorithm", "NONE")  # or a repeated reply would be drafted from the last
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        shared = stack.enter_context(serve(*models.values(), *flags)).url
        alone = {call: stack.enter_context(serve(model, *flags)).url for call, model in models.items()}
        same = {call: call(alone[call], model) == call(shared, model) for call, model in models.items()}
        idle, busy, longest = ({call: [] for call in models} for _ in range(3))
        for _ in range(arguments.rounds):
            lone = {}
            for call, model in models.items():
                lone[call] = keep_busy(call, alone[call], model, seconds)[0]
                idle[call].append(keep_busy(call, shared, model, seconds)[0] / lone[call])
            both = {
                call: pool.submit(keep_busy, call, shared, models[call], 2 * seconds)
                for call in (chat, embed)
            }
            for call, running in both.items():
                rate, slowest = running.result()
                busy[call].append(rate / lone[call])
                longest[call].append(slowest * lone[call])
    for call in models:
        bits = "the same bits" if same[call] else "OTHER BITS"
        print(f"{call.__name__}: {bits}, {statistics.median(idle[call]):.0%} of lone speed, others idle")
    for call in (chat, embed):
        share, slowest = statistics.median(busy[call]), max(longest[call])
        print(
            f"{call.__name__}, both busy: {share:.2f} of lone speed, slowest call {slowest:.1f}x a lone one"
        )
    print(f"The shares add up to {statistics.median(map(float.__add__, busy[chat], busy[embed])):.2f}.")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
