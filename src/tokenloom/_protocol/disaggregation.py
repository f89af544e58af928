"""A request as the workers of the two roles get it."""

import os

from msgspec.structs import replace

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.pairing import Pairing
from tokenloom._protocol.worker import Sampling, Submit


def pairing_of(submit: Submit) -> Pairing | None:
    """A sequence that another worker had goes on alone: its peer saw that worker's end."""
    return submit.pairing if submit.reply is None else None


def pair(submit: Submit, port: int, host: str = "127.0.0.1") -> tuple[Submit | None, Submit]:
    """The prefill half and the decode half. There is no prefill half where no page would travel."""
    scores_prompt = submit.logprobs is not None and submit.logprobs.prompt_start is not None
    is_later_sample = submit.sampling.sample_index > 0  # it finds the first one's pages in the cache
    if len(submit.prompt) <= PAGE_TOKENS or scores_prompt or submit.hidden_states == "all" or is_later_sample:
        return None, submit
    room = int.from_bytes(os.urandom(8)) >> 1
    prefill = Submit(
        id=submit.id,
        prompt=submit.prompt,
        max_new_tokens=0,
        sampling=Sampling(seed=0),
        input_embeds=submit.input_embeds,
        tiles=submit.tiles,
        cache_salt=submit.cache_salt,
        adapter=submit.adapter,
        priority=submit.priority,
        pairing=Pairing(room),
    )
    return prefill, replace(submit, pairing=Pairing(room, host, port, replica=0))
