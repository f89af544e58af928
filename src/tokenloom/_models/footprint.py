"""Works out from a model's headers what serving it will take."""

from tokenloom._checkpoints.folder import model_folder
from tokenloom._models.budget import logit_bytes
from tokenloom._models.loader import OpenedModel
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.footprint import Footprint, ModelTask
from tokenloom._protocol.settings import DEFAULT_CHUNK_TOKENS, DEFAULT_HICACHE_RATIO

# Measured resident sizes.
_WORKER_BYTES = 50_000_000
_BYTES_FOR_EACH_WORD = 800  # of a tokenizer's vocabulary
_VALUES_IN_A_ROW = 32  # times the hidden size: all that a step holds for one token
_TOWER_STEP_BYTES = 256 << 20


def footprint_of(config: EngineConfig, opened: OpenedModel, draft: OpenedModel | None = None) -> Footprint:
    """`draft` is a draft model that is loaded beside it."""
    first, *others = opened.backends
    if opened.vision:
        others += opened.vision.backends
    if draft is not None:
        others += draft.backends
    groups, common, replicas = first.cache_groups(), opened.common, config.dp_size
    block = first.page_bytes() * (1 + groups.window_pages) + sum(other.page_bytes() for other in others)
    state = first.page_bytes() * groups.state_pages

    tier_bytes, tier_ratio = 0, 0.0
    if config.enable_hierarchical_cache and config.hicache_size:
        tier_bytes = int(config.hicache_size * 1e9)
    elif config.enable_hierarchical_cache:
        tier_ratio = DEFAULT_HICACHE_RATIO if config.hicache_ratio is None else config.hicache_ratio

    chunk = config.chunked_prefill_size or DEFAULT_CHUNK_TOKENS
    rows = max(chunk, opened.context_length if chunk < 0 or not opened.model.is_causal else 0)
    tokenizer = common.vocab_size * _BYTES_FOR_EACH_WORD
    step = row_bytes(opened, rows) + (_TOWER_STEP_BYTES if opened.vision else 0)
    if not opened.pooled:
        step += logit_bytes(common.vocab_size) + tokenizer  # a grammar needs a tokenizer in the worker
    return Footprint(
        task=_task(config, opened),
        context_length=opened.context_length,
        takes_images=opened.vision is not None,
        weight_bytes=replicas * sum(backend.weight_bytes() for backend in (first, *others)),
        process_bytes=replicas * config.tp_size * _WORKER_BYTES + tokenizer,
        step_bytes=replicas * (step + tier_bytes),
        block_bytes=int(replicas * block * (1 + tier_ratio)),
        state_bytes=int(replicas * state * (1 + tier_ratio)),
    )


def row_bytes(opened: OpenedModel, rows: int) -> int:
    return rows * opened.common.hidden_size * _VALUES_IN_A_ROW * 4


def _task(config: EngineConfig, opened: OpenedModel) -> ModelTask:
    if opened.pooled:
        info = opened.pooled.info
        return "rerank" if info.task == "classify" and info.size == 1 else info.task
    is_judge = "qwen3-reranker" in f"{config.model_path} {config.served_model_name}".lower()
    return "rerank" if is_judge or (model_folder(config.model_path) / "modules.json").exists() else "generate"
