"""Each declared option is taken by every API, and reaches the worker's message."""

import msgspec
import pytest

from tokenloom._api.bodies import convert
from tokenloom._api.openai.chat import ChatRequest
from tokenloom._api.sglang.generate_request import GenerateRequest
from tokenloom._cli.flags import parse_arguments
from tokenloom._engine.arguments import OPTION_NAMES, Options, to_requests
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import SamplingParams
from tokenloom._protocol.sampling import SAMPLER_OPTIONS, SamplerOptions, checked_options
from tokenloom._protocol.worker import Sampling

NUMBERS = {
    name: {int: 3, float: 0.5}[one.type] for name, one in SAMPLER_OPTIONS.items() if one.type in (int, float)
}


@pytest.mark.parametrize(("name", "value"), NUMBERS.items())
def test_an_option_reaches_the_worker_through_every_api(name, value):
    [native], _ = convert({"text": "Hi", "sampling_params": {name: value}}, GenerateRequest).split_batch()
    openai, _ = convert({"messages": [], name: value}, ChatRequest).settings(1, None)
    [(engine, _)] = to_requests("Hi", {name: value})
    for request in native, openai, engine:
        sent = msgspec.msgpack.encode(Sampling(seed=0, **checked_options(request.sampling, SamplerOptions())))
        assert msgspec.msgpack.decode(sent) == {"seed": 0, name: value}
    assert vars(parse_arguments(["chat", "m", f"--{name.replace('_', '-')}", str(value)]))[name] == value


@pytest.mark.parametrize("name", [name for name, value in NUMBERS.items() if isinstance(value, float)])
def test_no_rule_lets_nan_through(name, capsys):
    with pytest.raises(RequestError, match=f"^{name} must be .*, not nan"):
        checked_options(SamplingParams(**{name: float("nan")}), SamplerOptions())
    with pytest.raises(SystemExit):
        parse_arguments(["chat", "m", f"--{name.replace('_', '-')}", "nan"])
    assert SAMPLER_OPTIONS[name].option.rule in capsys.readouterr().err


def test_the_engine_has_a_type_hint_for_every_option():
    assert set(Options.__annotations__) == set(OPTION_NAMES)
