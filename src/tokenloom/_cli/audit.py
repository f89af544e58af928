"""`tokenloom audit`: checks saved replies against their receipts."""

import argparse

from tokenloom._cli.engine_flags import add_engine_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL REPLIES.jsonl [flags]"
    parser.set_defaults(run=run)
    add = parser.add_argument_group("audit").add_argument
    add_engine_flags(parser)
    add("replies", metavar="REPLIES.jsonl", help="saved replies with receipts, or the output of batch")
    add(
        "--images",
        action="append",
        default=[],
        metavar="PATH",
        help="an image that a prompt had, a folder of them, or a file of requests with data: URLs",
    )
    add("--json", default=None, metavar="FILE", help="save the result; - prints it instead of the table")


def run(arguments: argparse.Namespace) -> int:
    from tokenloom._cli.audit_run import run_audit  # slow to import, which --help need not wait for

    return run_audit(arguments)
