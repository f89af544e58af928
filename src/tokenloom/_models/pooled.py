"""Embedding models and classifiers: a body, a way to pool its states, and a few layers after that."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenloom._backends.backend import Backend
from tokenloom._backends.runner import Runner
from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._checkpoints.folder import model_folder
from tokenloom._files import read_optional_json
from tokenloom._graph.graph import Graph
from tokenloom._graph.ops import Activate, Linear, Normalize, Op, Supplied
from tokenloom._models.model import Count, Stage, describe_model
from tokenloom._models.sentence_modules import Mode, SentenceModules
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import CLASSIFIER
from tokenloom._protocol.pooling import PoolerInfo

_BODIES = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")  # whose own head, if any, is left out
_ADOPTED = [("nomic_bert", "NomicBertModel")]  # by transformers, though published with their own code
_GENERATION_OPTIONS = (
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "logit_processors",
    "speculative_num_steps",
    "speculative_num_draft_tokens",
)


@dataclass(frozen=True)
class LoadedPooler:
    info: PoolerInfo
    modes: list[Mode]  # their results are joined
    layers: Runner | None  # is supplied the pooled rows
    normalizes: bool
    is_causal: bool
    has_segments: bool


class _Labels(msgspec.Struct):
    id2label: dict[int, str] | None = None
    num_labels: Count = 2
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    pad_token_id: int | None = None
    sbert_ce_default_activation_function: str | None = None
    sentence_transformers: dict[str, Any] = {}


class PooledModel:
    """Load the graph of `body`, then call `load`. Bad settings raise `msgspec.ValidationError`."""

    def __init__(self, config: EngineConfig, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        _refuse_generation_options(config)
        self.body = describe_model(settings, checkpoint)
        self.settings = self.body.settings
        self._checkpoint = checkpoint
        width = self.body.pooling().final.width
        self._modules = modules = SentenceModules(model_folder(config.model_path), width, checkpoint)
        self.context_length = self._context_length(model_folder(config.tokenizer_path or config.model_path))

        self._modes: list[Mode]
        if pooling_architecture(settings).endswith(CLASSIFIER) and not modules.modes:
            self._modes, self._normalizes = [self.body.classifier_pooling], False
            self._stages, about = self._classifier()
        elif modules.model.model_type == "CrossEncoder":
            raise StartupError(f"A CrossEncoder must be a ...{CLASSIFIER} with no further module.")
        else:
            self._modes = modules.modes or ["lasttoken" if self.body.is_causal else "mean"]
            self._normalizes = modules.normalizes or not modules.modes
            self._stages, about = modules.stages, {"task": "embed"}

        self._pooled_width = len(self._modes) * width
        size = self._stages[-1].projection.weight.shape[0] if self._stages else self._pooled_width
        prompts = {name: text or "" for name, text in modules.model.prompts.items()}
        self.info = PoolerInfo(
            size=size,
            reads="first" if self._modes == ["cls"] else "last" if self._modes == ["lasttoken"] else "all",
            default_dimensions=modules.model.truncate_dim and min(modules.model.truncate_dim, size),
            lower_case=modules.transformer.do_lower_case,
            prompts=prompts,
            default_prompt=prompts.get(modules.model.default_prompt_name or "", ""),
            pools_prompt=modules.pools_prompt,
            **about,
        )

    def load(self, backend: Backend) -> LoadedPooler:
        """The last layers are a graph of their own: a BLAS would give other bits on other machines."""
        layers = None
        if self._stages:
            x: Op = Supplied(self._pooled_width)
            for projection, activation, norm in self._stages:
                x = Linear("pooled", x, [replace(projection, name="")])
                x = Activate(x, activation) if activation else x
                x = Normalize(x, norm) if norm else x
            layers = backend.companion(Graph(x), None).load(0, lambda done, total: None)
        return LoadedPooler(
            self.info, self._modes, layers, self._normalizes, self.body.is_causal, self.body.has_segments
        )

    def _context_length(self, tokenizer: Path) -> int:
        """Current releases of sentence-transformers save `max_seq_length` as the tokenizer's limit."""
        limit = self._modules.transformer.max_seq_length
        if limit is None:
            named = read_optional_json(tokenizer / "tokenizer_config.json").get("model_max_length")
            limit = named if isinstance(named, int) and named > 0 else None
        positions: int = self.settings["max_position_embeddings"]
        return min(limit or positions, positions)

    def _classifier(self) -> tuple[list[Stage], dict[str, Any]]:
        config = msgspec.convert(self.settings, _Labels, str_keys=True)
        names = config.id2label or {}
        labels = [names.get(index, f"LABEL_{index}") for index in range(len(names) or config.num_labels)]
        if config.problem_type == "regression":
            probabilities = "identity"
        else:
            independent = len(labels) == 1 or config.problem_type == "multi_label_classification"
            probabilities = "sigmoid" if independent else "softmax"
        activation = str(
            self._modules.model.activation_fn
            or config.sentence_transformers.get("activation_fn")
            or config.sbert_ce_default_activation_function
            or "Sigmoid"
        )
        relevance = activation.rpartition(".")[2].lower()
        if relevance not in ("sigmoid", "identity"):
            raise StartupError(f"The cross-encoder's activation function {activation!r} is not supported.")
        about = {"task": "classify", "labels": labels, "probabilities": probabilities, "relevance": relevance}
        if self.body.classifier:
            return self.body.classifier(len(labels)), about
        hidden, checkpoint = self.settings["hidden_size"], self._checkpoint
        score = checkpoint.projection("score", len(labels), hidden, "score.bias" in checkpoint)
        return [Stage(score)], about | {"skipped_last_token": config.pad_token_id}


def pooling_architecture(settings: dict[str, Any]) -> str:
    """The checkpoint's architecture, which must be one whose states can be pooled."""
    kind = settings["model_type"]
    names = msgspec.convert(settings.get("architectures") or [], list[str])
    name = names[0] if names else f"{kind.capitalize()}Model"
    # A class of the checkpoint's own may have any name, and may attend or pool in any way.
    own_classes = msgspec.convert(settings.get("auto_map") or {}, dict[str, Any]).values()
    is_custom = any(str(path).endswith(f".{name}") for path in own_classes)
    is_custom &= (kind, name) not in _ADOPTED
    if is_custom or not name.endswith((*_BODIES, CLASSIFIER)) or "Reward" in name:
        raise StartupError(
            f"The architecture {name!r} is not supported: a {kind} model must be one of transformers' own, "
            f"and bare, a language model or a ...{CLASSIFIER}."
        )
    return name


def _refuse_generation_options(config: EngineConfig) -> None:
    given = [name for name in _GENERATION_OPTIONS if getattr(config, name)]
    if drafter_needs(config).has_model:  # NGRAM is the default, and drafts nothing here
        given.append("speculative_algorithm")
    if given:
        raise StartupError(f"{given[0]} does not apply to an embedding model or a classifier.")
