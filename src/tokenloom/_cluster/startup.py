"""Waits for the first workers, and decides whether a worker may serve with the others."""

from collections.abc import Callable

import zmq
from msgspec.structs import replace

from tokenloom._cluster.link import Link
from tokenloom._cluster.replica import Replica
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.worker import Loading, Ready

_SHARED = ("numerics", "architectures", "vocab_size", "hidden_size", "context_length", "logit_processors")


def connect(replicas: list[Replica]) -> None:
    for replica in replicas:
        if replica.worker.started is not None:
            replica.worker.started.result()
        replica.link = Link(replica.worker)


def wait_until_ready(replicas: list[Replica], on_progress: Callable[[Loading], None] | None) -> Ready:
    """Blocks, and returns what holds for all workers. Raises `StartupError` as soon as one fails or dies."""
    poller = zmq.Poller()
    links = {replica: replica.link for replica in replicas if replica.link is not None}
    for link in links.values():
        for source in link.sources:
            poller.register(source, zmq.POLLIN)
    loading = set(replicas)
    while loading:
        readable = dict(poller.poll())
        for replica, link in links.items():
            if not any(source in readable for source in link.sources):
                continue
            try:
                message = link.take()
            except StartupError as error:
                raise StartupError(_about(replica, replicas, str(error))) from None
            if isinstance(message, Ready):
                replica.info = message
                loading.remove(replica)
            elif isinstance(message, Loading) and on_progress and replica is replicas[0]:
                on_progress(message)
    first = replicas[0].info
    for replica in replicas:
        if problem := difference(replica.info, first):
            raise StartupError(_about(replica, replicas, problem))
        if (replica.info.image_tiling is None) != (first.image_tiling is None):
            reason = replica.info.image_refusal or first.image_refusal
            raise StartupError(f"Only some replicas take images; use --image-max-tokens 0. {reason}".rstrip())
        if replica.info.weights_identity != first.weights_identity:
            raise StartupError(
                _about(replica, replicas, "The checkpoint's files differ from those of replica 0.")
            )
    return replace(
        first,
        max_total_tokens=min(replica.info.max_total_tokens for replica in replicas),
        max_sequence_tokens=min(replica.info.max_sequence_tokens for replica in replicas),
    )


def difference(info: Ready, wanted: Ready) -> str | None:
    """Returns the reason why a worker would not give the expected bits, if there is one."""
    for name in _SHARED:
        if getattr(info, name) != getattr(wanted, name):
            return f"The worker has {name} {getattr(info, name)!r}, not {getattr(wanted, name)!r}."
    return None


def _about(replica: Replica, replicas: list[Replica], problem: str) -> str:
    return f"Replica {replica.index}: {problem}" if len(replicas) > 1 else problem
