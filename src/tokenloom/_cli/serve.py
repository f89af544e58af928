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
    from collections.abc import Awaitable, Callable

    from tokenloom._api.service import Service, Services
    from tokenloom._frontend.frontend import Frontend
    from tokenloom._frontend.requests.budget import Budget
    from tokenloom._serving.catalog import Catalog
    from tokenloom._serving.launch import Launch

    # Serves until a signal comes. It calls the function when it is ready, with its addresses.
    Run = Callable[[Services, Budget, Callable[[str], None]], Awaitable[None]]

_MOST_NAMES = 5  # in the line that says that the server is ready


def serve(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    gc.disable()  # start-up makes many objects and little garbage
    prepare_process(arguments)
    http_port, grpc_port = _ports(arguments)
    with ExitStack() as opened:
        with exit_held():
            process = None if "named_models" in arguments else opened.enter_context(WorkerProcess())

            from tokenloom._serving.launch import Launch, resolve_config
            from tokenloom._serving.server_socket import StartupProbe, listen, url_of

            listener = opened.enter_context(listen(arguments.host, http_port))
            probe = opened.enter_context(closing(StartupProbe(listener)))
        settings = engine_settings(arguments)
        launch = process and opened.enter_context(closing(Launch(process, resolve_config(settings))))

        import uvloop

        from tokenloom._api.access import Access
        from tokenloom._api.transport import server
        from tokenloom._api.transport.browsers import Origins
        from tokenloom._api.transport.http import make_app
        from tokenloom._cli.api_keys import read_api_keys
        from tokenloom._cli.terminal import LoadProgress

        if grpc_port is not None:
            from tokenloom._api.grpc import GrpcServer

        address, keys = listener.getsockname()[0], (arguments.api_key, arguments.admin_api_key)
        named_keys = None if arguments.api_keys is None else read_api_keys(arguments.api_keys, keys)
        access, origins = Access(*keys, address, named_keys), Origins(getattr(arguments, "cors_origins", ()))
        _start_log(arguments.log_level)

        async def run(services: Services, budget: Budget, on_ready: Callable[[str], None]) -> None:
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
                on_ready=lambda: on_ready(" and ".join(urls)),
            )

        if launch:
            with closing(LoadProgress(sys.stderr)) as progress:
                launch.wait(progress.show if arguments.log_level in ("debug", "info") else None)
            uvloop.run(_serve_one(arguments, launch, run, started))
        else:
            from tokenloom._serving.catalog import Catalog

            folder, most = getattr(arguments, "models_dir", None), getattr(arguments, "max_memory", None)
            catalog = Catalog(arguments.named_models, settings, folder, most)
            sys.exit(uvloop.run(_serve_several(arguments, catalog, run, started)))


async def _serve_one(arguments: argparse.Namespace, launch: Launch, run: Run, started: float) -> None:
    from tokenloom._api.service import Services

    frontend = launch.frontend()
    services = Services.of(await _open_service(arguments, frontend))

    def on_ready(urls: str) -> None:
        _end_start_up()
        _say_ready(started, frontend.model_name, urls, _facts(frontend))

    await run(services, _budget(frontend.config.request_memory, frontend.config.queue_timeout), on_ready)


async def _serve_several(arguments: argparse.Namespace, catalog: Catalog, run: Run, started: float) -> int:
    """Returns the status to exit with."""
    import asyncio
    import signal

    from tokenloom._serving.on_demand import OnDemand

    _end_start_up()  # before any model loads, since it must be freed when it leaves
    services = OnDemand(
        catalog, getattr(arguments, "keep_alive", None), lambda one: _open_service(arguments, one)
    )

    def on_ready(urls: str) -> None:
        names = [model.name for model in services.offered if not model.failure]
        facts = f"{len(services.frontends)} loaded", f"{catalog.budget / 1e9:,.2f} GB for models"
        _say_ready(
            started,
            ", ".join(names) if 0 < len(names) <= _MOST_NAMES else f"{len(names)} models",
            urls,
            facts,
        )

    starting, statuses = asyncio.create_task(services.start()), []

    def stop_starting(status: int) -> None:
        statuses.append(status)
        starting.cancel()

    for number, status in (signal.SIGINT, 128 + signal.SIGINT), (signal.SIGTERM, 0):
        asyncio.get_running_loop().add_signal_handler(number, stop_starting, status)
    try:
        await asyncio.wait([starting])
        if statuses:
            return statuses[0]
        starting.result()
        await run(services, _budget(catalog.request_memory, catalog.shared.queue_timeout), on_ready)
        return 0
    finally:
        await services.close()


async def _open_service(arguments: argparse.Namespace, frontend: Frontend) -> Service:
    from tokenloom._api.service import Service
    from tokenloom._frontend.chat import Chat
    from tokenloom._hub import resolve_adapter

    await frontend.adapters.start(resolve_adapter)
    return Service(frontend, Chat(frontend), arguments.incremental_streaming_output)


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


def _budget(gigabytes: float | None, longest_wait: float | None) -> Budget:
    from tokenloom._frontend.requests.budget import Budget
    from tokenloom._frontend.requests.collector import Collector

    return Budget(gigabytes, longest_wait, Collector())


def _end_start_up() -> None:
    from tokenloom._heap import map_large_blocks

    map_large_blocks()
    # What start-up built is never freed, so the collector need never walk it.
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
    # The loop waits this long for a busy thread, each time that it yields the GIL.
    sys.setswitchinterval(0.001)


def _facts(frontend: Frontend) -> tuple[str, ...]:
    info = frontend.info
    return (
        f"{info.threads} thread{'' if info.threads == 1 else 's'}",
        *([f"on each of {frontend.config.dp_size} replicas"] if frontend.config.dp_size > 1 else []),
        info.isa,
        frontend.config.precision if info.device == "cpu" else "cuda, bfloat16",
        f"context {info.context_length}",
        f"vectors of {info.pooler.size}" if info.pooler else f"KV pool {info.max_total_tokens} tokens",
    )


def _say_ready(started: float, models: str, urls: str, facts: tuple[str, ...]) -> None:
    seconds = time.monotonic() - started
    print(f"tokenloom is ready in {seconds:.1f} s: {models} at {urls} ({', '.join(facts)})", flush=True)
