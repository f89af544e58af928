"""`tokenloom batch`: answers a file of requests, in order, and goes on where an earlier run ended."""

import argparse

from tokenloom._cli.engine_flags import add_engine_flags
from tokenloom._cli.flag_types import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL IN.jsonl -o OUT.jsonl [flags]"
    parser.set_defaults(run=run)
    add = parser.add_argument_group("batch").add_argument
    add_engine_flags(parser)
    add("input", metavar="IN.jsonl", help='lines of OpenAI\'s batch format, or such as {"prompt": "..."}')
    add("-o", "--output", metavar="OUT.jsonl", help="is created, or continued")
    add("--max-tokens", type=count, default=None, metavar="N", help="for the lines that give none")
    add("--parallel", type=count, default=256, metavar="N", help="lines at once (default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from tokenloom._cli.batch.job import run_job  # slow to import, which --help need not wait for

    return run_job(arguments)
