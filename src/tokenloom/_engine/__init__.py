"""The Python API."""

from tokenloom._engine.completion import Completion
from tokenloom._engine.engine import Engine

__all__ = ["Completion", "Engine"]
