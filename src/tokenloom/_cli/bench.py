"""`tokenloom bench`: loads any OpenAI-compatible server, and reports its speed."""

import argparse
import random
import sys
from contextlib import closing
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from tokenloom._bench.client import Prompt, poisson_times, run_together
from tokenloom._bench.plot import plot
from tokenloom._bench.prompts import made_up_prompt, read_prompts
from tokenloom._bench.summary import as_table, summarize
from tokenloom._cli.client_tools import add_server_flags, check_destinations, connect, report, save
from tokenloom._cli.flag_types import count, non_negative, positive, streams
from tokenloom._cli.terminal import ProgressBar
from tokenloom._protocol.errors import StartupError

_DEFAULT_CONCURRENCY, _CONCURRENCY_AT_A_RATE = 8, 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s URL [flags]"
    parser.set_defaults(run=run)
    add_server_flags(parser)
    add = parser.add_argument_group("load").add_argument
    add("--requests", type=count, default=64, metavar="N", help="how many to send (default: %(default)s)")
    add(
        "--concurrency",
        type=streams,
        metavar="N",
        help=f"at once (default: {_DEFAULT_CONCURRENCY}, or {_CONCURRENCY_AT_A_RATE} with --rate)",
    )
    add("--rate", type=positive, default=None, metavar="R", help="arrivals a second, at random moments")

    group = parser.add_argument_group("requests")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompts", default=None, metavar="FILE", help="one a line, as text or JSON; reused if too few")
    add(
        "--prompt-words",
        type=count,
        default=100,
        metavar="N",
        help="in a made-up prompt (default: %(default)s)",
    )
    add = group.add_argument
    add("--max-tokens", type=count, default=128, metavar="N", help="in a reply (default: %(default)s)")
    add("--ignore-eos", action="store_true", help="ask for replies of exactly --max-tokens")
    add("--temperature", type=non_negative, default=0, metavar="T", help="(default: %(default)s)")
    add("--seed", type=int, metavar="N", help="of prompts and arrivals (default: new, so nothing is cached)")

    add = parser.add_argument_group("results").add_argument
    add("--json", default=None, metavar="FILE", help="save the figures; - prints them instead of the table")
    add("--plot", default=None, metavar="FILE.svg", help="save a plot")


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if every request succeeded, and otherwise 3."""
    check_destinations(arguments.prompts, arguments.json, arguments.plot)
    if arguments.plot and arguments.plot.lower().endswith((".png", ".jpg", ".jpeg", ".pdf")):
        raise StartupError(f"The plot is an SVG image, so {arguments.plot} would not open; end it in .svg.")
    requests, rate = arguments.requests, arguments.rate
    concurrency = getattr(arguments, "concurrency", _CONCURRENCY_AT_A_RATE if rate else _DEFAULT_CONCURRENCY)
    seed = getattr(arguments, "seed", random.randrange(10**9))
    generator = random.Random(seed)
    prompts: list[Prompt]
    if arguments.prompts:
        prompts = list(islice(cycle(read_prompts(Path(arguments.prompts), requests)), requests))
    else:
        prompts = [made_up_prompt(generator, arguments.prompt_words) for _ in range(requests)]
    fields = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature}
    if "ignore_eos" in arguments:
        fields["ignore_eos"] = True
    client = connect(arguments)
    with closing(ProgressBar(sys.stderr, "Measuring")) as bar:
        replies = run_together(
            [partial(client.ask, prompt, fields) for prompt in prompts],
            concurrency,
            poisson_times(requests, rate, generator) if rate else None,
            lambda done: bar.draw(done / requests, f"{done} of {requests} requests"),
        )
    pace = f"arriving at {rate:g} a second" if rate else f"{concurrency} at a time"
    title = f"{client.model} at {client.url}: {requests} requests, {pace}"
    summary = summarize(replies)
    settings = {"url": client.url, "model": client.model, "api": arguments.api, "seed": seed, **fields}
    settings |= {"requests": requests, "concurrency": concurrency, "rate": rate}
    report("bench", f"{title}\n\n{as_table(summary)}", {"settings": settings, **summary}, arguments.json)
    if arguments.plot:
        save(arguments.plot, plot(replies, f"{title}; {summary['failed']} failed"))
    return 3 if summary["failed"] else 0
