import asyncio
import os

from agents import Agent, Runner, function_tool

from tests.api.dialects.clients import KEY, QUESTION, URL, asked, get_weather
from tests.api.dialects.script import ANSWER

os.environ |= {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": KEY}
agent = Agent(name="Forecaster", instructions="Be brief.", model="chat", tools=[function_tool(get_weather)])


async def main():
    assert (await Runner.run(agent, QUESTION)).final_output == ANSWER
    streamed = Runner.run_streamed(agent, QUESTION)
    names = [event.name async for event in streamed.stream_events() if event.type == "run_item_stream_event"]
    assert "tool_called" in names and streamed.final_output == ANSWER


asyncio.run(main())
assert asked == ["Zürich"] * 2
