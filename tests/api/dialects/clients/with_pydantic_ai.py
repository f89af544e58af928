import os

from pydantic_ai import Agent

from tests.api.dialects.clients import KEY, QUESTION, URL, asked, get_weather
from tests.api.dialects.script import ANSWER

os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": KEY}
os.environ |= {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}
for model in "openai:chat", "openai-chat:chat", "anthropic:chat":
    agent = Agent(model, tools=[get_weather])
    assert agent.run_sync(QUESTION).output == ANSWER
    assert agent.run_stream_sync(QUESTION).get_output() == ANSWER
assert asked == ["Zürich"] * 6
