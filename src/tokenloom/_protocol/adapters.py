"""Commands for LoRA adapters. A worker knows an adapter only by the digest of its content."""

from tokenloom._protocol.control import Command


class LoadAdapter(Command, frozen=True):
    """Carries the files themselves, so that a worker needs no access to them, now or after a restart."""

    digest: str
    config: str  # adapter_config.json
    weights: bytes  # adapter_model.safetensors


class UnloadAdapter(Command, frozen=True):
    """Answered once the last request that has the adapter has ended, or the adapter is loaded again."""

    digest: str
