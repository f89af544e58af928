import json

import openai
import pydantic
import pytest

from tests.api.dialects.clients import KEY, QUESTION, TOO_LONG, URL, get_weather
from tests.api.dialects.script import ANSWER, THOUGHT
from tests.api.dialects.wire import WEATHER


class Place(pydantic.BaseModel):
    city: str


client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)
assert client.responses.create(model="chat", input="Greet me.").output_text == "Hello."
assert (
    client.responses.parse(model="chat", input="Which city?", text_format=Place).output_parsed.city == "Oslo"
)

tools = [{"type": "function", **WEATHER}]
with client.responses.stream(model="chat", input=QUESTION, tools=tools) as stream:
    first = stream.get_final_response()
thought, call = first.output
assert thought.content[0].text == THOUGHT
assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
result = {
    "type": "function_call_output",
    "call_id": call.call_id,
    "output": get_weather(**json.loads(call.arguments)),
}
second = client.responses.create(model="chat", input=[result], tools=tools, previous_response_id=first.id)
assert second.output_text == ANSWER
assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens

assert (
    client.responses.input_tokens.count(model="chat", input=QUESTION, tools=tools).input_tokens
    == first.usage.input_tokens
)
assert client.responses.retrieve(second.id) == second
client.responses.delete(second.id)
with pytest.raises(openai.NotFoundError):
    client.responses.retrieve(second.id)
with pytest.raises(openai.BadRequestError) as refused:
    client.responses.create(model="chat", input=TOO_LONG)
assert refused.value.code == "context_length_exceeded"
