"""Reads what sentence-transformers saves beside a checkpoint, as its old and current releases write it."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from tokenloom._checkpoints.checkpoint import Checkpoint
from tokenloom._files import read_optional_json, read_text
from tokenloom._graph.ops import Activation
from tokenloom._models.model import Count, Stage
from tokenloom._protocol.errors import StartupError

_T = TypeVar("_T")

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_OLD_MODES: dict[str, Mode] = {  # in the order in which their results are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_PLAIN_TEXT = [
    {"method": "forward", "method_output_name": output} for output in ("last_hidden_state", "logits")
]


class _Module(msgspec.Struct):
    type: str
    path: str


class _Transformer(msgspec.Struct, forbid_unknown_fields=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    modality_config: dict[str, Any] | None = None
    module_output_name: Literal["token_embeddings", "scores"] = "token_embeddings"
    unpad_inputs: bool = True  # changes no result


class _Model(msgspec.Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _Pooling(msgspec.Struct, forbid_unknown_fields=True):
    pooling_mode: Mode | list[Mode]
    include_prompt: bool = True
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None


class _Normalize(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class _Dense(_Normalize, kw_only=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


class SentenceModules:
    """A folder without modules.json has no modules, and so no `modes`."""

    def __init__(self, folder: Path, hidden_size: int, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.modes: list[Mode] = []
        self.pools_prompt = True
        self.stages: list[Stage] = []
        self.normalizes = False
        self.transformer, self.model = _Transformer(), _Model()
        self._width = hidden_size
        listing = folder / "modules.json"
        if not listing.exists():
            return
        self.transformer = _read(folder / "sentence_bert_config.json", _Transformer)
        # Entries for images or sound leave text as it is. One for messages sends it through a template.
        modalities = self.transformer.modality_config
        if modalities is not None and (modalities.get("text") not in _PLAIN_TEXT or "message" in modalities):
            raise StartupError(
                "The modality_config in sentence_bert_config.json is not supported: only plain text is."
            )
        self.model = _read(folder / "config_sentence_transformers.json", _Model)
        if self.model.default_prompt_name not in (None, *self.model.prompts):
            raise StartupError(
                f"config_sentence_transformers.json has no prompt {self.model.default_prompt_name!r}, "
                "which is its default_prompt_name."
            )
        try:
            modules = msgspec.json.decode(read_text(listing), type=list[_Module])
        except (msgspec.MsgspecError, RecursionError) as error:
            raise StartupError(f"{listing} is not a list of modules: {error}.") from None
        for index, module in enumerate(modules):
            self._add(index, module, folder)

    def _add(self, index: int, module: _Module, folder: Path) -> None:
        kind = module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else None
        if Path(module.path).name != module.path or module.path == "..":
            raise StartupError(f"The module path {module.path!r} in modules.json is not a folder's name.")
        settings = folder / module.path / "config.json"
        follows_pooling = self.modes and not self.normalizes
        if kind == "Transformer" and index == 0 and not module.path:
            return
        if kind == "Pooling" and index == 1:
            self._add_pooling(settings)
        elif kind == "Dense" and follows_pooling:
            self._add_dense(settings)
        elif kind == "Normalize" and follows_pooling:
            if module.path:
                _read(settings, _Normalize)
            self.normalizes = True
        else:
            raise StartupError(
                f"Module {index} of modules.json, {module.type}, is not supported there: "
                "tokenloom runs Transformer, then Pooling, then any Dense, then Normalize."
            )

    def _add_pooling(self, path: Path) -> None:
        if not path.exists():
            raise StartupError(f"modules.json names a Pooling module, but {path} is missing.")
        fields = read_optional_json(path)
        old_modes = [mode for name, mode in _OLD_MODES.items() if fields.pop(name, False)]
        pooling = _convert({"pooling_mode": old_modes} | fields, _Pooling, path)
        modes = pooling.pooling_mode or "mean"
        self.modes = modes if isinstance(modes, list) else [modes]
        self.pools_prompt = pooling.include_prompt
        self._width *= len(self.modes)

    def _add_dense(self, path: Path) -> None:
        dense = _read(path, _Dense)
        name = dense.activation_function
        if not name.startswith("torch.") or name.rpartition(".")[2] not in _ACTIVATIONS:
            raise StartupError(f"The activation_function {name!r} in {path} is not supported.")
        if dense.in_features != self._width:
            raise StartupError(f"{path} takes {dense.in_features} features, but is given {self._width}.")
        projection = self._checkpoint.projection(
            f"{path.parent.name}.linear", dense.out_features, self._width, dense.bias
        )
        self.stages.append(Stage(projection, _ACTIVATIONS[name.rpartition(".")[2]]))
        self._width = dense.out_features


def _read(path: Path, kind: type[_T]) -> _T:
    """An option that is null, or one that we lack and that is empty, asks for nothing."""
    known = kind.__struct_fields__  # type: ignore[attr-defined]
    given = read_optional_json(path).items()
    fields = {name: value for name, value in given if value or (name in known and value is not None)}
    return _convert(fields, kind, path)


def _convert(fields: dict[str, Any], kind: type[_T], path: Path) -> _T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not supported: {error}.") from None
