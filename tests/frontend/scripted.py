"""A frontend whose worker says what the test tells it to."""

import asyncio
import functools

from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.desired_state import DesiredState
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.sampling import SamplerOptions
from tokenloom._protocol.worker import Abort, Finish, Output, Ready, StepOutputs, Submit, TokenLogprob

END = 2
CONTEXT = 512
VOCABULARY = 49152


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def request(text="Hi", **fields):
    """Takes the fields of a request and of its sampling together."""
    sampling = {name: fields.pop(name) for name in SamplingParams.__struct_fields__ if name in fields}
    return GenerationRequest(text=text, sampling=SamplingParams(**sampling), **fields)


class ScriptedWorker:
    def __init__(
        self, tokenizer, pool=4096, vocabulary=VOCABULARY, context=CONTEXT, family="llama", **defaults
    ):
        self.submits = []
        self.aborted = []
        info = Ready(
            model_type=family,
            architectures=[],
            vocab_size=vocabulary,
            hidden_size=2,
            context_length=context,
            max_total_tokens=pool,
            max_sequence_tokens=min(context, pool),
            threads=1,
            isa="scalar",
            numerics="test",
        )
        config = EngineConfig(model_path="scripted")
        self.state = DesiredState.at_start(config, info.weights_identity)
        self.frontend = Frontend(
            config, info, tokenizer, Defaults(end_tokens=(END,), sampling=SamplerOptions(**defaults)), self
        )

    def listen(self, on_message):
        self.deliver = on_message

    def send(self, messages):
        for message in messages:
            if isinstance(message, Submit):
                self.submits.append(message)
            elif isinstance(message, Abort):
                self.aborted += message.ids

    def say(self, tokens, finish=None, id=None, **fields):
        """One output, for the latest sequence unless `id` names another."""
        id = self.submits[-1].id if id is None else id
        logprobs = [TokenLogprob(token, -1.0) for token in tokens]
        self.deliver(StepOutputs([Output(id, list(tokens), logprobs, finish=finish, **fields)]))

    async def reply(self, asked, tokens, tokens_a_step=1):
        """The deltas for a worker that writes `tokens` to the end, too fast to notice an abort."""
        generation = await self.frontend.generate([asked])
        steps = [tokens[start : start + tokens_a_step] for start in range(0, len(tokens), tokens_a_step)]
        for step in steps[:-1]:
            self.say(step)
        self.say(steps[-1], Finish("stop", matched=END) if tokens[-1] == END else Finish("length"))
        return [delta async for delta in generation]
