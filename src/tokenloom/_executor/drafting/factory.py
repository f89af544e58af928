"""Checks the speculation settings, and makes the drafter that they name."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenloom._backends.backend import Backend
from tokenloom._backends.registry import available_bytes
from tokenloom._checkpoints.folder import model_folder
from tokenloom._executor.drafting.interface import Drafter
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.standalone import StandaloneDrafter
from tokenloom._files import read_json
from tokenloom._graph.graph import Graph
from tokenloom._models.loader import LoadedModel, load_model
from tokenloom._models.model import text_settings
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.drafting import DRAFTER_OPTIONS, drafter_needs
from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    from logging import LogRecord

    from tokenloom._checkpoints.tokenizer import Tokenizer

_RANGES = {
    "speculative_num_steps": (1, 63),
    "speculative_num_draft_tokens": (2, 64),
    "speculative_eagle_topk": (1, 16),
    "speculative_draft_vocab_size": (1, 1 << 24),
}
_CHAIN_DEPTH = 15
_TRANSLATED_SEQUENCES = 16  # with more at once, a CPU has no rows to spare for drafts


def check_speculation(config: EngineConfig) -> None:
    """Refuse what can be refused before the target is loaded."""
    needs, algorithm = drafter_needs(config), config.speculative_algorithm
    for name in DRAFTER_OPTIONS:
        value = getattr(config, name)
        # SGLang's launch commands ask for a chain this way, and a chain is what the others draft.
        is_chain = name == "speculative_eagle_topk" and value == 1 and needs.drafts
        if value is None or is_chain:
            continue
        if name not in needs.options:
            raise StartupError(f"{name} does not apply when speculative_algorithm is {algorithm}.")
        if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
            raise StartupError(f"{name} must be from {_RANGES[name][0]} to {_RANGES[name][1]}, not {value}.")
    if config.speculative_draft_model_path is not None:
        if needs.loads_after_target:
            _tokenizers_to_translate(config, _vocab_size(config.model_path))
    elif needs.has_model and not needs.is_built_in:
        raise StartupError(f"speculative_algorithm {algorithm} needs speculative_draft_model_path.")


def load_drafter(config: EngineConfig, target: LoadedModel) -> Drafter | None:
    """`check_speculation` has passed."""
    if target.pooler:
        return None
    match config.speculative_algorithm:
        case "NONE":
            return None
        case "NGRAM":
            return NgramDrafter(_chain_depth(config))
        case "STANDALONE":
            return _load_standalone(config, target)
        case "EAGLE" | "EAGLE3" | "NEXTN" | "MTP":
            from tokenloom._executor.drafting.eagle import load_eagle

            return load_eagle(config, target)


def _chain_depth(config: EngineConfig) -> int:
    steps, tokens = config.speculative_num_steps, config.speculative_num_draft_tokens
    return min([limit for limit in (steps, tokens and tokens - 1) if limit], default=_CHAIN_DEPTH)


def draft_config(config: EngineConfig) -> EngineConfig:
    """The settings with which a draft model is loaded, but for the size of its pool."""
    precision = config.speculative_draft_model_quantization or (
        "int8" if config.device == "cpu" else "unquant"
    )
    return replace(
        config,
        model_path=config.speculative_draft_model_path,
        quantization=None if precision == "unquant" else precision,
        context_length=None,  # past its own context a draft model guesses badly, and is then left out
    )


def _load_standalone(config: EngineConfig, target: LoadedModel) -> Drafter:
    depth, pool_tokens = _chain_depth(config), target.pool.blocks * PAGE_TOKENS
    if (tokenizers := _tokenizers_to_translate(config, target.vocab_size)) is None:
        draft = _load_draft_model(config, target, pool_tokens)
        if draft.vocab_size != target.vocab_size:  # its config has left that to its family
            raise StartupError(
                f"The draft model {config.speculative_draft_model_path} has a vocab_size of "
                f"{draft.vocab_size}, and the target has {target.vocab_size}. State it in its config.json."
            )
        return StandaloneDrafter(draft.runner, target.page_count, depth, draft.page_count)
    from tokenloom._executor.drafting.translating import MAX_CONTEXT, TranslatingDrafter

    pool_tokens = min(pool_tokens + MAX_CONTEXT, _TRANSLATED_SEQUENCES * MAX_CONTEXT)
    return TranslatingDrafter(
        _load_draft_model(config, target, pool_tokens), *tokenizers, target.vocab_size, depth
    )


def _load_draft_model(config: EngineConfig, target: LoadedModel, pool_tokens: int) -> LoadedModel:
    def on_same_threads(config: EngineConfig, graph: Graph) -> Backend:
        from tokenloom._backends.cpu.backend import CpuBackend

        backend = target.companion(graph, config.quantization)
        assert isinstance(backend, CpuBackend)
        backend.model_path = config.model_path  # so that `tokenloom remove` finds its packed weights
        return backend

    own = replace(draft_config(config), max_total_tokens=pool_tokens)
    # A shard has only its share of the threads, and on a GPU each model has graphs of its own.
    opener = on_same_threads if config.device == "cpu" and config.tp_size == 1 else None
    import logging  # not above, since every worker imports this file

    log = logging.getLogger("tokenloom")
    if config.speculative_draft_model_quantization is None:
        log.addFilter(_is_not_about_quantization)
    try:
        draft = load_model(own, lambda done, total: None, opener=opener, is_draft=True)
    except StartupError as error:
        raise StartupError(f"The draft model {own.model_path} cannot be loaded: {error}") from error
    finally:
        log.removeFilter(_is_not_about_quantization)
    # Each pool has been checked alone, and neither takes memory until it is used.
    needed = target.page_count * target.page_bytes + draft.page_count * draft.page_bytes
    available = available_bytes(config)
    if needed > available:
        raise StartupError(
            f"Not enough memory: the target's and the draft model's KV pools need {needed / 2**30:.2f} GiB "
            f"and {available / 2**30:.2f} GiB is available; lower --max-total-tokens."
        )
    return draft


def _is_not_about_quantization(record: "LogRecord") -> bool:
    """A draft model that is stored quantized stays so, which is news only to somebody who gave the flag."""
    return not record.getMessage().startswith("--quantization")


def _tokenizers_to_translate(
    config: EngineConfig, vocab_size: object
) -> "tuple[Tokenizer, Tokenizer] | None":
    """The draft model's and the target's, unless their ids mean the same."""
    assert config.speculative_draft_model_path is not None
    draft = config.speculative_draft_model_path
    return _compare_tokenizers(draft, config.tokenizer_path or config.model_path, vocab_size)


@lru_cache(1)  # new weights come with the same tokenizer, whose folder a trainer may have deleted by then
def _compare_tokenizers(draft: str, target: str, vocab_size: object) -> "tuple[Tokenizer, Tokenizer] | None":
    files = [model_folder(path) / "tokenizer.json" for path in (draft, target)]
    missing = [file.parent for file in files if not file.exists()]
    own_size = _vocab_size(draft)
    if own_size == vocab_size or None in (own_size, vocab_size):  # a config may leave it to its family
        if missing:
            return None
        ours, theirs = (_tokens(read_json(file)) for file in files)
        if ours[0] == theirs[0] or ours[1] == theirs[1]:
            return None
    elif missing:
        raise StartupError(
            f"The draft model {draft} has a vocab_size of {own_size}, and the target has {vocab_size}. "
            f"That needs both tokenizers, and {missing[0]} has no tokenizer.json."
        )
    from tokenloom._checkpoints.tokenizer import Tokenizer

    return Tokenizer(model_folder(draft)), Tokenizer(model_folder(target))


def _vocab_size(path: str) -> object:
    return text_settings(read_json(model_folder(path) / "config.json")).get("vocab_size")


def _tokens(tokenizer: dict[str, Any]) -> tuple[object, object]:
    """The vocabulary as it is, and without the added tokens, which a GGUF file lists among the others."""
    vocabulary = tokenizer.get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict):
        return vocabulary, vocabulary
    added = {token.get("id") for token in tokenizer.get("added_tokens") or ()}
    return vocabulary, {token: id for token, id in vocabulary.items() if id not in added}
