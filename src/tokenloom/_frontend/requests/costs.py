"""What each part of a call takes, in bytes, in the serving process and a worker together.

`benchmarks/corners.py` compares these estimates with the memory that is really used.
"""

import string
from typing import NamedTuple

from tokenloom._frontend.requests.limits import JsonCounts
from tokenloom._frontend.requests.options import CheckedOptions
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.worker import Ready

SMALL_BODY_FACTOR = 16
ANSWER_TEXT_FACTOR = 8  # as a string, and then as JSON on its way out
ID_BYTES = 40  # an integer and its place in a list
PROMPT_TOKEN_BYTES = ID_BYTES + 10  # in the worker, and on its way there
PIXEL_BYTES = 8  # a picture as it was decoded, and one copy

_REPLY_BYTES = 8 << 10
_GRAMMAR_STATE_BYTES = 64 << 10
_OBJECT_BYTES = 150  # a small container or struct, or an entry of a dict or a set
_TOKEN_BYTES = 160  # its id in several lists, and its text
_PAIR_BYTES, _BUILT_PAIR_BYTES = 12, 400  # a logprob and its token: packed, or as objects and their encoding
_FLOAT_BYTES, _BUILT_FLOAT_BYTES = 8, 80
_USUAL_KEPT_TOKENS = 256  # what top-p leaves, where no top-k bounds it

TOKENS_AT_A_TIME = 256
"""Most replies end long before their limit, so they are given room for so many tokens, and then more."""

_LETTERS = string.ascii_letters.encode() + bytes(range(128, 256))


def decoded_body(data: bytes, counts: JsonCounts) -> int:
    character = 1 if data.isascii() and b"\\u" not in data else 4
    containers = 2 * _OBJECT_BYTES * counts.brackets  # as they are decoded, and then typed
    return 2 * character * len(data) + containers + 64 * (counts.strings + counts.commas)


def tokenizing(text: str) -> int:
    """The tokenizer keeps offsets for each byte and more for each word, which any sign or digit may begin."""
    data = text.encode(errors="replace")
    spaces = data.count(b" ")
    return 110 * len(data) + 100 * spaces + 260 * (len(data.translate(None, _LETTERS)) - spaces)


def decoding(id_count: int, text_bytes: int) -> int:
    return 100 * id_count + 6 * text_bytes


def shared_options(options: CheckedOptions) -> int:
    """The replies that have them hold one copy."""
    sampling = options.sampling
    entries = len(sampling.logit_bias or ()) + len(options.stop_token_ids) + len(options.prediction or ())
    grammar = 4 * len(sampling.grammar.text) if sampling.grammar else 0
    return 2 * _OBJECT_BYTES * (entries + sum(map(len, options.stop_strings))) + grammar


class PlanCost(NamedTuple):
    """Beside the prompt's ids in the serving process, and `shared_options`."""

    at_start: int  # of all the replies, with their first `paid_tokens`
    paid_tokens: int
    each_token: int  # of one reply


def of_plan(plan: Plan, info: Ready, builds_replies_whole: bool) -> PlanCost:
    submit, params = plan.submit, plan.request.sampling
    pair, number = (
        (_BUILT_PAIR_BYTES, _BUILT_FLOAT_BYTES) if builds_replies_whole else (_PAIR_BYTES, _FLOAT_BYTES)
    )
    reported = positions = 0  # bytes for each position, and the prompt's positions
    if (logprobs := submit.logprobs) is not None:
        reported = _OBJECT_BYTES + pair * (1 + logprobs.top + len(logprobs.token_ids))
        if logprobs.kept_tokens:
            reported += pair * (submit.sampling.top_k if submit.sampling.top_k > 0 else _USUAL_KEPT_TOKENS)
        if logprobs.prompt_start is not None:
            positions = len(submit.prompt) - logprobs.prompt_start
    # The worker, the message and the serving process each hold them, and the samples share them.
    prompt = positions * reported * (params.n if builds_replies_whole else 2)
    prompt += PROMPT_TOKEN_BYTES * len(submit.prompt) + 4 * len(submit.input_embeds or b"")

    reply = _reply_at_start(plan)
    if submit.hidden_states == "all":
        row = 2 * _OBJECT_BYTES + number * info.hidden_size
        prompt, reply = prompt + len(submit.prompt) * row, reply + len(submit.prompt) * row
        reported += row
    elif submit.hidden_states:
        reply += _BUILT_FLOAT_BYTES * info.hidden_size
    if info.pooler is not None:
        reply += number * info.pooler.size

    paid = min(submit.max_new_tokens, TOKENS_AT_A_TIME)
    if reported > _TOKEN_BYTES + _OBJECT_BYTES:  # better to wait or be refused now than to be cut short
        paid = submit.max_new_tokens if params.ignore_eos else max(paid, submit.sampling.min_new_tokens)
    each_token = _TOKEN_BYTES + reported
    return PlanCost(prompt + params.n * (reply + paid * each_token), paid, each_token)


def _reply_at_start(plan: Plan) -> int:
    """What a worker cannot share between the samples of a prompt."""
    submit, sampling = plan.submit, plan.submit.sampling
    for_each_prompt_token = 20  # in the scheduler and the drafter
    if sampling.repetition_penalty != 1 or submit.input_embeds is not None:
        for_each_prompt_token += 2 * ID_BYTES
    size = _REPLY_BYTES + for_each_prompt_token * len(submit.prompt) + len(submit.input_embeds or b"")
    size += 16 * len(submit.prediction or ()) + plan.options.custom_params_bytes
    if submit.tiles is not None:
        size += len(submit.tiles.pixels or b"")
    if sampling.grammar is not None:
        size += _GRAMMAR_STATE_BYTES + 4 * len(sampling.grammar.text)
    if plan.request.sampling.return_receipt:  # which repeats the request
        size += 8 * (len(submit.prompt) + len(submit.stop_token_ids)) + 32 * len(sampling.logit_bias or ())
        size += (len(sampling.grammar.text) if sampling.grammar else 0) + 4 * sum(map(len, plan.stop_strings))
    return size
