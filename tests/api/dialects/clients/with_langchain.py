import pydantic
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.api.dialects.clients import KEY, QUESTION, TOO_LONG, URL, get_weather
from tests.api.dialects.script import ANSWER


class Place(pydantic.BaseModel):
    city: str


server = {"base_url": f"{URL}/v1", "api_key": KEY}
weather = tool(get_weather)
for api in {}, {"use_responses_api": True}:
    model = ChatOpenAI(model="chat", **server, **api)
    first = model.bind_tools([weather]).invoke(QUESTION)
    history = [QUESTION, first, weather.invoke(first.tool_calls[0])]
    assert "".join(chunk.text for chunk in model.bind_tools([weather]).stream(history)) == ANSWER
    assert model.with_structured_output(Place).invoke("Which city?") == Place(city="Oslo")
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)

with pytest.raises(Exception, match="check_embedding_ctx_length=False"):
    OpenAIEmbeddings(model="embed", **server).embed_query("Bananas are photosynthetic.")
embedder = OpenAIEmbeddings(model="embed", **server, check_embedding_ctx_length=False)
assert len(embedder.embed_query("Bananas are photosynthetic.")) == 384
