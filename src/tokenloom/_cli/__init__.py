"""The `tokenloom` command. A subcommand imports what it needs when it runs, because start-up time counts."""

import os
import signal
import sys

from tokenloom._cli.flags import engine_settings, parse_arguments
from tokenloom._protocol.errors import TokenloomError


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    # Exiting unwinds, so the worker is stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGINT, lambda *_: sys.exit(128 + signal.SIGINT))
    try:
        if arguments.command == "serve":
            from tokenloom._cli.serve import serve

            serve(arguments)
        elif arguments.command == "replay":
            from tokenloom._cli.replay import replay

            return replay(arguments)
        else:
            from tokenloom._bench.profile import run
            from tokenloom._launch import resolve_config

            run(
                resolve_config(engine_settings(arguments)),
                streams=arguments.streams,
                context=arguments.context,
                prompt_tokens=arguments.prompt_tokens,
            )
    except TokenloomError as error:
        print(f"tokenloom: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    return 0
