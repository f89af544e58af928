"""How a route is declared."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from tokenloom._api.bodies import Body
from tokenloom._api.service import Service

GET, POST, EITHER = ("GET",), ("POST",), ("GET", "POST")


@dataclass(frozen=True)
class Route:
    paths: tuple[str, ...]
    methods: tuple[str, ...]
    handler: Callable[[Service, Any], Awaitable[object]]
    body_type: type[Body]
    summary: str
    needs_key: bool = True
    admin: bool = False  # it reads or writes the server's files, or changes its weights


def admin_route(
    path: str,
    handler: Callable[[Service, Any], Awaitable[object]],
    body_type: type[Body],
    summary: str,
    methods: tuple[str, ...] = POST,
) -> Route:
    return Route((path,), methods, handler, body_type, summary, admin=True)
