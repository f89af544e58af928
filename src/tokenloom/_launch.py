"""Start-up, for both front doors.

Imports are placed by hand: whatever comes after the worker has its configuration overlaps its loading.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tokenloom._cluster.process import WorkerProcess
from tokenloom._hub import resolve_model, resolve_tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError

if TYPE_CHECKING:
    from tokenloom._frontend.frontend import Frontend
    from tokenloom._protocol.worker import Loading

_MAX_THREADS = 1024


def resolve_config(settings: Mapping[str, Any]) -> EngineConfig:
    """Checks the settings' names and types, and turns hub ids into local folders."""
    try:
        config = msgspec.convert(settings, EngineConfig)
        msgspec.json.encode(config)
    except msgspec.ValidationError as error:
        raise StartupError(f"A setting is not valid: {error}.") from None
    except UnicodeError:
        raise StartupError("A path or name in the settings is not valid UTF-8.") from None
    for name in ("threads", "context_length", "max_total_tokens"):
        if (count := getattr(config, name)) is not None and count < 1:
            raise StartupError(f"{name} must be at least 1, not {count}.")
    if config.threads is not None and config.threads > _MAX_THREADS:
        raise StartupError(f"threads must be at most {_MAX_THREADS}, not {config.threads}.")
    model = resolve_model(config.model_path, config.revision, config.is_embedding)
    tokenizer = model if config.tokenizer_path is None else resolve_tokenizer(config.tokenizer_path)
    draft = config.speculative_draft_model_path
    if draft is not None and config.speculative_algorithm not in ("NONE", "NGRAM"):  # which refuse it
        draft = str(resolve_model(draft))
    return msgspec.structs.replace(
        config,
        speculative_draft_model_path=draft,
        model_path=str(model),
        tokenizer_path=str(tokenizer),
        served_model_name=config.served_model_name or config.model_path,
    )


class Launch:
    """The worker loads from construction on. Then call `wait`, and then `frontend` on an event loop."""

    def __init__(self, process: WorkerProcess, config: EngineConfig) -> None:
        process.configure(msgspec.json.encode(config))
        from tokenloom._cluster.link import Link

        self._config = config
        self._link = Link(process)

    def wait(self, on_progress: Callable[[Loading], None] | None = None) -> None:
        from tokenloom._frontend.defaults import read_defaults
        from tokenloom._frontend.tokenizer import Tokenizer

        self._tokenizer = Tokenizer(Path(self._config.tokenizer_path or self._config.model_path))
        self._defaults = read_defaults(self._config, self._tokenizer)
        self._info = self._link.wait_until_ready(on_progress)

    def frontend(self) -> Frontend:
        from tokenloom._frontend.frontend import Frontend

        return Frontend(self._config, self._info, self._tokenizer, self._defaults, self._link)

    def close(self) -> None:
        self._link.close()
