"""`tokenloom serve`. The worker starts first, so that its start-up overlaps every import here."""

from __future__ import annotations

import argparse
import gc
import os
import sys
import time

from tokenloom._cli.flags import engine_settings
from tokenloom._cluster.process import WorkerProcess

TYPE_CHECKING = False  # importing `typing` would delay the worker's start
if TYPE_CHECKING:
    from tokenloom._frontend.frontend import Frontend


def serve(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    gc.disable()  # start-up makes many objects and little garbage
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are for the kernels
    if "logit_processors" in arguments:
        sys.path.append(os.getcwd())
    with WorkerProcess() as process:
        from contextlib import closing

        from tokenloom._cli.listener import listen, url_of
        from tokenloom._launch import Launch, resolve_config

        with (
            listen(arguments.host, arguments.port) as listener,
            closing(Launch(process, resolve_config(engine_settings(arguments)))) as launch,
        ):
            import logging

            import uvloop

            from tokenloom._api import server
            from tokenloom._cli.progress import LoadProgress

            log = logging.getLogger("tokenloom")
            log.setLevel(logging.INFO)
            log.addHandler(logging.StreamHandler())
            with closing(LoadProgress(sys.stderr)) as progress:
                launch.wait(progress.show)

            async def run() -> None:
                frontend = launch.frontend()
                await server.serve(
                    frontend,
                    listener,
                    api_key=arguments.api_key,
                    incremental_streaming_output=arguments.incremental_streaming_output,
                    on_ready=lambda: _on_ready(frontend, url_of(listener), time.monotonic() - started),
                )

            uvloop.run(run())


def _on_ready(frontend: Frontend, url: str, seconds: float) -> None:
    # What start-up built lives for ever, so the collector need never walk it.
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    info = frontend.info
    facts = (
        f"{info.threads} thread{'' if info.threads == 1 else 's'}",
        info.isa,
        frontend.config.quantization or "checkpoint precision",
        f"context {info.context_length}",
        f"KV pool {info.max_total_tokens} tokens",
    )
    print(
        f"tokenloom is ready in {seconds:.1f} s: {frontend.model_name} at {url} ({', '.join(facts)})",
        flush=True,
    )
