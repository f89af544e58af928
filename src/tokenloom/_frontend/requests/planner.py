"""Turns a call's requests into plans: tokenizes each prompt, adds its session's history, and validates."""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.callers import Caller, current_caller
from tokenloom._frontend.gil import uninterruptible
from tokenloom._frontend.offload import Turn, offload, offload_within
from tokenloom._frontend.requests import costs, limits, options
from tokenloom._frontend.requests.budget import Account
from tokenloom._frontend.requests.checks import check_token_ids, check_unicode
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.options import CheckedOptions
from tokenloom._frontend.requests.sessions import Sessions
from tokenloom._frontend.requests.validation import Plan, check_totals, plan_request, prompt_too_long
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.prediction import Prediction, text_or_tokens
from tokenloom._protocol.worker import Ready, Submit

_INLINE_CHARACTERS = 8192  # a few milliseconds of tokenizing; more would stall the streams
_INLINE_TOKENS = 128 << 10
_PROBE_CHARACTERS = 256 << 10  # a longer prompt is sampled before it is tokenized whole
_PREDICTED_CHARACTERS_PER_TOKEN, _PREDICTED_CHARACTERS = 16, 1 << 20

OnSuccess = Callable[[str, list[int]], None]  # is given the rid and the reply's tokens


class Planner:
    """It starts nothing, so a refusal leaves nothing to undo."""

    def __init__(
        self,
        config: EngineConfig,
        info: Ready,
        tokenizer: Tokenizer,
        defaults: Defaults,
        sessions: Mapping[Caller, Sessions],
    ) -> None:
        self._config = config
        self._info = info
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._sessions = sessions

    async def plan(
        self, requests: list[GenerationRequest], account: Account, unlimited: bool
    ) -> list[tuple[Plan, OnSuccess | None]]:
        """Adds the prompts and options to the account, as it makes them."""
        reply_count = sum(max(request.sampling.n, 1) for request in requests)
        if not requests:
            raise RequestError("The batch holds no prompt.", param="prompt")
        if len(requests) > 1 and reply_count > limits.MAX_REPLIES and not unlimited:
            raise RequestError(
                f"The batch asks for {reply_count} replies; the limit is {limits.MAX_REPLIES}."
            )
        plans: list[tuple[Plan, OnSuccess | None]] = []
        checked: dict[tuple[int, ...], CheckedOptions] = {}
        turn = Turn()
        for index, given in enumerate(requests):
            if turn.is_over:
                await turn.give_way()
            request = self._defaults.fill(given)
            try:
                if (key := options.identity(given)) not in checked:
                    checked[key] = await self._check_options(request, account)
                plans.append(await self._plan_one(request, checked[key], account))
                self._note_route(request, plans[-1][0].submit)
            except RequestError as error:
                if len(requests) > 1 and error.param is not None and given.pooling is None:
                    error.args = (f"Prompt {index}: {error}",)
                raise
        check_totals([plan for plan, _ in plans], self._info)
        return plans

    async def encode(self, text: str, add_special_tokens: bool, account: Account) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self._tokenizer.encode(text, add_special_tokens)
        if len(text) > limits.MAX_TEXT_CHARACTERS:
            message = f"The text has {len(text)} characters; the limit is {limits.MAX_TEXT_CHARACTERS}."
            raise RequestError(message, param="prompt")
        work = partial(self._encode_long, text, add_special_tokens)
        return await offload_within(account, costs.tokenizing(text), "the tokenizing of its text", work)

    async def own_tokens(
        self, request: GenerationRequest, account: Account, continues: bool = False
    ) -> list[int]:
        """The request's own tokens. If it `continues` a session's history, they lack a BOS."""
        match request.text, request.input_ids, request.input_embeds:
            case str(text), None, None:
                await self._refuse_oversize(text, account)
                return await self.encode(text, request.add_special_tokens and not continues, account)
            case None, list(ids), None:
                # Clients encode each turn alone, which gives each the tokenizer's BOS.
                repeats_bos = continues and ids[:1] == self._tokenizer.encode("")[:1]
                return ids[1:] if repeats_bos else ids
            case None, None, list(rows):
                return [0] * len(rows)
        raise RequestError("Give exactly one of text, input_ids and input_embeds.", param="prompt")

    def _encode_long(self, text: str, add_special_tokens: bool) -> list[int]:
        """Listing millions of ids keeps the GIL, and so does freeing the encoding."""
        encodings = self._tokenizer.encode_batch([text], add_special_tokens)
        ids: list[int] = uninterruptible(lambda: encodings[0].ids)
        uninterruptible(encodings.clear)
        return ids

    async def _check_options(self, request: GenerationRequest, account: Account) -> CheckedOptions:
        check = partial(options.check_options, request, self._info, self._defaults)
        checked = await offload(check) if options.are_large(request.sampling) else check()
        if request.sampling.prediction is not None:
            checked.prediction = await self._predicted_tokens(request.sampling.prediction, account)
        await account.add(costs.shared_options(checked), "its options")
        return checked

    async def _predicted_tokens(self, prediction: Prediction, account: Account) -> list[int]:
        """It cannot change a reply, so a long one is cut and not refused."""
        given, most = text_or_tokens(prediction), self._info.max_sequence_tokens
        if isinstance(given, str):
            text = given[: min(_PREDICTED_CHARACTERS_PER_TOKEN * most, _PREDICTED_CHARACTERS)]
            check_unicode(text, "prediction")
            given = await self.encode(text, False, account)
        tokens = given[:most]
        check_token_ids(tokens, "prediction", self._info)
        return tokens

    async def _plan_one(
        self, request: GenerationRequest, checked: CheckedOptions, account: Account
    ) -> tuple[Plan, OnSuccess | None]:
        on_success: OnSuccess | None = None
        if (params := request.session) is None:
            prompt = await self.own_tokens(request, account)
        else:
            if request.sampling.n > 1 or request.input_embeds is not None:
                message = "A session takes neither n above 1 nor input_embeds."
                raise RequestError(message, param="session_params")
            session = self._sessions[current_caller()].find(params.id)
            parent, history = session.history(params)
            prompt = history + await self.own_tokens(request, account, continues=bool(history))
            on_success = partial(session.record, parent=parent, replace=params.replace, prompt=prompt)
        make = partial(plan_request, request, prompt, checked, self._info)
        plan = (
            make() if request.input_embeds is None and len(prompt) <= _INLINE_TOKENS else await offload(make)
        )
        submit = plan.submit
        if self._config.tempered_logprobs and submit.logprobs is not None and submit.sampling.temperature > 0:
            submit.logprobs = replace(submit.logprobs, tempered=True)
        if prompt is not request.input_ids:  # which came with the body
            await account.add(costs.ID_BYTES * len(prompt), "its prompts")
        return plan, on_success

    def _note_route(self, request: GenerationRequest, submit: Submit) -> None:
        count = self._config.dp_size
        replica = request.routed_dp_rank if count > 1 else None  # a router's numbering may span servers
        if replica is not None and not 0 <= replica < count:
            message = f"routed_dp_rank must be from 0 to {count - 1}, since dp_size is {count}."
            raise RequestError(message, param="routed_dp_rank")
        submit.replica, submit.session = replica, request.session.id if request.session else None

    async def _refuse_oversize(self, text: str, account: Account) -> None:
        """Refuses a huge text for the price of tokenizing its start."""
        length = _PROBE_CHARACTERS
        while length < len(text) <= limits.MAX_TEXT_CHARACTERS:
            count = (
                len(await self.encode(text[:length], False, account)) - 64
            )  # the cut may have split a token
            if count > self._info.max_sequence_tokens:
                raise prompt_too_long(f"more than {count}", self._info)
            length *= 4
