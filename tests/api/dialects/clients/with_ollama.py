import ollama
import pytest

from tests.api.dialects.clients import KEY, QUESTION, TOO_LONG, URL, get_weather
from tests.api.dialects.script import ANSWER, THOUGHT

client = ollama.Client(URL, headers={"Authorization": f"Bearer {KEY}"})
messages = [{"role": "user", "content": QUESTION}]
first = client.chat("chat", messages, tools=[get_weather]).message
(call,) = first.tool_calls
assert (first.thinking, call.function.arguments) == (THOUGHT, {"city": "Zürich"})
messages += [
    first,
    {"role": "tool", "tool_name": "get_weather", "content": get_weather(**call.function.arguments)},
]
parts = list(client.chat("chat:latest", messages, tools=[get_weather], stream=True))
assert "".join(part.message.content for part in parts) == ANSWER
assert (parts[-1].done, parts[-1].done_reason) == (True, "stop")

assert client.generate("chat", "Greet me.").response == "Hello."
assert client.generate("chat").done_reason == "load"
assert [len(vector) for vector in client.embed("embed", ["A cat.", TOO_LONG]).embeddings] == [384, 384]
assert client.embeddings("embed", "A cat.").embedding == client.embed("embed", "A cat.").embeddings[0]

listed = client.list().models
assert [model.model for model in listed] == ["chat", "embed", "rerank"]
assert (listed[0].details.family, listed[0].size // 10**7) == ("llama", 27)
assert {model.model: model.context_length for model in client.ps().models}["chat"] == 1024
shown = client.show("chat")
assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
assert shown.modelinfo["llama.context_length"] == 1024
assert client.show("embed").capabilities == ["embedding"]
with pytest.raises(ollama.ResponseError, match="'absent' is not served") as refused:
    client.chat("absent", messages)
assert refused.value.status_code == 404
