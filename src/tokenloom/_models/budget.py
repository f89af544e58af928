"""How much memory is left beside the weights, and how many KV pages take it."""

from tokenloom._backends.backend import Backend
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError

# The prefix cache grows until the pool is full, so by default it leaves most memory to other work.
_KV_SHARE_OF_FREE_MEMORY = 0.4
_WORKING_BYTES = 128 << 20


def spare_bytes(backends: list[Backend], memory_share: float = 1.0) -> int:
    """The memory beside the weights. Refuses if it would not hold one page."""
    available = int(backends[0].available_bytes() * memory_share)
    weights = sum(backend.weight_bytes() for backend in backends)
    page = sum(backend.page_bytes() for backend in backends)
    spare = available - weights - _WORKING_BYTES
    if spare < page:
        raise StartupError(
            f"Not enough memory: the model needs {_gib(weights + _WORKING_BYTES + page)} "
            f"and {_gib(available)} is available."
        )
    return spare


def choose_page_count(
    config: EngineConfig, backends: list[Backend], context_length: int, memory_share: float
) -> int:
    spare = spare_bytes(backends, memory_share)
    page = sum(backend.page_bytes() for backend in backends) or 1  # an encoder's pages hold nothing
    if config.max_total_tokens is None:
        one_context = -(-context_length // PAGE_TOKENS)
        # A GPU's memory is the server's own, up to `mem_fraction_static`, unless a draft model is to come.
        takes_all = config.device == "cuda" and not drafter_needs(config).loads_after_target
        budget = spare if takes_all else int(spare * _KV_SHARE_OF_FREE_MEMORY)
        share = max(budget // page, min(one_context, spare // page))
        return min(share, one_context * max(config.max_running_requests, 16))
    pages = -(-config.max_total_tokens // PAGE_TOKENS)
    if pages * page > spare:
        raise StartupError(
            f"Not enough memory: --max-total-tokens {config.max_total_tokens} needs {_gib(pages * page)} "
            f"and {_gib(spare)} is available beside the weights."
        )
    return pages


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
