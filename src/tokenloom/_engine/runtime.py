"""Runs a frontend on a thread of its own, so callers need no event loop and may have one."""

import asyncio
import contextlib
import os
import queue
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, Generic, TypeVar

import uvloop

from tokenloom._cluster.process import WorkerProcess
from tokenloom._frontend.chat import Chat
from tokenloom._hub import resolve_adapter
from tokenloom._protocol.errors import RequestError
from tokenloom._serving.launch import Launch, resolve_config

_T = TypeVar("_T")

_MOST_AHEAD = 64


class Backpressure(Generic[_T]):
    """Keeps a producer only a little ahead of a reader on another thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, put: Callable[[_T], None]) -> None:
        self._loop = loop
        self._put = put
        self._sent = self._taken = 0
        self._reader_caught_up = asyncio.Event()
        self._released = False

    async def emit(self, item: _T) -> None:
        """For the producer."""
        self._sent += 1
        self._put(item)
        while self._sent - self._taken >= _MOST_AHEAD and not self._released:
            self._reader_caught_up.clear()
            await self._reader_caught_up.wait()

    def took_one(self) -> None:
        """For the reader. One that keeps up never has to wake the producer's loop."""
        self._taken += 1
        if self._sent - self._taken == _MOST_AHEAD - 1:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._reader_caught_up.set)

    def release(self) -> None:
        """Lets the producer run to its end, so that its loop can stop."""
        self._released = True
        self._reader_caught_up.set()


_SHUT_DOWN = "The engine has been shut down."

Producer = Callable[[Callable[[_T], Awaitable[None]]], Awaitable[None]]
"""Runs on the frontend's thread, and hands each item to the function that it is given."""


def _close_schema_checkers() -> None:
    """They linger for reuse, and none should outlive an engine."""
    if checks := sys.modules.get("tokenloom._grammars.checks"):
        checks.close_idle_processes()


class Runtime:
    """`frontend` and `chat` are for functions that run on the thread; the methods are for any other."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closed = False
        self._stop = asyncio.Event()
        self._streams: set[Backpressure[Any]] = set()
        with ExitStack() as resources:
            resources.callback(_close_schema_checkers)
            process = resources.enter_context(WorkerProcess())
            launch = resources.enter_context(closing(Launch(process, resolve_config(settings))))
            launch.wait()
            self._loop = uvloop.new_event_loop()
            self._thread = threading.Thread(
                target=self._run_loop, args=[resources.pop_all()], name="tokenloom", daemon=True
            )
            self._thread.start()

        async def attach() -> None:
            self.frontend = launch.frontend()
            await self.frontend.adapters.start(resolve_adapter)
            self.chat = Chat(self.frontend)

        try:
            self.run(attach)
        except BaseException:
            self.close()
            raise

    def run(self, function: Callable[[], Awaitable[_T]]) -> _T:
        future = self._submit(function)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this aborts the request

    def call(self, function: Callable[[], _T]) -> _T:
        async def on_loop() -> _T:
            return function()

        return self.run(on_loop)

    async def run_async(self, function: Callable[[], Awaitable[_T]]) -> _T:
        return await asyncio.wrap_future(self._submit(function))

    def iterate(self, producer: Producer[_T]) -> Generator[_T, None, None]:
        items: queue.SimpleQueue[_T | None] = queue.SimpleQueue()
        backpressure: Backpressure[_T] = Backpressure(self._loop, items.put)
        future = self._submit(lambda: self._produce(producer, backpressure))
        future.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                backpressure.took_one()
                yield item
            future.result()
        finally:
            future.cancel()

    async def iterate_async(self, producer: Producer[_T]) -> AsyncGenerator[_T, None]:
        items: asyncio.Queue[_T | None] = asyncio.Queue()
        callers_loop = asyncio.get_running_loop()

        def put(item: _T | None) -> None:
            if not callers_loop.is_closed():
                callers_loop.call_soon_threadsafe(items.put_nowait, item)

        backpressure: Backpressure[_T] = Backpressure(self._loop, put)
        future = self._submit(lambda: self._produce(producer, backpressure))
        future.add_done_callback(lambda _: put(None))
        try:
            while (item := await items.get()) is not None:
                backpressure.took_one()
                yield item
            future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has no thread, and the worker is its parent's
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()

    def _submit(self, function: Callable[[], Awaitable[_T]]) -> Future[_T]:
        async def on_loop() -> _T:
            return await function()

        if os.getpid() != self._pid:
            raise RequestError("An engine works only in the process that created it.", status=503)
        with self._lock:
            if self._closed:
                raise RequestError(_SHUT_DOWN, status=503)
            return asyncio.run_coroutine_threadsafe(on_loop(), self._loop)

    async def _produce(self, producer: Producer[_T], backpressure: Backpressure[_T]) -> None:
        self._streams.add(backpressure)
        try:
            await producer(backpressure.emit)
        finally:
            self._streams.remove(backpressure)

    def _run_loop(self, resources: ExitStack) -> None:
        with closing(self._loop), resources:
            self._loop.run_until_complete(self._serve_until_stopped())

    async def _serve_until_stopped(self) -> None:
        await self._stop.wait()
        if hasattr(self, "frontend"):
            self.frontend.shut_down(_SHUT_DOWN)
            self.frontend.monitor.close()
        for backpressure in self._streams:
            backpressure.release()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
