"""Checks the speculation settings, and makes the drafter that they name."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tokenloom._backends.registry import available_bytes
from tokenloom._checkpoints.folder import model_folder
from tokenloom._executor.drafting.interface import Drafter
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.standalone import StandaloneDrafter
from tokenloom._files import read_json
from tokenloom._models.loader import LoadedModel, load_model
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.drafting import DRAFTER_OPTIONS, check_drafter_conflicts, drafter_needs
from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    from logging import LogRecord

_RANGES = {
    "speculative_num_steps": (1, 63),
    "speculative_num_draft_tokens": (2, 64),
    "speculative_eagle_topk": (1, 16),
}
_NGRAM_DEPTH = 15
_STANDALONE_DEPTH = 7


def check_speculation(config: EngineConfig) -> None:
    """Refuse what can be refused before the target is loaded."""
    check_drafter_conflicts(config)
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
            _check_vocabulary(config, model_folder(config.speculative_draft_model_path))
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
            return NgramDrafter(_chain_depth(config, _NGRAM_DEPTH))
        case "STANDALONE":
            draft, depth = _load_draft_model(config, target), _chain_depth(config, _STANDALONE_DEPTH)
            return StandaloneDrafter(draft.runner, target.page_count, depth, draft.page_count)
        case "EAGLE" | "EAGLE3" | "NEXTN" | "MTP":
            from tokenloom._executor.drafting.eagle import load_eagle

            return load_eagle(config, target)


def _chain_depth(config: EngineConfig, default: int) -> int:
    steps, tokens = config.speculative_num_steps, config.speculative_num_draft_tokens
    return min([limit for limit in (steps, tokens and tokens - 1) if limit], default=default)


def _load_draft_model(config: EngineConfig, target: LoadedModel) -> LoadedModel:
    precision = config.speculative_draft_model_quantization or (
        "int8" if config.device == "cpu" else "unquant"
    )
    draft_config = replace(
        config,
        model_path=config.speculative_draft_model_path,
        quantization=None if precision == "unquant" else precision,
        context_length=None,  # past its own context a draft model guesses badly, and is then left out
        max_total_tokens=target.pool.blocks * PAGE_TOKENS,
    )
    import logging  # not above, since every worker imports this file

    log = logging.getLogger("tokenloom")
    if config.speculative_draft_model_quantization is None:
        log.addFilter(_is_not_about_quantization)
    try:
        draft = load_model(draft_config, lambda done, total: None, is_draft=True)
    except StartupError as error:
        raise StartupError(f"The draft model {draft_config.model_path} cannot be loaded: {error}") from error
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


def _check_vocabulary(config: EngineConfig, draft: Path) -> None:
    ours, theirs = (
        read_json(folder / "config.json").get("vocab_size")
        for folder in (model_folder(config.model_path), draft)
    )
    if ours != theirs:
        raise StartupError(
            f"The draft model {draft} has a vocab_size of {theirs}, and the target has {ours}."
        )
    files = [
        folder / "tokenizer.json"
        for folder in (model_folder(config.tokenizer_path or config.model_path), draft)
    ]
    if all(file.exists() for file in files):
        ours, theirs = (_tokens(read_json(file)) for file in files)
        if ours[0] != theirs[0] and ours[1] != theirs[1]:
            raise StartupError(f"The draft model {draft} has another vocabulary than the target's tokenizer.")


def _tokens(tokenizer: dict[str, Any]) -> tuple[object, object]:
    """The vocabulary as it is, and without the added tokens, which a GGUF file lists among the others."""
    vocabulary = tokenizer.get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict):
        return vocabulary, vocabulary
    added = {token.get("id") for token in tokenizer.get("added_tokens") or ()}
    return vocabulary, {token: id for token, id in vocabulary.items() if id not in added}
