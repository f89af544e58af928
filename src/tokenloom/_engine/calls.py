"""One call to generate or chat, as it runs on the frontend's thread."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Self

from tokenloom._engine.completion import Completion, to_completion
from tokenloom._engine.options import Messages, Prompts, to_chat, to_requests
from tokenloom._engine.runtime import Runtime
from tokenloom._frontend.chat import Conversation, ReplyParser
from tokenloom._frontend.offload import aside_if_large
from tokenloom._frontend.replies.generation import Generation
from tokenloom._protocol.generation import GenerationRequest


class Call:
    def __init__(
        self, runtime: Runtime, requests: list[GenerationRequest], conversation: Conversation | None
    ) -> None:
        self._runtime = runtime
        self._requests = requests
        self._conversation = conversation

    @classmethod
    def for_prompts(cls, runtime: Runtime, prompts: Prompts, options: Mapping[str, Any]) -> Self:
        return cls(runtime, to_requests(prompts, options), None)

    @classmethod
    def for_chat(cls, runtime: Runtime, messages: Messages, options: Mapping[str, Any]) -> Self:
        conversation, request = to_chat(messages, options)
        return cls(runtime, [request], conversation)

    async def results(self) -> list[Completion]:
        generation, parsers = await self._start()
        return [to_completion(delta, parsers[delta.index]) for delta in await generation.results()]

    async def stream(self, emit: Callable[[Completion], Awaitable[None]]) -> None:
        generation, parsers = await self._start()
        try:
            async for delta in generation:
                await emit(to_completion(delta, parsers[delta.index]))
        finally:
            generation.close()

    async def _start(self) -> tuple[Generation, list[ReplyParser | None]]:
        if self._conversation is None:
            generation = await self._runtime.frontend.generate(self._requests)
            return generation, [None] * generation.choice_count
        prepare = partial(self._runtime.chat.prepare, self._conversation, self._requests[0])
        turn = await aside_if_large(self._conversation, prepare)
        generation = await self._runtime.frontend.generate([turn.request])
        return generation, [turn.new_parser() for _ in range(generation.choice_count)]
