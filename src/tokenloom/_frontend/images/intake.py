"""What the frontend asks about images. Nothing heavy is imported until a request brings one."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.images.marks import Marks, marks_of
from tokenloom._frontend.images.pixel_store import Pixels, PixelStore
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.budget import Account
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Ready, Submit

if TYPE_CHECKING:
    from tokenloom._frontend.images.preparation import Preparer
    from tokenloom._frontend.images.sources import Sources

_Tokenize = Callable[[GenerationRequest], Awaitable[list[int]]]


class ImageIntake:
    def __init__(self, config: EngineConfig, info: Ready, tokenizer: Tokenizer) -> None:
        self._config = config
        self._info = info
        self._marks = marks_of(info, tokenizer)
        self._preparer: Preparer | None = None
        self._store = PixelStore()
        self._being_sent: dict[int, Pixels] = {}  # by the identity of their `Tiles`
        self._by_sequence: dict[int, Pixels] = {}
        if config.allowed_media_domains or config.allowed_local_media_path is not None:
            if isinstance(self._marks, str):
                flags = "--allowed-media-domains and --allowed-local-media-path"
                raise StartupError(f"{flags} need a model that takes images. {self._marks}".rstrip())
            _ = self._sources  # which checks them

    @contextlib.asynccontextmanager
    async def prepared(
        self, requests: list[GenerationRequest], tokenize: _Tokenize, account: Account
    ) -> AsyncIterator[list[GenerationRequest]]:
        """The requests with ids and tiles for images. Pixels outlive the block only if `hold` is called."""
        count = sum([len(request.images) for request in requests])
        marks = self._marks
        if isinstance(marks, str):
            if count:
                message = f"This model takes no images: send text alone. {marks}"
                raise RequestError(message.rstrip(), param="image_data")
            yield requests
            return
        if count > limits.MAX_IMAGES:
            message = f"The call has {count} images, and the limit is {limits.MAX_IMAGES}."
            raise RequestError(message, param="image_data")
        for request in requests:
            _check(request, marks)
        with contextlib.ExitStack() as cleanup:
            try:
                ready = (
                    await self._prepare(requests, marks, tokenize, account, cleanup) if count else requests
                )
            except OSError as error:
                raise RequestError(f"The server cannot hold the images: {error.strerror}.", 503) from None
            yield ready

    def hold(self, submits: Iterable[object]) -> None:
        """Keeps the sequences' pixels until `release`, so that they may be sent again to another worker."""
        for submit in submits if self._being_sent else ():
            if isinstance(submit, Submit) and submit.tiles is not None:
                pixels = self._by_sequence[submit.id] = self._being_sent[id(submit.tiles)]
                pixels.users += 1

    def release(self, sequence_id: int) -> None:
        if pixels := self._by_sequence.pop(sequence_id, None):
            self._store.release(pixels)

    async def _prepare(
        self,
        requests: list[GenerationRequest],
        marks: Marks,
        tokenize: _Tokenize,
        account: Account,
        cleanup: contextlib.ExitStack,
    ) -> list[GenerationRequest]:
        if self._preparer is None:  # importing Pillow would stall the streams
            await asyncio.to_thread(importlib.import_module, f"{__package__}.preparation")
        from tokenloom._frontend.images.preparation import CallCost, Preparer

        preparer = self._preparer = self._preparer or Preparer(self._info, marks, self._sources)
        ready, cost = [], CallCost(account)
        for request in requests:
            if request.images:
                text, ids = request.text, request.input_ids
                text, ids = text and marks.text_with_margins(text), ids and marks.ids_with_margins(ids)
                prompt = await tokenize(replace(request, text=text, input_ids=ids))
                pixels = self._store.create()
                cleanup.callback(self._store.release, pixels)
                digests: list[tuple[str, bool]] | None = [] if request.sampling.return_receipt else None
                prompt, tiles = await preparer.prepare(prompt, request.images, pixels, cost, digests)
                self._being_sent[id(tiles)] = pixels
                cleanup.callback(self._being_sent.pop, id(tiles))
                request = replace(
                    request, text=None, input_ids=prompt, images=[], tiles=tiles, image_digests=digests or []
                )
            ready.append(request)
        return ready

    @cached_property
    def _sources(self) -> Sources:
        from tokenloom._frontend.images.sources import Sources

        return Sources(self._config)


def _check(request: GenerationRequest, marks: Marks) -> None:
    if not request.images:
        if marks.are_always_reserved and (
            marks.text in (request.text or "") or marks.id in (request.input_ids or ())
        ):
            raise RequestError(f"The prompt has an {marks.text} token, but no image.", param="image_data")
    elif request.session is not None:
        message = "A session takes no images: send the whole prompt, whose start the cache has."
        raise RequestError(message, param="session_params")
    elif request.input_embeds is not None:
        raise RequestError("image_data cannot be combined with input_embeds.", param="image_data")
