"""Class probabilities, relevance scores, and the probabilities of label tokens.

Results are worked out in doubles and rounded to float32, which hides the last bit of a machine's `exp`.
"""

import asyncio
import math
from array import array
from collections.abc import Iterable

import msgspec

from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.offload import Turn
from tokenloom._frontend.pooling.inputs import Input, input_too_long
from tokenloom._frontend.pooling.judging import Judge, judge_of
from tokenloom._frontend.pooling.vectors import PoolingCall, floats, pool, require_finished, require_pooler
from tokenloom._frontend.requests import costs, limits
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, GenerationRequest, SamplingParams
from tokenloom._protocol.worker import LogprobOptions

_INLINE_SIZE = 100_000  # characters or ids that are copied in less time than a thread takes
_ONE_TOKEN = SamplingParams(max_new_tokens=1, temperature=0, ignore_eos=True, sampling_seed=0)


class LabelQuery(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    query: str | list[int]
    items: list[str | list[int]]
    label_token_ids: list[int]
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = 1.0
    priority: int = 0
    lora_path: str | None = None
    routed_dp_rank: int | None = None


def probabilities(frontend: Frontend, result: Delta) -> list[float]:
    return _activate(floats(result), require_pooler(frontend, "classify").probabilities)


async def relevance(
    frontend: Frontend, query: str, documents: list[str], options: PoolingCall, instruct: str | None = None
) -> list[tuple[float, Delta]]:
    """A reranker's score for each document, in order. `options` lacks only its inputs."""
    if judge := judge_of(frontend):
        instruction = judge.instruction(instruct, options.prompt_name)
        check_repeats(query + (instruction or ""), len(documents))
        prompts = await _judge_prompts(frontend, judge, instruction, query, documents, options)
        return await _judged(frontend, judge, prompts, options)
    if frontend.info.pooler is None:
        raise RequestError(
            "This model generates text; only a ...ForSequenceClassification model, one that ends in a "
            "LogitScore module, or one named Qwen3-Reranker reranks."
        )
    info = require_pooler(frontend, "classify")
    if instruct:
        raise RequestError("instruct is not supported by a cross-encoder.", param="instruct")
    if info.size != 1:
        raise RequestError(f"Reranking needs a cross-encoder with one label, and this model has {info.size}.")
    check_repeats(query, len(documents))
    call = msgspec.structs.replace(options, inputs=[(query, document) for document in documents])
    return [(_activate(floats(result), info.relevance)[0], result) for result in await pool(frontend, call)]


async def label_scores(frontend: Frontend, given: LabelQuery) -> list[tuple[list[float], Delta]]:
    """For each item, how likely each label is to be the token after the query and the item."""
    frontend.require_generation()
    if not 0 < len(given.label_token_ids) <= limits.MAX_LOGPROB_TOKEN_IDS:
        message = f"label_token_ids must hold 1 to {limits.MAX_LOGPROB_TOKEN_IDS} ids."
        raise RequestError(message, param="label_token_ids")
    for label in given.label_token_ids:
        if not 0 <= label < frontend.info.vocab_size:
            message = f"Token id {label} in label_token_ids is outside the vocabulary."
            raise RequestError(message, param="label_token_ids")
    if not 0 < given.temperature < math.inf:
        raise RequestError(f"temperature must be above 0, not {given.temperature}.", param="temperature")
    if given.temperature != 1 and not given.apply_softmax:
        raise RequestError("temperature applies only with apply_softmax.", param="temperature")
    check_repeats(given.query, len(given.items))

    def write_requests() -> list[GenerationRequest]:
        return [_label_request(given, item) for item in given.items]

    size = len(given.query) * len(given.items)
    # What ids will cost as prompts is known, so too many are refused before they are copied.
    each = 8 if isinstance(given.query, str) else costs.PROMPT_TOKEN_BYTES
    is_small = size <= _INLINE_SIZE
    requests = (
        write_requests() if is_small else await frontend.offload(each * size, "its items", write_requests)
    )
    results = require_finished(await (await frontend.generate(requests)).results())
    scores, turn = [], Turn()
    for result in results:
        if turn.is_over:
            await turn.give_way()
        logprobs = _label_logprobs(result)
        if given.apply_softmax:
            scores.append(_softmax(logprobs, given.temperature))
        else:
            scores.append(_rounded(map(math.exp, logprobs)))
    return list(zip(scores, results, strict=True))


async def _judge_prompts(
    frontend: Frontend,
    judge: Judge,
    instruction: str | None,
    query: str,
    documents: list[str],
    options: PoolingCall,
) -> list[list[int]]:
    limit = frontend.info.max_sequence_tokens - (judge.answers is not None)  # the answer takes a position
    limit = min(limit, options.max_tokens or limit)
    ending = await frontend.encode(await asyncio.to_thread(judge.ending, instruction, query), False)
    prompts = []
    for index, document in enumerate(documents):
        ids = await frontend.encode(await asyncio.to_thread(judge.write, instruction, query, document), False)
        if len(ids) > limit and not (options.truncate and limit > len(ending)):
            raise input_too_long(index, len(ids), limit)
        prompts.append(ids if len(ids) <= limit else ids[: limit - len(ending)] + ending)
    return prompts


async def _judged(
    frontend: Frontend, judge: Judge, prompts: list[list[int]], options: PoolingCall
) -> list[tuple[float, Delta]]:
    if judge.answers is None:
        call = msgspec.structs.replace(options, inputs=list[Input](prompts))
        return [(_softmax(floats(result))[0], result) for result in await pool(frontend, call)]
    requests = [
        GenerationRequest(
            input_ids=ids,
            sampling=_ONE_TOKEN,
            logprobs=LogprobOptions(token_ids=judge.answers),
            rid=options.rids[index] if options.rids else None,
            priority=options.priority,
            lora_path=options.lora_path,
            routed_dp_rank=options.routed_dp_rank,
        )
        for index, ids in enumerate(prompts)
    ]
    scored = []
    for first in range(0, len(requests), limits.MAX_REPLIES):
        replies = await frontend.generate(requests[first : first + limits.MAX_REPLIES], accepted=first > 0)
        for result in require_finished(await replies.results()):
            yes, no = _label_logprobs(result)
            scored.append((_rounded([yes - no])[0] if judge.gives_logit else _softmax([yes, no])[0], result))
    return scored


def _label_logprobs(result: Delta) -> list[float]:
    assert result.logprobs
    return [logprob for logprob, _ in result.logprobs[0].chosen]


def _label_request(given: LabelQuery, item: str | list[int]) -> GenerationRequest:
    request = GenerationRequest(
        sampling=_ONE_TOKEN,
        logprobs=LogprobOptions(token_ids=given.label_token_ids),
        priority=given.priority,
        lora_path=given.lora_path,
        routed_dp_rank=given.routed_dp_rank,
    )
    first, second = (item, given.query) if given.item_first else (given.query, item)
    if isinstance(first, str) and isinstance(second, str):
        request.text = first + second
    elif isinstance(first, list) and isinstance(second, list):
        request.input_ids = first + second
    else:
        raise RequestError("query and items must all be text or all be token ids.", param="items")
    return request


def check_repeats(shared: str | list[int], count: int, param: str = "query") -> None:
    if len(shared) * count > limits.MAX_REPEATED_QUERY:
        raise RequestError(
            f"The {param}'s length, {len(shared)}, times the {count} inputs that it goes with "
            f"is above the limit of {limits.MAX_REPEATED_QUERY}.",
            param=param,
        )


def _activate(logits: list[float], function: str) -> list[float]:
    if function == "sigmoid":
        return [_softmax([logit, 0.0])[0] for logit in logits]
    return _softmax(logits) if function == "softmax" else logits


def _softmax(logits: list[float], temperature: float = 1.0) -> list[float]:
    highest = max(logits)
    weights = [math.exp((logit - highest) / temperature) for logit in logits]
    total = math.fsum(weights)
    return _rounded(weight / total for weight in weights)


def _rounded(values: Iterable[float]) -> list[float]:
    return array("f", values).tolist()
