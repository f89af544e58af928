"""The `tokenloom` command. A subcommand imports what it needs when it runs, because start-up time counts."""

import argparse
import os
import signal
import sys

from tokenloom._cli.engine_flags import engine_settings
from tokenloom._cli.flags import parse_arguments
from tokenloom._cli.signals import exit_on_signals
from tokenloom._protocol.errors import TokenloomError


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    # Only a server has succeeded when it is told to stop.
    terminated = 0 if arguments.command == "serve" else 128 + signal.SIGTERM
    try:
        with exit_on_signals({signal.SIGTERM: terminated, signal.SIGINT: 128 + signal.SIGINT}):
            return _run(arguments)
    except TokenloomError as error:
        from tokenloom._cli.terminal import printable

        print(f"tokenloom: {printable(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "serve":
        from tokenloom._cli.serve import serve

        serve(arguments)
    elif arguments.command == "replay":
        from tokenloom._cli.replay import replay

        return replay(arguments)
    elif arguments.command == "profile":
        from tokenloom._bench.profile import run
        from tokenloom._serving.launch import resolve_config

        run(
            resolve_config(engine_settings(arguments)),
            streams=arguments.streams,
            context=arguments.context,
            prompt_tokens=arguments.prompt_tokens,
            cores=arguments.cores,
        )
    else:
        return int(arguments.run(arguments))
    return 0
