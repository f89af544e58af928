"""OpenAI's `response_format`, which is also how every other API's schema is passed on."""

from typing import Any, Literal

import msgspec

from tokenloom._protocol.errors import RequestError


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | bool
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp takes it

    @classmethod
    def of(cls, schema: dict[str, Any] | bool, strict: bool | None = None) -> "ResponseFormat":
        return cls("json_schema", JsonSchemaFormat(schema, strict=strict))

    @property
    def is_strict(self) -> bool:
        """A keyword that no grammar can hold is then refused, and not relaxed."""
        return bool(self.json_schema and self.json_schema.strict)

    def schema_text(self) -> str | None:
        if self.schema and self.type != "text" and self.json_schema is None:
            return msgspec.json.encode(self.schema).decode()
        if self.schema or (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                "response_format takes json_schema if, and only if, its type is 'json_schema'.",
                param="response_format",
            )
        if self.json_schema is not None:
            return msgspec.json.encode(self.json_schema.schema).decode()
        return '{"type": "object"}' if self.type == "json_object" else None
