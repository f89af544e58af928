"""Shared pixels are given back, however a request ends."""

import asyncio
import gc
import os

import psutil
import pytest

from tests.frontend.images.pictures import noise, shared_pixels
from tests.support import wait_until
from tokenloom import Engine, RequestError
from tokenloom._frontend.images import pixel_store
from tokenloom._frontend.requests import limits

PICTURE = {"image_data": noise(64, 20)}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True, **PICTURE}


@pytest.fixture
def served(tiny):
    """An engine and its worker, with no collector to hide a leak."""
    before = set(psutil.Process().children())
    gc.disable()
    try:
        with Engine(tiny.folder, threads=1, max_total_tokens=4096) as engine:
            [worker] = set(psutil.Process().children()) - before
            yield engine, worker
    finally:
        gc.enable()


def test_pixels_are_released(served):
    engine, worker = served

    def assert_released():
        wait_until(lambda: not shared_pixels(os.getpid()) + shared_pixels(worker.pid), "pixels are freed", 20)

    engine.generate(["<image>a", "<image>b"], n=3, max_new_tokens=2, regex="[a-z]+", **PICTURE)
    assert_released()

    for refused in ({"temperature": -1}, {"regex": "("}, {"image_data": b"\x89PNG"}, {"rid": "first"}):
        with pytest.raises(RequestError):
            engine.generate([{"text": "<image>", "rid": "first"}, {"text": "<image>", **refused}], **PICTURE)
        assert_released()

    for end in (lambda stream: stream.close(), lambda stream: (engine.abort(abort_all=True), list(stream))):
        stream = engine.stream("<image>", n=100, **ENDLESS)
        next(stream)
        assert shared_pixels(os.getpid()) == 1 and 0 < shared_pixels(worker.pid) <= 2  # a file and its map
        end(stream)
        assert_released()

    async def cancel_while_decoding():
        call = asyncio.ensure_future(
            engine.agenerate("<image>", **ENDLESS | {"image_data": noise(2000, 2000)})
        )
        while not shared_pixels(os.getpid()):
            await asyncio.sleep(0)
        call.cancel()

    asyncio.run(cancel_while_decoding())
    assert_released()

    stream = engine.stream("<image>", n=100, **ENDLESS)
    next(stream)
    worker.kill()
    engine.abort(abort_all=True)
    assert sum(piece.finish_reason == "abort" for piece in stream) == 100
    assert shared_pixels(os.getpid()) == 0


def test_held_pixels_are_bounded_and_may_travel_inline(engine, monkeypatch):
    def call(count=1, salt=None):
        replies = engine.generate(["<image>"] * count, max_new_tokens=4, seed=1, cache_salt=salt, **PICTURE)
        return replies[0].token_ids

    expected = call()
    for name, limit, status in (
        ("MAX_HELD_PROMPTS", 1, 429),
        ("MAX_CALL_PIXELS", 2000, 400),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(limits, name, limit)
            with pytest.raises(RequestError) as refusal:
                call(2)
            assert refusal.value.status == status
            assert call() == expected
    monkeypatch.setattr(pixel_store, "_can_share", lambda: False)
    assert call(salt="inline") == expected
