"""The OpenAPI description, derived from the handlers' own types."""

from collections.abc import AsyncGenerator, Iterable
from functools import cache, reduce
from operator import or_
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.routes import ROUTES
from tokenloom._api.service import PlainText, Route, Service
from tokenloom._api.transport.query import Query, Upload
from tokenloom._frontend.monitor.info import package_version
from tokenloom._protocol.generation import SamplingParams

_REFERENCE = "#/components/schemas/{name}"


async def openapi(service: Service, request: Body) -> dict[str, Any]:
    return _describe()


@cache
def _describe() -> dict[str, Any]:
    components: dict[str, Any] = {}

    def schema(of: Any) -> dict[str, Any]:
        (described,), used = msgspec.json.schema_components([of], ref_template=_REFERENCE)
        components.update(used)
        return described

    paths: dict[str, Any] = {}
    for route in ROUTES:
        answers = {kind: {"schema": schema(of)} for kind, of in _answer_types(route).items()}
        failure = schema(get_type_hints(route.dialect.error)["return"])
        operation: dict[str, Any] = {
            "summary": route.summary,
            "security": [{"key": []}, {}] if route.needs_key else [],
            "responses": {
                "200": {"description": "Success", "content": answers},
                "default": {"description": "Failure", "content": _json(failure)},
            },
        }
        for path in route.paths:
            names = [name for name in route.body_type.__struct_fields__ if f"{{{name}}}" in path]
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": schema(str)} for name in names
            ]
            if issubclass(route.body_type, Query):
                fields = msgspec.structs.fields(route.body_type)
                parameters += [
                    {"name": one.name, "in": "query", "schema": schema(one.type)} for one in fields
                ]
            paths.setdefault(path, {"parameters": parameters} if parameters else {})
            for method in route.methods:
                has_body = method not in ("GET", "DELETE") and route.body_type is not Body
                body = {"requestBody": {"content": _json(schema(route.body_type))}} if has_body else {}
                if issubclass(route.body_type, Upload):
                    body = {"requestBody": {"content": {"application/octet-stream": {}}}}
                paths[path][method.lower()] = operation | body

    # The handler converts this field itself, because routers fill it with nulls.
    sampling = schema(SamplingParams | list[SamplingParams])
    components["GenerateRequest"]["properties"]["sampling_params"] = sampling
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenloom", "version": package_version()},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}


def _answer_types(route: Route) -> dict[str, Any]:
    """By media type."""
    returned = get_type_hints(route.handler)["return"]
    options: Iterable[Any] = get_args(returned) if get_origin(returned) in (Union, UnionType) else [returned]
    by_kind: dict[str, list[Any]] = {}
    for option in options:
        if option is PlainText:
            by_kind["text/plain"] = [str]
        elif get_origin(option) is AsyncGenerator:
            by_kind[route.dialect.stream_type.decode()] = [get_args(option)[0]]
        else:
            by_kind.setdefault("application/json", []).append(option)
    return {kind: reduce(or_, types) for kind, types in by_kind.items()}
