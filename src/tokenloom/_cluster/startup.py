"""Waits for the first workers, and decides whether a worker may stand beside others."""

from collections.abc import Callable

import zmq
from msgspec.structs import replace

from tokenloom._cluster.link import Link
from tokenloom._cluster.rank import Rank
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Loading, Ready

_SHARED = ("numerics", "architectures", "vocab_size", "hidden_size", "context_length", "logit_processors")


def connect(ranks: list[Rank]) -> None:
    for rank in ranks:
        if rank.worker.placement is not None:
            rank.worker.placement.result()
        rank.link = Link(rank.worker)


def wait_until_ready(ranks: list[Rank], on_progress: Callable[[Loading], None] | None) -> Ready:
    """What holds for all of them. Blocks, and raises `StartupError` as soon as any one fails or dies."""
    poller = zmq.Poller()
    links = {rank: rank.link for rank in ranks if rank.link is not None}
    for link in links.values():
        for source in link.sources:
            poller.register(source, zmq.POLLIN)
    loading = set(ranks)
    while loading:
        readable = dict(poller.poll())
        for rank, link in links.items():
            if not any(source in readable for source in link.sources):
                continue
            try:
                message = link.take()
            except StartupError as error:
                raise StartupError(_about(rank, ranks, str(error))) from None
            if isinstance(message, Ready):
                rank.info = message
                loading.remove(rank)
            elif isinstance(message, Loading) and on_progress and rank is ranks[0]:
                on_progress(message)
    first = ranks[0].info
    for rank in ranks:
        if problem := difference(rank.info, first):
            raise StartupError(_about(rank, ranks, problem))
        if rank.info.weights_identity != first.weights_identity:
            raise StartupError(_about(rank, ranks, "The checkpoint's files differ from those of rank 0."))
    return replace(
        first,
        max_total_tokens=min(rank.info.max_total_tokens for rank in ranks),
        max_sequence_tokens=min(rank.info.max_sequence_tokens for rank in ranks),
    )


def difference(info: Ready, wanted: Ready) -> str | None:
    """Why a worker would not give the bits that are expected of it."""
    for name in _SHARED:
        if getattr(info, name) != getattr(wanted, name):
            return f"The worker has {name} {getattr(info, name)!r}, not {getattr(wanted, name)!r}."
    return None


def _about(rank: Rank, ranks: list[Rank], problem: str) -> str:
    return f"Rank {rank.index}: {problem}" if len(ranks) > 1 else problem
