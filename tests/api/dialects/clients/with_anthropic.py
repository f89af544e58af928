import anthropic
import pydantic
import pytest

from tests.api.dialects.clients import KEY, QUESTION, TOO_LONG, URL, asked, get_weather
from tests.api.dialects.script import ANSWER, THOUGHT


class Place(pydantic.BaseModel):
    city: str


def ask(text):
    return {"model": "chat", "max_tokens": 100, "messages": [{"role": "user", "content": text}]}


client = anthropic.Anthropic(base_url=URL, api_key=KEY)
reply = client.messages.create(**ask("Greet me."))
assert (reply.content[0].text, reply.stop_reason) == ("Hello.", "end_turn")
counted = client.messages.count_tokens(model="chat", messages=ask("Greet me.")["messages"])
assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
assert client.messages.parse(**ask("Which city?"), output_format=Place).parsed_output.city == "Oslo"

tool = anthropic.beta_tool(get_weather)
with client.messages.stream(**ask(QUESTION), tools=[tool.to_dict()]) as stream:
    reply = stream.get_final_message()
thought, call = reply.content
assert (thought.thinking, call.input, reply.stop_reason) == (THOUGHT, {"city": "Zürich"}, "tool_use")
last = client.beta.messages.tool_runner(**ask(QUESTION), tools=[tool]).until_done()
assert (last.content[0].text, asked) == (ANSWER, ["Zürich"])

assert "chat" in [model.id for model in client.models.list()]
with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1024 maximum"):
    client.messages.create(**ask(TOO_LONG))
with pytest.raises(anthropic.AuthenticationError) as refused:
    client.with_options(api_key="wrong").messages.create(**ask("Hi"))
assert refused.value.body["error"]["type"] == "authentication_error"
