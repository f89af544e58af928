"""`tokenloom verify`: tells whether an OpenAI-compatible server always gives a request the same answer."""

import argparse
import random
import sys
from contextlib import closing
from pathlib import Path

from tokenloom._bench.client import Prompt
from tokenloom._bench.comparison import Trial, as_report, compare
from tokenloom._bench.prompts import made_up_prompt, read_prompts
from tokenloom._cli.client_tools import add_server_flags, check_destinations, connect, report
from tokenloom._cli.flag_types import count, non_negative, streams
from tokenloom._cli.terminal import ProgressBar

_PROMPT_WORDS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s URL [flags]"
    parser.set_defaults(run=run)
    add_server_flags(parser)
    add = parser.add_argument_group("trial").add_argument
    add("--prompts", default=None, metavar="FILE", help="one a line, as text or JSON (default: made up)")
    add(
        "--num-prompts",
        type=streams,
        default=4,
        metavar="N",
        help="how many to compare (default: %(default)s)",
    )
    add(
        "--crowd",
        type=streams,
        default=8,
        metavar="N",
        help="other requests beside them (default: %(default)s)",
    )
    add("--rounds", type=count, default=2, metavar="N", help="crowds of each kind (default: %(default)s)")
    add("--max-tokens", type=count, default=64, metavar="N", help="in a reply (default: %(default)s)")
    add("--temperature", type=non_negative, default=0, metavar="T", help="(default: %(default)s)")
    add(
        "--seed",
        type=int,
        default=1,
        metavar="N",
        help="of the prompts and the sampling (default: %(default)s)",
    )
    add("--json", default=None, metavar="FILE", help="save the result; - prints it instead of the table")


def run(arguments: argparse.Namespace) -> int:
    """Returns 0 if every prompt had one answer and nothing failed, and otherwise 3."""
    check_destinations(arguments.prompts, arguments.json)
    prompts: list[Prompt]
    if arguments.prompts:
        prompts = read_prompts(Path(arguments.prompts), arguments.num_prompts)
    else:
        generator = random.Random(f"prompts {arguments.seed}")  # the crowd has the plain seed
        prompts = [made_up_prompt(generator, _PROMPT_WORDS) for _ in range(arguments.num_prompts)]
    fields = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "seed")}
    client = connect(arguments)
    trial = Trial(client, prompts, fields)
    with closing(ProgressBar(sys.stderr, "Asking")) as bar:
        trial.run(arguments.crowd, arguments.rounds, lambda share: bar.draw(share, f"{share:.0%}"))
    result = compare(trial.answers, trial.background)
    settings = {"url": client.url, "model": client.model, "api": arguments.api, **fields}
    settings |= {"crowd": arguments.crowd, "rounds": arguments.rounds}
    table = f"{client.model} at {client.url}\n\n{as_report(result)}"
    report("verify", table, {"settings": settings, **result}, arguments.json)
    return 0 if result["verdict"] == "same" else 3
