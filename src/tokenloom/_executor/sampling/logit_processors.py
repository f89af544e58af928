"""The operator's own logit edits. They are registered by name at start-up; a request only names one."""

from collections.abc import Callable, Iterable
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from tokenloom._backends.runner import Floats
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.worker import Submit

ENTRY_POINT_GROUP = "tokenloom.logit_processors"

LogitProcessor = Callable[[Floats, list[int], list[int], dict[str, Any]], Any]
"""Takes (logits, prompt_ids, output_ids, params). Edits the logits in place, or returns new ones."""


def load_processors(specs: Iterable[str]) -> dict[str, LogitProcessor]:
    """Each spec is `NAME=module:attribute`, or the name of an entry point."""
    processors = {}
    for spec in specs:
        name, has_path, path = spec.partition("=")
        if name in processors:
            raise StartupError(f"The logit processor {name!r} is registered twice.")
        try:
            processor = _import_path(path) if has_path else _load_entry_point(name)
        except Exception as error:
            raise StartupError(f"The logit processor {name!r} cannot be loaded: {error}.") from error
        if not callable(processor):
            raise StartupError(f"The logit processor {name!r} is not callable.")
        processors[name] = processor
    return processors


def _import_path(path: str) -> Any:
    module, _, attribute = path.partition(":")
    if not module or not attribute:
        raise ValueError(f"{path!r} is not of the form module:attribute")
    return attrgetter(attribute)(import_module(module))


def _load_entry_point(name: str) -> Any:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry_point.load()
    raise LookupError(f"it is neither NAME=module:attribute nor an entry point in {ENTRY_POINT_GROUP}")


class ProcessorEdit:
    def __init__(self, name: str, processor: LogitProcessor, request: Submit) -> None:
        self._name = name
        self._processor = processor
        self._prompt = list(request.prompt)
        self._reply: list[int] = []
        self._params = request.sampling.custom_params or {}

    def apply(self, logits: Floats) -> None:
        try:
            result = self._processor(logits, self._prompt, self._reply, self._params)
            if result is not None and result is not logits:
                if np.shape(result) != logits.shape:
                    raise ValueError(f"it returned shape {np.shape(result)} instead of {logits.shape}")
                logits[:] = result
        except (Exception, SystemExit) as error:
            raise RequestError(
                f"The logit processor {self._name!r} failed with {type(error).__name__}: {error}."
            ) from error

    def accept(self, token: int) -> None:
        self._reply.append(token)
