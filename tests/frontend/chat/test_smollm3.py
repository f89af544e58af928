"""SmolLM3's own tokenizer and template, with no parser flags: a scripted worker, and the `openai` client."""

import asyncio
import json

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.frontend.chat.checkpoints import WEATHER, user
from tests.frontend.scripted import ScriptedWorker, in_loop
from tokenloom._api.access import Access
from tokenloom._api.service import Service, Services
from tokenloom._api.transport.http import make_app
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._frontend.chat import Chat
from tokenloom._frontend.requests.budget import Budget
from tokenloom._hub import resolve_tokenizer
from tokenloom._protocol.worker import Finish

END, VOCABULARY = 128012, 128256
QUESTION = user("Is it cold in Oslo?")
REASONING = "<think>\nI need <tool_call> here.\n</think>\n"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
STRICT = {"type": "function", "function": {**WEATHER["function"], "strict": True}}


class Smol:
    def __init__(self):
        folder = resolve_tokenizer("HuggingFaceTB/SmolLM3-3B")
        self.tokenizer = Tokenizer(folder)
        self.reference = AutoTokenizer.from_pretrained(folder)
        self.compiler = GrammarCompiler(str(folder), VOCABULARY, [END])

    async def ask(self, written, messages=(QUESTION,), stream=False, **fields):
        """What the worker was sent, and the client's view of a reply in which the model writes `written`."""
        worker = ScriptedWorker(self.tokenizer, vocabulary=VOCABULARY, context=2048, family="smollm3")
        services = Services.of(Service(worker.frontend, Chat(worker.frontend)))
        app = make_app(services, Access(None, None, "127.0.0.1"), Budget(1))
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app))
        async with openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1", api_key="none", http_client=http
        ) as client:

            async def call():
                if not stream:
                    return await client.chat.completions.create(model="default", messages=messages, **fields)
                async with client.chat.completions.stream(
                    model="default", messages=messages, **fields
                ) as events:
                    return await events.get_final_completion()

            answer = asyncio.create_task(call())
            while not (worker.submits or answer.done()):
                await asyncio.sleep(0.001)
            for token in self.tokenizer.encode(written, False) if worker.submits else answer.result():
                worker.say([token])
                await asyncio.sleep(0)
            worker.say([END], Finish("stop", matched=END))
            return worker.submits[0], (await answer).choices[0]

    def allows(self, submit, written):
        matcher, _ = self.compiler.matcher(submit.sampling.grammar)
        tokens = self.tokenizer.encode(written, False)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def expected_prompt(self, messages, **variables):
        return self.reference.apply_chat_template(messages, add_generation_prompt=True, **variables)[
            "input_ids"
        ]


@pytest.fixture(scope="module")
def smol():
    return Smol()


@pytest.mark.parametrize("stream", [False, True])
@in_loop
async def test_it_reasons_and_calls_a_tool_and_reads_the_result(smol, stream):
    submit, choice = await smol.ask(REASONING + CALL, stream=stream, tools=[STRICT if stream else WEATHER])
    assert submit.prompt == smol.expected_prompt([QUESTION], tools=[STRICT if stream else WEATHER])
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert choice.message.reasoning_content == "I need <tool_call> here."
    assert choice.finish_reason == "tool_calls" and not choice.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "-3 C"}
    submit, choice = await smol.ask(
        "<think>\nCold.\n</think>\nYes.", [QUESTION, choice.message, result], tools=[WEATHER]
    )
    history = smol.tokenizer.decode(submit.prompt, False)
    assert (
        f"assistant\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\n-3 C\n</tool_response>" in history
    )
    assert (choice.message.reasoning_content, choice.message.content) == ("Cold.", "Yes.")


@pytest.mark.parametrize(
    ("system", "fields"),
    [
        ([{"role": "system", "content": "Be brief. /no_think"}], {}),
        ([], {"reasoning_effort": "none"}),
        ([], {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
    ],
)
@in_loop
async def test_reasoning_can_be_turned_off(smol, system, fields):
    submit, choice = await smol.ask(CALL, [*system, QUESTION], tools=[WEATHER], **fields)
    assert submit.prompt == smol.expected_prompt([*system, QUESTION], tools=[WEATHER], enable_thinking=False)
    assert choice.finish_reason == "tool_calls" and not hasattr(choice.message, "reasoning_content")


@in_loop
async def test_a_strict_tool_leaves_the_model_free_to_reason_first(smol):
    submit, _ = await smol.ask(CALL, tools=[STRICT])
    reasoning = "<think>\nHm.\n</think>\n"
    assert all(smol.allows(submit, text) for text in (reasoning + CALL, reasoning + "Yes.", CALL, "Yes."))
    assert not smol.allows(submit, reasoning + CALL.replace('"Oslo"', "1"))


@in_loop
async def test_a_forced_call_takes_the_models_own_tokens(smol):
    submit, choice = await smol.ask(CALL, tools=[WEATHER], tool_choice="required")
    assert smol.allows(submit, CALL) and not smol.allows(submit, "Yes.")
    assert choice.finish_reason == "tool_calls"
