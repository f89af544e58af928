"""Checks that a saved reply is the one that this model gives: one prefill, and no decoding."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from tokenloom._frontend.chat import Chat, Reply
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.receipts.image_files import find_images
from tokenloom._frontend.receipts.receipt import VERSION, Receipt, logprobs_digest
from tokenloom._frontend.receipts.saved_replies import SavedReply
from tokenloom._frontend.replies.reply_builder import ReplyBuilder
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.options import check_options
from tokenloom._frontend.requests.thinking import thinking_budget
from tokenloom._frontend.requests.validation import Plan, plan_request, prompt_too_long
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Audit, Delta, GenerationRequest, SamplingParams
from tokenloom._protocol.images import ImageInput
from tokenloom._protocol.sampling import SAMPLER_OPTIONS
from tokenloom._protocol.worker import Finish, LogprobOptions, Output, Sampling, TokenLogprob

Difference = Literal["fingerprint", "token", "ending", "logprobs", "text", "receipt"]

_Struct = TypeVar("_Struct", bound=msgspec.Struct)

_AT_ONCE = 32  # enough to fill each step, and too few for their images to be refused
_MAX_MARKER_BYTES = 256  # of a thought's markers, whose spellings cost the square of their length


@dataclass(frozen=True, slots=True)
class Verdict:
    """What an audit found about one reply. It is true if the reply has passed."""

    differs: Difference | None = None
    """The first thing that differs. With "receipt", the reply contradicts its own receipt."""
    message: str = "The reply is this model's."
    position: int | None = None
    """Of the first token that differs, counted from 0 in the reply."""

    @property
    def passed(self) -> bool:
        return self.differs is None

    def __bool__(self) -> bool:
        return self.passed


class Auditor:
    def __init__(self, frontend: Frontend, chat: Chat) -> None:
        self._frontend = frontend
        self._chat = chat
        self._slots = asyncio.Semaphore(min(_AT_ONCE, frontend.config.max_queued_requests or _AT_ONCE))

    async def check(
        self, replies: Sequence[SavedReply], images: Iterable[Any] = ()
    ) -> list[Verdict | RequestError]:
        """For each reply, a verdict or the reason why there is none. `find_images` describes `images`."""
        self._frontend.require_generation()
        receipts = [_read(reply.receipt) for reply in replies]
        wanted = {image.sha256 for each in receipts if isinstance(each, Receipt) for image in each.images}
        found = await asyncio.to_thread(find_images, images, wanted)

        async def check_one(reply: SavedReply, receipt: Receipt | RequestError) -> Verdict | RequestError:
            if isinstance(receipt, RequestError):
                return receipt
            try:
                async with self._slots:
                    return await self._check(reply, receipt, found)
            except RequestError as error:
                return error

        return await asyncio.gather(*map(check_one, replies, receipts))

    async def _check(self, reply: SavedReply, receipt: Receipt, images: dict[str, Any]) -> Verdict:
        frontend = self._frontend
        names = {adapter.digest: name for name, adapter in frontend.adapters.loaded.items()}
        adapter = names.get(receipt.adapter or "")
        ours = frontend.receipts.fingerprint(frontend.control.weights.identity, adapter and receipt.adapter)
        lacks_adapter = bool(receipt.adapter and not adapter)
        if ours != receipt.fingerprint or receipt.earlier_fingerprints or lacks_adapter:
            return _other_fingerprint(receipt, ours, lacks_adapter)

        plan, audit = self._plan(receipt)
        picks: Sequence[TokenLogprob] = []
        finish = None
        if receipt.token_ids:
            inputs = _image_inputs(receipt, images)
            request = replace(plan.request, images=inputs, lora_path=adapter, audit=audit)
            [result] = await (await frontend.generate([request])).results()
            if result.finish is None or result.finish.type == "abort":
                raise RequestError("The audit was aborted.", 409)
            if result.fingerprint != ours:
                raise RequestError("The weights were replaced during the audit.", 409)
            picks, finish = result.prompt_logprobs or [], result.finish
        for position, (pick, token) in enumerate(zip(picks, receipt.token_ids, strict=False)):
            if pick.token != token:
                theirs, own = self._named(token), self._named(pick.token)
                return Verdict("token", f"Token {position} is {theirs}, but the model picks {own}.", position)
        return self._compare(reply, receipt, self._replay(plan, picks, finish), picks)

    def _plan(self, receipt: Receipt) -> tuple[Plan, Audit]:
        """A receipt may come from anyone, so it is checked as a request would be."""
        info, settings = self._frontend.info, receipt.settings
        counters = {"seed": receipt.seed % 2**64, "sample_index": receipt.sample_index}
        if not 0 <= receipt.sample_index < limits.MAX_SAMPLES:
            raise RequestError("The receipt is damaged: its sample index is out of range.")
        sampling = self._sampling(settings.sampling | counters)
        if (length := len(receipt.prompt_ids) + len(receipt.token_ids)) > info.max_sequence_tokens:
            raise prompt_too_long(f"with its reply {length}", info)
        params = SamplingParams(
            **{name: getattr(sampling, name) for name in SAMPLER_OPTIONS},
            sampling_seed=receipt.seed,
            max_new_tokens=settings.max_new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            stop=settings.stop,
            stop_token_ids=settings.stop_token_ids,
            ignore_eos=True,
            no_stop_trim=settings.no_stop_trim,
            skip_special_tokens=settings.skip_special_tokens,
        )
        request = GenerationRequest(
            input_ids=receipt.prompt_ids, sampling=params, logit_processor=sampling.logit_processor
        )
        tokens = [token if self._is_token(token) else 0 for token in receipt.token_ids]
        logprobs = _decoded(settings.logprobs | {"top": 0, "token_ids": []}, LogprobOptions)
        plan = plan_request(request, receipt.prompt_ids, check_options(request, info, Defaults()), info)
        checked = replace(  # a worker trusts its options, so it gets them as the checks have clamped them
            plan.submit.sampling,
            sample_index=sampling.sample_index,
            grammar=sampling.grammar,
            thinking=sampling.thinking,
        )
        return plan, Audit(tokens, checked, logprobs)

    def _sampling(self, fields: dict[str, Any]) -> Sampling:
        if isinstance(fields.get("thinking"), dict):
            fields["thinking"] = fields["thinking"] | {"spellings": {}}
        sampling = _decoded(fields, Sampling)
        if (budget := sampling.thinking) is not None:
            markers = budget.opener.decode(errors="replace"), budget.closer.decode(errors="replace")
            has_markers = all(each.strip() and len(each.encode()) <= _MAX_MARKER_BYTES for each in markers)
            if not (has_markers and budget.closing and all(map(self._is_token, budget.closing))):
                raise RequestError("The receipt is damaged: its thinking budget cannot close a thought.")
            model = self._frontend.tokenizer, self._frontend.info.vocab_size
            ours = thinking_budget(*model, budget.tokens, *markers, is_open=budget.is_open)
            sampling.thinking = replace(ours, closing=budget.closing)
        return sampling

    def _replay(self, plan: Plan, picks: Sequence[TokenLogprob], finish: Finish | None) -> Delta:
        """The reply that a caller would have got, had the worker sent these tokens."""
        limit = plan.request.sampling.max_new_tokens
        tokens = [pick.token for pick in picks[:limit]]
        if finish is None or finish.type != "stop" or len(picks) > len(tokens):
            finish = Finish("length" if len(tokens) == limit else "abort")
        builder = ReplyBuilder(plan, 0, "", self._frontend.tokenizer, self._frontend.info.hidden_size)
        return builder.advance(Output(0, tokens, finish=finish), "")

    def _compare(
        self, reply: SavedReply, receipt: Receipt, ours: Delta, picks: Sequence[TokenLogprob]
    ) -> Verdict:
        count = len(ours.tokens)
        if count < len(receipt.token_ids):
            message = (
                f"Token {count} is {self._named(receipt.token_ids[count])}, but the reply ends before it."
            )
            return Verdict("token", message, count)
        assert ours.finish is not None
        if ours.finish.type != receipt.finish_reason:
            ending = "go on" if ours.finish.type == "abort" else f"end by {ours.finish.type!r}"
            message = f"After {count} tokens it ends by {receipt.finish_reason!r:.40}, but would {ending}."
            return Verdict("ending", message, count)
        logprobs = [pick.logprob for pick in picks]
        if logprobs_digest(logprobs) != receipt.logprobs_sha256:
            return Verdict(
                "logprobs", "The tokens are the model's picks, but their logprobs have another digest."
            )
        if (verdict := self._contradiction(reply, receipt)) is not None:
            return verdict
        if reply.logprobs and count and reply.logprobs[-count:] != logprobs:
            return Verdict("logprobs", "The logprobs that the reply shows are not its tokens'.")
        return self._compare_text(reply, receipt, ours.text)

    def _contradiction(self, reply: SavedReply, receipt: Receipt) -> Verdict | None:
        if reply.token_ids not in (None, receipt.token_ids):
            position = _first_difference(reply.token_ids or [], receipt.token_ids)
            return Verdict("token", f"Token {position} of the reply is not the model's pick.", position)
        if reply.fingerprint not in (None, receipt.fingerprint):
            return _other_fingerprint(replace(receipt, fingerprint=reply.fingerprint), receipt.fingerprint)
        for name in ("seed", "prompt_ids", "finish_reason"):
            if getattr(reply, name) not in (None, "tool_calls", getattr(receipt, name)):
                return Verdict("receipt", f"The reply's {name} is not that of its receipt.")
        return None

    def _compare_text(self, reply: SavedReply, receipt: Receipt, text: str) -> Verdict:
        if reply.text is None:
            return Verdict(message="The receipt's tokens are this model's. No text came with it.")
        settings, said = receipt.settings, reply.text
        ours = Reply(text) if settings.reading is None else self._divided(text, settings.reading)
        if reply.may_echo and said != text:
            decode = self._frontend.tokenizer.decode
            echoes = [
                decode(receipt.prompt_ids[first:], skips) for first in (0, 1) for skips in (True, False)
            ]
            said = text if said in [echo + text for echo in echoes] else said
        for part, theirs, own in ("reasoning", reply.reasoning, ours.reasoning), ("text", said, ours.content):
            if theirs is not None and theirs != own:
                at = _first_difference(theirs, own)
                quotes = f"{theirs[at : at + 30]!r} where its tokens say {own[at : at + 30]!r}"
                return Verdict("text", f"From character {at}, the {part} has {quotes}.")
        calls = [(call.name, _parsed(call.arguments)) for call in ours.tool_calls]
        if (
            reply.calls is not None
            and [(name, _parsed(arguments)) for name, arguments in reply.calls] != calls
        ):
            return Verdict("text", "The tool calls are not those that the tokens make.")
        return Verdict()

    def _divided(self, text: str, reading: dict[str, Any]) -> Reply:
        try:
            return self._chat.parser_for(reading).feed(text, final=True)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The receipt is damaged: its tools cannot be read ({error}).") from None

    def _is_token(self, token: int) -> bool:
        return 0 <= token < self._frontend.info.vocab_size

    def _named(self, token: int) -> str:
        return (
            f"{token} {self._frontend.tokenizer.token_text(token)!r}" if self._is_token(token) else str(token)
        )


def _read(fields: dict[str, Any] | None) -> Receipt | RequestError:
    if fields is None:
        return RequestError("The reply has no receipt: ask for one with return_receipt.")
    if (version := fields.get("version")) != VERSION:
        return RequestError(f"The receipt has version {version!r:.20}, and this release reads {VERSION}.")
    try:
        msgspec.json.encode(fields)  # which refuses lone surrogates
        return msgspec.convert(fields, Receipt)
    except (msgspec.MsgspecError, OverflowError, RecursionError, UnicodeError) as error:
        return RequestError(f"The receipt is damaged: {error}.")


def _decoded(fields: dict[str, Any], kind: type[_Struct]) -> _Struct:
    if unknown := fields.keys() - set(kind.__struct_fields__):
        raise RequestError(f"The receipt has the setting {min(unknown)!r:.80}, which this release lacks.")
    try:
        return msgspec.json.decode(msgspec.json.encode(fields), type=kind)
    except (msgspec.MsgspecError, OverflowError, RecursionError, TypeError, UnicodeError) as error:
        raise RequestError(f"The receipt is damaged: {error}.") from None


def _other_fingerprint(receipt: Receipt, ours: str, lacks_adapter: bool = False) -> Verdict:
    theirs = receipt.fingerprint.encode(errors="replace").decode()
    cause = "The weights, config, precision, KV format or numerics differ."
    if lacks_adapter:
        return Verdict(
            "fingerprint", f"The reply had the adapter {receipt.adapter:.64}, which is not loaded."
        )
    if theirs == ours:
        theirs, cause = receipt.earlier_fingerprints[0], "The weights were replaced during the reply."
    return Verdict("fingerprint", f"The fingerprint is {theirs:.80}, but this model's is {ours}. {cause}")


def _image_inputs(receipt: Receipt, images: dict[str, Any]) -> list[ImageInput]:
    for image in receipt.images:
        if image.sha256 not in images:
            raise RequestError(f"The image with SHA-256 {image.sha256:.64} is not among the images given.")
    return [ImageInput(images[image.sha256], image.low_detail) for image in receipt.images]


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)


def _parsed(arguments: Any) -> Any:
    """Some APIs give a call's arguments as JSON, and others as its text."""
    try:
        return limits.load_shallow(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
