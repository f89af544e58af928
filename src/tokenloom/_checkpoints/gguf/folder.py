"""A GGUF file as the folder of small files that a checkpoint has beside its weights."""

import errno
import io
import os
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path, PosixPath
from typing import Any

import msgspec

from tokenloom._checkpoints.gguf.architectures import config_of, pooling_mode
from tokenloom._checkpoints.gguf.model import GgufModel, open_gguf
from tokenloom._checkpoints.gguf.projector import open_projector, vision_files
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._checkpoints.gguf.tokenizer_cache import tokenizer_json

_SAMPLING = {
    "temperature": ("temp", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
    "repetition_penalty_window": ("penalty_last_n", int),
    "mirostat": ("mirostat", int),
    "xtc_probability": ("xtc_probability", float),
}
_OFF_FROM_ZERO_DOWN = ("temperature", "top_k", "repetition_penalty_window")
_DENSE_LAYERS = {"dense_2.weight": "2_Dense", "dense_3.weight": "3_Dense"}


class GgufPath(PosixPath):
    """`model.gguf/config.json` and its like can be read, like paths inside a ZIP file. Nothing is stored."""

    def reader(self) -> Callable[[], bytes] | None:
        """None if there is no such file. The function goes on working when the GGUF file is gone."""
        plain = Path(str(self))
        source = next(filter(os.path.isfile, plain.parents), None)
        if source is None:
            return None
        model = open_gguf(source)
        return _files(model, open_projector(model)).get(str(plain.relative_to(source)))

    def exists(self, **options: Any) -> bool:
        return self.is_file()

    def is_file(self, **options: Any) -> bool:
        return os.path.isfile(self) or self.reader() is not None

    def open(self, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        read = self.reader()
        if read is None or mode != "rb":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return io.BufferedReader(io.BytesIO(read()))


@lru_cache(maxsize=2)
def _files(model: GgufModel, projector: GgufModel | None) -> dict[str, Callable[[], bytes]]:
    vocabulary = Vocabulary(model)
    ends = {"eos_token_id": vocabulary.end_tokens()}
    files: dict[str, Any] = {
        "config.json": config_of(model) | ends,
        "generation_config.json": _sampling(model) | ends,
        "tokenizer_config.json": vocabulary.config(),
    }
    if projector:
        files |= vision_files(files["config.json"], vocabulary.added_ids()["<image>"], projector)
    if mode := pooling_mode(model):
        files |= _module_files(model, mode)
    readers: dict[str, Callable[[], bytes]] = {
        name: partial(msgspec.json.encode, content) for name, content in files.items()
    }
    return readers | {"tokenizer.json": partial(tokenizer_json, model)}


def _sampling(model: GgufModel) -> dict[str, Any]:
    found = {
        name: model.get(f"general.sampling.{key}", kind, None) for name, (key, kind) in _SAMPLING.items()
    }
    found["suppress_tokens"] = model.get("tokenizer.ggml.suppress_tokens", list[int], None)
    given = {name: value for name, value in found.items() if value is not None}
    return given | {name: 0 for name in _OFF_FROM_ZERO_DOWN if given.get(name, 0) < 0}


def _module_files(model: GgufModel, mode: str) -> dict[str, Any]:
    """Those of sentence-transformers. llama.cpp's server normalises every embedding."""
    files: dict[str, Any] = {"1_Pooling/config.json": {"pooling_mode": mode}}
    stages = [("Transformer", ""), ("Pooling", "1_Pooling")]
    for name, path in _DENSE_LAYERS.items():
        if name in model.tensors:
            shape = model.shape(name)
            sizes = {"in_features": shape[-1], "out_features": shape[0]}
            files[f"{path}/config.json"] = sizes | {"bias": False, "activation_function": "torch.nn.Identity"}
            stages.append(("Dense", path))
    stages.append(("Normalize", ""))
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in stages]
    return files | {"modules.json": modules}
