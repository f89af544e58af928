"""Measures speculative decoding against `--speculative-algorithm NONE`, on servers that it starts itself.

    python benchmarks/speculation.py [edit json chat retrieval load standalone prediction] [OPTIONS]

The two servers take turns at each batch of requests, each from an empty cache, so that no earlier reply is
remembered. A reply ends by itself; for one client, those that reach the length limit are left out, since
they loop. Rates include reading the prompt. Prints one JSON object a workload, and exits with 1 if
speculation changed a reply.

`prediction` has one server edit files, with the old file as each request's prediction. It compares the rate
of decoding with that at which the same server scores the same tokens as a prompt.
"""

import argparse
import contextlib
import difflib
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.request import Request, urlopen

import speculation_prompts as prompts

Json = dict[str, Any]

PARTS = ("edit", "json", "chat", "retrieval", "load", "standalone", "prediction")
MAX_TOKENS = 400
LOAD_MAX_TOKENS = 96  # keeps 64 clients within a few seconds


@contextlib.contextmanager
def server(model: str, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready = re.search(r"http://\S+", process.stdout.readline())
            if ready is None:
                sys.exit(f"The server for {model} did not start.")
            generate(ready[0], request("Say yes or no.", 8, {"type": "boolean"}))  # loads the grammar engine
            yield ready[0]
        finally:
            process.terminate()


def post(url: str, body: Json) -> bytes:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        return bytes(response.read())


def generate(url: str, body: Json) -> Json:
    return dict(json.loads(post(f"{url}/generate", body)))


def request(
    prompt: str, limit: int = MAX_TOKENS, schema: Json | None = None, temperature: float = 0, seed: int = 0
) -> Json:
    """In ChatML, the template of SmolLM2 and SmolLM3."""
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    sampling = {"max_new_tokens": limit, "temperature": temperature, "sampling_seed": seed}
    return {
        "text": f"{system}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n",
        "sampling_params": sampling | ({"json_schema": json.dumps(schema)} if schema else {}),
    }


def run(url: str, bodies: list[Json], clients: int) -> tuple[list[Json], float]:
    post(f"{url}/flush_cache", {})
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda body: generate(url, body), bodies))
    return replies, time.perf_counter() - start


def copied_tokens(reply: Json) -> int:
    """How many of the reply's tokens are in runs of four or more that the prompt has too."""
    matcher = difflib.SequenceMatcher(None, reply["prompt_token_ids"], reply["output_ids"], autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks() if block.size >= 4)


def compare(name: str, urls: list[str], batches: list[list[Json]], clients: int, rounds: int) -> bool:
    """Prints the result, and returns whether the replies were equal. A batch counts its best round."""
    seconds, kept, equal, left_out = [0.0, 0.0], [], True, 0
    for number, batch in enumerate(batches):
        bodies = [{**body, "return_prompt_token_ids": True} for body in batch]
        best, replies = [float("inf")] * 2, [[], []]
        for turn in range(rounds):
            for side in (0, 1) if (number + turn) % 2 else (1, 0):
                replies[side], elapsed = run(urls[side], bodies, clients)
                best[side] = min(best[side], elapsed)
            equal &= all(a["output_ids"] == b["output_ids"] for a, b in zip(*replies, strict=True))
        if len(batch) == 1 and replies[0][0]["meta_info"]["finish_reason"]["type"] == "length":
            left_out += 1
            continue
        kept += replies[1]
        seconds = [total + elapsed for total, elapsed in zip(seconds, best, strict=True)]

    def total(key: str) -> int:
        return sum(reply["meta_info"].get(key, 0) for reply in kept)

    report: Json = {"workload": name, "clients": clients, "replies": len(kept), "left_out": left_out}
    if kept:
        tokens, accepted = total("completion_tokens"), total("spec_num_correct_drafts")
        report |= {
            "ended_by_themselves": sum(one["meta_info"]["finish_reason"]["type"] == "stop" for one in kept),
            "tokens": tokens,
            "copied": round(sum(map(copied_tokens, kept)) / tokens, 2),
            "accept_rate": round(accepted / max(total("spec_num_proposed_drafts"), 1), 2),
            "tokens_a_step": round(1 + accepted / max(total("spec_verify_ct"), 1), 2),
            "plain_tokens_per_second": round(tokens / seconds[0], 1),
            "speculative_tokens_per_second": round(tokens / seconds[1], 1),
            "speedup": round(seconds[0] / seconds[1], 3),
        }
    print(json.dumps(report | {"equal": equal}), flush=True)
    return equal


