"""Requests whose fields may come in the query string, and those whose body is a file."""

import mmap
import tempfile
from collections.abc import AsyncIterator
from typing import ClassVar, TypeVar
from urllib.parse import parse_qsl

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._frontend.control.tensor_staging import storage_error
from tokenloom._protocol.errors import RequestError


class Query(Body):
    """Every field has a default. One in the query string replaces that of the body."""

    ignores_unknown_query: ClassVar[bool] = False


class Upload(Query, dict=True):
    """The body is not JSON, but goes to `content` unread."""

    @property
    def content(self) -> bytes | mmap.mmap:
        content: bytes | mmap.mmap = vars(self).get("_content", b"")
        return content

    async def receive(self, pieces: AsyncIterator[bytes]) -> None:
        """A nameless file holds the body, since it may be larger than memory."""
        try:
            with tempfile.TemporaryFile() as file:
                async for piece in pieces:
                    file.write(piece)
                file.flush()
                if file.tell():
                    vars(self)["_content"] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise storage_error(error) from None


_Query = TypeVar("_Query", bound=Query)


def with_query(request: _Query, query_string: bytes) -> _Query:
    given = dict(parse_qsl(query_string.decode(errors="replace")))
    given = {name: value for name, value in given.items() if name not in request.ignored}
    if request.ignores_unknown_query:
        given = {name: value for name, value in given.items() if name in request.__struct_fields__}
    try:
        parsed = msgspec.convert(given, type(request), strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"Invalid query string: {error}.") from None
    return msgspec.structs.replace(request, **{name: getattr(parsed, name) for name in given})
