"""A fast LLM runtime for CPUs that gives the same bits for the same request."""

from tokenloom._protocol.errors import RequestError, StartupError, TokenloomError

__all__ = ["Completion", "Engine", "RequestError", "StartupError", "TokenloomError"]

TYPE_CHECKING = False  # importing `typing` would delay the worker's start
if TYPE_CHECKING:
    from tokenloom._engine import Completion, Engine

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in ("Completion", "Engine"):
            from tokenloom import _engine

            return getattr(_engine, name)
        if name == "__version__":
            from importlib import metadata

            try:
                return metadata.version("tokenloom")
            except metadata.PackageNotFoundError:  # run from a source tree
                return "0+unknown"
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