def compare_prediction(url: str, instruction: str, old: str, rounds: int) -> bool:
    """Prints the result, and returns whether the prediction left the reply as it was."""

    def best(body: Json, phase: str) -> tuple[Json, float]:
        replies = [run(url, [body], 1)[0][0] for _ in range(rounds)]
        return replies[-1], min(reply["meta_info"]["timings"][phase] for reply in replies)

    body = request(f"{instruction} Show the whole file.\n\n```\n{old}```", 2000)
    body["text"] += "```\n"
    options = body["sampling_params"]
    [plain], _ = run(
        url, [body | {"sampling_params": options | {"stop": "```"}, "return_prompt_token_ids": True}], 1
    )
    tokens = plain["output_ids"]
    predicted, decoding = best(
        body | {"sampling_params": options | {"max_new_tokens": len(tokens), "prediction": old}}, "decode"
    )
    whole = plain["prompt_token_ids"] + tokens
    scored = {"input_ids": whole, "return_logprob": True, "logprob_start_len": 0}
    _, scoring = best(scored | {"sampling_params": {"max_new_tokens": 0}}, "prefill")

    old_tokens = json.loads(post(f"{url}/tokenize", {"prompt": old, "add_special_tokens": False}))["tokens"]
    matcher = difflib.SequenceMatcher(None, old_tokens, tokens, autojunk=False)
    unchanged = sum(block.size for block in matcher.get_matching_blocks())
    meta, equal = predicted["meta_info"], predicted["output_ids"] == tokens
    rate, scoring_rate = (len(tokens) - 1) / decoding, len(whole) / scoring
    report = {
        "workload": "prediction",
        "tokens": len(tokens),
        "unchanged": unchanged,
        "accepted_of_unchanged": round(meta["accepted_prediction_tokens"] / unchanged, 3),
        "steps": meta["spec_verify_ct"],
        "rows": meta["spec_verify_ct"] + meta["spec_num_proposed_drafts"],
        "plain_tokens_per_second": round((len(tokens) - 1) / plain["meta_info"]["timings"]["decode"], 1),
        "predicted_tokens_per_second": round(rate, 1),
        "scored_tokens_per_second": round(scoring_rate, 1),
        "of_scoring_rate": round(rate / scoring_rate, 2),
    }
    print(json.dumps(report | {"equal": equal}), flush=True)
    return equal


def ngram_workloads(parts: list[str]) -> Iterator[tuple[str, list[list[Json]], int]]:
    alone = {
        "edit": [request(prompt) for prompt in prompts.EDITS],
        "json": [request(prompt, schema=schema) for prompt, schema in prompts.RECORDS],
        "chat": [request(prompt) for prompt in prompts.CHAT],
        "retrieval": [request(prompt) for prompt in prompts.RETRIEVAL],
    }
    for name, bodies in alone.items():
        if name in parts:
            yield name, [[body] for body in bodies], 1
    if "load" in parts:
        # Sampled open chat, where drafts help least.
        for clients, count in ((1, 4), (4, 12), (16, 32), (64, 64)):
            bodies = [
                request(prompt, LOAD_MAX_TOKENS, temperature=0.8, seed=seed)
                for seed, prompt in enumerate(prompts.SHORT_CHAT[:count])
            ]
            yield "load", [bodies], clients


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--large-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="for standalone")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4"], help="of the target")
    parser.add_argument("--draft-quantization", choices=["int8", "int4", "unquant"])
    parser.add_argument("--draft-vocab-size", help="cuts down the draft model's output weights")
    parser.add_argument("--rounds", type=int, default=1, help="of each batch; load runs one more")
    arguments = parser.parse_args()
    parts = arguments.parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")

    # A fixed pool, so that two servers fit side by side.
    common = ["--max-total-tokens", "16384"]
    common += ["--quantization", arguments.quantization] if arguments.quantization else []
    algorithm = "--speculative-algorithm"
    results = []
    if workloads := list(ngram_workloads(parts)):
        with (
            server(arguments.model, *common, algorithm, "NONE") as plain,
            server(arguments.model, *common, algorithm, "NGRAM") as drafting,
        ):
            for name, batches, clients in workloads:
                rounds = arguments.rounds + (name == "load")
                results.append(compare(name, [plain, drafting], batches, clients, rounds))
    if "prediction" in parts:
        with server(arguments.model, *common, algorithm, "NONE") as url:
            results += [compare_prediction(url, *edit, arguments.rounds) for edit in prompts.FILE_EDITS]
    if "standalone" in parts:
        common[1] = "2048"
        draft = [algorithm, "STANDALONE", "--speculative-draft-model-path", arguments.draft_model]
        if arguments.draft_quantization:
            draft += ["--speculative-draft-model-quantization", arguments.draft_quantization]
        if arguments.draft_vocab_size:
            draft += ["--speculative-draft-vocab-size", arguments.draft_vocab_size]
        with (
            server(arguments.large_model, *common, algorithm, "NONE") as plain,
            server(arguments.large_model, *common, *draft) as drafting,
        ):
            batches = [[request(prompt)] for prompt in prompts.CHAT]
            results.append(compare("standalone", [plain, drafting], batches, 1, arguments.rounds))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
