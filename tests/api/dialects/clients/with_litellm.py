import json

import litellm
import pytest

from tests.api.dialects.clients import DOCUMENTS, KEY, QUESTION, TOO_LONG, URL, get_weather
from tests.api.dialects.script import ANSWER
from tests.api.dialects.wire import WEATHER

tools = [{"type": "function", "function": WEATHER}]
for model, base in ("openai/chat", f"{URL}/v1"), ("anthropic/chat", URL), ("ollama_chat/chat", URL):
    server = {"model": model, "api_base": base, "api_key": KEY}
    messages = [{"role": "user", "content": QUESTION}]
    first = litellm.completion(messages=messages, tools=tools, **server).choices[0].message
    (call,) = first.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": result}]
    chunks = litellm.completion(messages=messages, tools=tools, stream=True, **server)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER, model

server = {"api_base": f"{URL}/v1", "api_key": KEY}
assert litellm.responses(model="openai/chat", input="Greet me.", **server).output_text == "Hello."
assert len(litellm.embedding("openai/embed", ["A cat."], **server).data[0]["embedding"]) == 384
with pytest.raises(litellm.ContextWindowExceededError):
    litellm.completion("openai/chat", [{"role": "user", "content": TOO_LONG}], **server)
for model in "cohere/rerank", "hosted_vllm/rerank":
    ranked = litellm.rerank(model, "Where is Paris?", DOCUMENTS, api_base=URL, api_key=KEY).results
    assert [result["index"] for result in ranked] == [1, 0]
