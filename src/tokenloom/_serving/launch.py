"""Start-up, for the server and `Engine`.

Imports are placed by hand: whatever comes after the worker has its configuration overlaps its loading.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from tokenloom._checkpoints.folder import model_folder
from tokenloom._cluster.placement import open_host, plan_replicas
from tokenloom._cluster.process import WorkerProcess
from tokenloom._cluster.replica import Replica
from tokenloom._hub import resolve_model, resolve_tokenizer
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.model_types import check_servable
from tokenloom._protocol.placement import SECRET_VARIABLE
from tokenloom._protocol.settings import FLAGS

if TYPE_CHECKING:
    from tokenloom._frontend.frontend import Frontend
    from tokenloom._protocol.worker import Loading

_MAX_THREADS = 1024
_MIN_SECRET_CHARACTERS = 16
_LOCAL_PATHS = [name for name, flag in FLAGS.items() if flag.is_path]


def resolve_config(settings: Mapping[str, Any]) -> EngineConfig:
    """Checks the settings' names and types, and turns hub ids into local folders."""
    return with_local_files(checked_config(settings))


def checked_config(settings: Mapping[str, Any]) -> EngineConfig:
    known = EngineConfig.__struct_fields__
    if unknown := [name for name in settings if name not in known]:
        from tokenloom._protocol.spelling import suggestion

        raise StartupError(f"There is no setting {unknown[0]!r}{suggestion(unknown[0], known) or '.'}")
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
    return msgspec.structs.replace(
        config,
        **{name: os.path.expanduser(path) for name in _LOCAL_PATHS if (path := getattr(config, name))},
        cluster_secret=_cluster_secret(config),
    )


def with_local_files(config: EngineConfig) -> EngineConfig:
    """Downloads what is not here yet."""
    named = config.tokenizer_path
    model = resolve_model(config.model_path, config.revision, config.is_embedding, check_servable, not named)
    tokenizer = model if named is None else resolve_tokenizer(named)
    draft = config.speculative_draft_model_path
    if draft is not None and drafter_needs(config).has_model:  # the others refuse it
        draft = str(resolve_model(draft))
    return msgspec.structs.replace(
        config,
        speculative_draft_model_path=draft,
        model_path=str(model),
        tokenizer_path=str(tokenizer),
        served_model_name=config.served_model_name or config.model_path,
    )


def _cluster_secret(config: EngineConfig) -> str | None:
    secret = config.cluster_secret
    if secret is None:
        secret = os.environ.get(SECRET_VARIABLE) or None
    if secret is None and config.ray_address is not None:
        raise StartupError(f"--ray-address needs a shared secret, in {SECRET_VARIABLE} or --cluster-secret.")
    if secret is not None and not (len(secret) >= _MIN_SECRET_CHARACTERS and secret.isprintable()):
        raise StartupError(
            f"The cluster secret must be at least {_MIN_SECRET_CHARACTERS} printable characters."
        )
    return secret


class Launch:
    """The workers load from construction on. Then call `wait`, and then `frontend` on an event loop."""

    def __init__(
        self,
        process: WorkerProcess,
        config: EngineConfig,
        busy_file: str | None = None,
        busy_slots: Sequence[int] = (),
    ) -> None:
        """`process` becomes the first worker, if that runs on this machine.

        Beside other models, each replica has one of the `busy_slots` in the `busy_file`.
        """
        self._config = config
        self._replicas: list[Replica] = []
        plan = plan_replicas(config)
        self._host = open_host(config, process, len(plan))
        try:
            for own, placement in plan:
                if busy_file is not None:
                    slot = busy_slots[placement.replica]
                    placement = msgspec.structs.replace(placement, busy_file=busy_file, busy_slot=slot)
                self._replicas.append(Replica(own, placement, self._host.start(own, placement)))
            from tokenloom._cluster.startup import connect

            connect(self._replicas)
        except BaseException:
            self.close()
            raise

    def wait(self, on_progress: Callable[[Loading], None] | None = None) -> None:
        from tokenloom._checkpoints.tokenizer import Tokenizer
        from tokenloom._cluster.cluster import Cluster
        from tokenloom._cluster.startup import wait_until_ready
        from tokenloom._frontend.requests.defaults import read_defaults

        self._tokenizer = Tokenizer(model_folder(self._config.tokenizer_path or self._config.model_path))
        self._defaults = read_defaults(self._config, self._tokenizer)
        self._info = wait_until_ready(self._replicas, on_progress)
        self._cluster = Cluster(self._config, self._info, self._replicas, self._host)

    def frontend(self) -> Frontend:
        from tokenloom._frontend.frontend import Frontend

        cluster = self._cluster
        frontend = Frontend(self._config, self._info, self._tokenizer, self._defaults, cluster)
        frontend.health.watchers.append(lambda: None if frontend.healthy else cluster.stop())
        return frontend

    def kill(self) -> None:
        """Makes a `wait` on another thread raise."""
        for replica in self._replicas:
            replica.worker.kill()

    def close(self) -> None:
        for replica in self._replicas:
            replica.unlink()
            replica.worker.stop()
        self._host.close()
