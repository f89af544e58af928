"""Only a large event of a stream is written in pieces, which is slower."""

import asyncio
import json

import pytest

from tokenloom._api.dialects import OLLAMA, OPENAI
from tokenloom._api.transport.http import _send_events
from tokenloom._frontend.replies.long_lists import as_it_is, lazily
from tokenloom._frontend.requests.budget import Budget


@pytest.mark.parametrize("dialect", [OPENAI, OLLAMA])
def test_small_events_stay_plain_however_many_came_before(dialect):
    lengths, were_plain, sent = [50_000, *[1000] * 50], [], []

    async def events():
        for length in lengths:
            ids = lazily(range(length), as_it_is, 1)
            were_plain.append(isinstance(ids, list))
            yield {"ids": ids}

    async def send(message):
        sent.append(message.get("body", b""))

    async def stream():
        with Budget(1).account() as account:
            await _send_events(send, dialect, events(), account)

    asyncio.run(stream())
    assert were_plain == [length == 1000 for length in lengths]
    lines = filter(None, b"".join(sent).removesuffix(dialect.ending).splitlines())
    found = [json.loads(line.removeprefix(b"data: "))["ids"] for line in lines]
    assert found == [list(range(length)) for length in lengths]
