"""Turns a call's requests into plans: tokenizes each prompt, adds its session's history, and validates."""

import asyncio
from collections.abc import Callable

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.sessions import Sessions
from tokenloom._frontend.requests.validation import (
    Plan,
    check_prompt_results_size,
    count_repeated_bytes,
    plan_request,
    prompt_too_long,
)
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Ready, Submit

_INLINE_CHARACTERS = 8192  # a few milliseconds of tokenizing; more would stall the streams
_PROBE_CHARACTERS = 256 << 10  # a longer prompt is sampled before it is tokenized whole

OnSuccess = Callable[[str, list[int]], None]  # is given the rid and the reply's tokens


class Planner:
    """It starts nothing, so a refusal leaves nothing to undo."""

    def __init__(
        self, config: EngineConfig, info: Ready, tokenizer: Tokenizer, defaults: Defaults, sessions: Sessions
    ) -> None:
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._sessions = sessions

    async def plan(self, requests: list[GenerationRequest]) -> list[tuple[Plan, OnSuccess | None]]:
        reply_count = sum(max(request.sampling.n, 1) for request in requests)
        if not requests:
            raise RequestError("The batch holds no prompt.", param="prompt")
        if len(requests) > 1 and reply_count > limits.MAX_REPLIES:
            raise RequestError(
                f"The batch asks for {reply_count} replies; the limit is {limits.MAX_REPLIES}."
            )
        plans: list[tuple[Plan, OnSuccess | None]] = []
        repeated_bytes = 0
        for request in requests:
            if plans:
                await asyncio.sleep(0)  # a long batch must not stall the streams
            plans.append(await self._plan_one(request))
            repeated_bytes = count_repeated_bytes(plans[-1][0], repeated_bytes)
            self._note_route(request, plans[-1][0].submit)
        check_prompt_results_size([plan for plan, _ in plans], self._info)
        return plans

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens)
        if len(text) > limits.MAX_TEXT_CHARACTERS:
            message = f"The text has {len(text)} characters; the limit is {limits.MAX_TEXT_CHARACTERS}."
            raise RequestError(message, param="prompt")
        return await asyncio.to_thread(self._tokenizer.encode, text, add_special_tokens)

    async def own_tokens(self, request: GenerationRequest, continues: bool = False) -> list[int]:
        """The request's own tokens. If it `continues` a session's history, they lack a BOS."""
        match request.text, request.input_ids, request.input_embeds:
            case str(text), None, None:
                await self._refuse_oversize(text)
                return await self.encode(text, request.add_special_tokens and not continues)
            case None, list(ids), None:
                # Clients encode each turn alone, which gives each the tokenizer's BOS.
                repeats_bos = continues and ids[:1] == self._tokenizer.encode("")[:1]
                return ids[1:] if repeats_bos else ids
            case None, None, list(rows):
                return [0] * len(rows)
        raise RequestError("Give exactly one of text, input_ids and input_embeds.", param="prompt")

    async def _plan_one(self, request: GenerationRequest) -> tuple[Plan, OnSuccess | None]:
        params = request.session
        if params is None:
            prompt = await self.own_tokens(request)
            return plan_request(request, prompt, self._info, self._defaults), None
        if request.sampling.n > 1 or request.input_embeds is not None:
            raise RequestError("A session takes neither n above 1 nor input_embeds.", param="session_params")
        session = self._sessions.find(params.id)
        parent, history = session.history(params)
        prompt = history + await self.own_tokens(request, continues=bool(history))
        plan = plan_request(request, prompt, self._info, self._defaults)
        return plan, lambda rid, reply: session.record(rid, parent, params.replace, prompt, reply)

    def _note_route(self, request: GenerationRequest, submit: Submit) -> None:
        count = self._config.dp_size
        replica = request.routed_dp_rank if count > 1 else None  # a router's numbering may span servers
        if replica is not None and not 0 <= replica < count:
            message = f"routed_dp_rank must be from 0 to {count - 1}, since dp_size is {count}."
            raise RequestError(message, param="routed_dp_rank")
        submit.replica, submit.session = replica, request.session.id if request.session else None

    async def _refuse_oversize(self, text: str) -> None:
        """Refuses a huge text for the price of tokenizing its start."""
        length = _PROBE_CHARACTERS
        while length < len(text) <= limits.MAX_TEXT_CHARACTERS:
            count = len(await self.encode(text[:length], False)) - 64  # the cut may have split a token
            if count > self._info.max_sequence_tokens:
                raise prompt_too_long(f"more than {count}", self._info)
            length *= 4
