"""`tokenloom serve`. The worker starts first, so that its start-up overlaps every import here."""

from __future__ import annotations

import argparse
import gc
import sys
import time
from contextlib import ExitStack, closing

from tokenloom._cli.engine_flags import engine_settings, prepare_process
from tokenloom._cli.signals import exit_held
from tokenloom._cluster.process import WorkerProcess
from tokenloom._protocol.errors import StartupError

TYPE_CHECKING = False  # importing `typing` would delay the worker's start
if TYPE_CHECKING:
    from tokenloom._frontend.frontend import Frontend


def serve(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    gc.disable()  # start-up makes many objects and little garbage
    prepare_process(arguments)
    http_port, grpc_port = _ports(arguments)
    with ExitStack() as opened:
        with exit_held():
            process = opened.enter_context(WorkerProcess())

            from tokenloom._serving.launch import Launch, resolve_config
            from tokenloom._serving.server_socket import StartupProbe, listen, url_of

            listener = opened.enter_context(listen(arguments.host, http_port))
            probe = opened.enter_context(closing(StartupProbe(listener)))
        launch = opened.enter_context(closing(Launch(process, resolve_config(engine_settings(arguments)))))

        import uvloop

        from tokenloom._api.access import Access
        from tokenloom._api.service import Service, Services
        from tokenloom._api.transport import server
        from tokenloom._api.transport.browsers import Origins
        from tokenloom._api.transport.http import make_app
        from tokenloom._cli.api_keys import read_api_keys
        from tokenloom._cli.terminal import LoadProgress
        from tokenloom._frontend.chat import Chat
        from tokenloom._frontend.requests.budget import Budget
        from tokenloom._hub import resolve_adapter

        if grpc_port is not None:
            from tokenloom._api.grpc import GrpcServer

        address, keys = listener.getsockname()[0], (arguments.api_key, arguments.admin_api_key)
        named_keys = None if arguments.api_keys is None else read_api_keys(arguments.api_keys, keys)
        access, origins = Access(*keys, address, named_keys), Origins(getattr(arguments, "cors_origins", ()))
        _start_log(arguments.log_level)
        with closing(LoadProgress(sys.stderr)) as progress:
            launch.wait(progress.show if arguments.log_level in ("debug", "info") else None)

        async def run() -> None:
            frontend = launch.frontend()
            await frontend.adapters.start(resolve_adapter)
            service = Service(frontend, Chat(frontend), arguments.incremental_streaming_output)
            services = Services.of(service)
            budget = Budget(frontend.config.request_memory, frontend.config.queue_timeout)
            urls = [url_of(listener)]
            others: list[server.Listener] = []
            if grpc_port is not None:
                others.append(grpc := GrpcServer(services, access, budget, address, grpc_port))
                urls.append(grpc.url)
            await server.serve(
                services,
                make_app(services, access, budget, origins, probes_only=arguments.grpc_mode),
                listener,
                others=others,
                early_connections=probe.hand_over,
                on_ready=lambda: _on_ready(frontend, " and ".join(urls), time.monotonic() - started),
            )

        uvloop.run(run())


def _ports(arguments: argparse.Namespace) -> tuple[int, int | None]:
    """HTTP's and gRPC's. When gRPC takes --port, health and metrics move to the next one."""
    if not arguments.grpc_mode or arguments.grpc_port is not None:
        return arguments.port, arguments.grpc_port
    if arguments.port == 65535:
        raise StartupError("--smg-grpc-mode serves health on the port after --port, and 65535 is the last.")
    return arguments.port and arguments.port + 1, arguments.port


def _start_log(level: str) -> None:
    import logging

    log = logging.getLogger("tokenloom")
    log.setLevel(level.upper())
    log.addHandler(logging.StreamHandler())


def _on_ready(frontend: Frontend, url: str, seconds: float) -> None:
    # What start-up built is never freed, so the collector need never walk it.
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    info = frontend.info
    facts = (
        f"{info.threads} thread{'' if info.threads == 1 else 's'}",
        *([f"on each of {frontend.config.dp_size} replicas"] if frontend.config.dp_size > 1 else []),
        info.isa,
        frontend.config.precision if info.device == "cpu" else "cuda, bfloat16",
        f"context {info.context_length}",
        f"vectors of {info.pooler.size}" if info.pooler else f"KV pool {info.max_total_tokens} tokens",
    )
    print(
        f"tokenloom is ready in {seconds:.1f} s: {frontend.model_name} at {url} ({', '.join(facts)})",
        flush=True,
    )
