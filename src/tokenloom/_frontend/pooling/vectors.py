"""Embeddings and class logits. Each input is a request like any other, with a vector in place of a reply."""

import asyncio
import sys
from array import array
from functools import partial

import msgspec

from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.pooling.inputs import Input, InputReader
from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, GenerationRequest, SamplingParams
from tokenloom._protocol.pooling import PoolerInfo, Task

# A call is sent in slices: the worker computes while later ones are tokenized, and others get their turns.
_SLICE_INPUTS = 64
_SLICES_AT_ONCE = 3
_INLINE_SIZE = 1024  # characters that take less time to tokenize than to hand to a thread
_BYTES_PER_CHARACTER = 200  # while it is tokenized
_MOST_BYTES = 256 << 20  # since only a sample of a huge text is

_NO_REPLY = SamplingParams(max_new_tokens=0, temperature=0, ignore_eos=True, sampling_seed=0)


class PoolingCall(msgspec.Struct, kw_only=True):
    inputs: list[Input]
    task: Task | None = None  # None takes either
    truncate: bool = False
    max_tokens: int | None = None  # of each input, if fewer than the model takes
    dimensions: int | None = None
    prompt_name: str | None = None
    rids: list[str] | None = None
    priority: int = 0
    lora_path: str | None = None
    routed_dp_rank: int | None = None


def require_pooler(frontend: Frontend, task: Task | None) -> PoolerInfo:
    info = frontend.info.pooler
    if info is None and task == "classify":
        raise RequestError("This model generates text; only a ...ForSequenceClassification model classifies.")
    if info is None:
        raise RequestError("This model generates text; start it with --is-embedding to get embeddings.")
    if task == "embed" and info.task == "classify":
        raise RequestError("This model is a classifier, so it gives class scores and no embeddings.")
    if task == "classify" and info.task == "embed":
        raise RequestError("This model is an embedding model, so it gives no class or relevance scores.")
    return info


async def pool(frontend: Frontend, call: PoolingCall) -> list[Delta]:
    """Each input's result, in order, or a `RequestError` for all. Cancelling aborts the work."""
    reader = _reader(frontend, call)
    frontend.health.require_open()
    results: list[Delta] = []
    for first in range(0, len(call.inputs), limits.MAX_REPLIES):  # which bounds the tokens held
        results += await _pool_part(
            frontend, call, reader, range(len(call.inputs))[first:][: limits.MAX_REPLIES]
        )
    return results


def require_finished(results: list[Delta]) -> list[Delta]:
    """Unlike a reply, an aborted vector or score has no part to return."""
    if any(result.finish and result.finish.type == "abort" for result in results):
        raise RequestError("The request was aborted before it had a result.", 409)
    return results


def floats(result: Delta) -> list[float]:
    values = array("f", result.embedding or b"")
    if sys.byteorder == "big":
        values.byteswap()
    return values.tolist()


def _reader(frontend: Frontend, call: PoolingCall) -> InputReader:
    info = require_pooler(frontend, call.task)
    if call.dimensions is not None and info.task != "embed":
        raise RequestError("dimensions applies to embeddings, and not to class scores.", param="dimensions")
    if call.dimensions is not None and not 1 <= call.dimensions <= info.size:
        raise RequestError(
            f"dimensions must be from 1 to {info.size}, not {call.dimensions}.", param="dimensions"
        )
    prompt = info.default_prompt
    if call.prompt_name is not None:
        if call.prompt_name not in info.prompts:
            known = ", ".join(info.prompts) or "none"
            message = f"The model has no prompt named {call.prompt_name[:80]!r} (it has: {known})."
            raise RequestError(message, param="prompt_name")
        if any(isinstance(one, list) for one in call.inputs):
            raise RequestError("prompt_name applies to text, and not to token ids.", param="prompt_name")
        prompt = info.prompts[call.prompt_name]
    limit, dimensions = frontend.info.max_sequence_tokens, call.dimensions or info.default_dimensions
    limit = min(limit, call.max_tokens or limit)
    return InputReader(frontend.tokenizer, info, limit, prompt, call.truncate, dimensions)


async def _pool_part(frontend: Frontend, call: PoolingCall, reader: InputReader, part: range) -> list[Delta]:
    slots = asyncio.Semaphore(_SLICES_AT_ONCE)
    failures: list[RequestError] = []

    async def run(requests: list[GenerationRequest]) -> list[Delta]:
        async with slots:
            if failures:
                raise failures[0]
            try:
                reply_stream = await frontend.generate(requests, accepted=True)
                return require_finished(await reply_stream.results())
            except RequestError as error:
                failures.append(error)
                raise

    # An abort by rid, and a limit on the queue, must meet the whole call at once.
    is_whole = call.rids is not None or frontend.config.max_queued_requests is not None
    size = len(part) if is_whole else _SLICE_INPUTS
    tasks: list[asyncio.Task[list[Delta]]] = []
    try:
        for first in part[::size]:
            inputs = call.inputs[first : min(first + size, part.stop)]
            if _size(inputs) <= _INLINE_SIZE:
                read = reader.read(inputs, first)
            else:
                memory = min(_BYTES_PER_CHARACTER * _size(inputs), _MOST_BYTES)
                read = await frontend.offload(memory, "its inputs", partial(reader.read, inputs, first))
            requests = [
                GenerationRequest(
                    input_ids=ids,
                    pooling=pooling,
                    sampling=_NO_REPLY,
                    rid=call.rids[index] if call.rids else None,
                    priority=call.priority,
                    lora_path=call.lora_path,
                    routed_dp_rank=call.routed_dp_rank,
                )
                for index, (ids, pooling) in enumerate(read, first)
            ]
            tasks.append(asyncio.create_task(run(requests)))
        return [result for results in await asyncio.gather(*tasks) for result in results]
    finally:
        await _end(tasks)


async def _end(tasks: list[asyncio.Task[list[Delta]]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    tasks.clear()  # or an error would be in a cycle with its traceback, and keep the call's memory


def _size(inputs: list[Input]) -> int:
    return sum(len(one[0]) + len(one[1]) if isinstance(one, tuple) else len(one) for one in inputs)
