import contextlib
import json

import httpx
import numpy as np
import pytest
from safetensors.numpy import save

from tests.frontend.monitor.helpers import HOOKS
from tests.support import PROJECT, copy_model, start_server
from tokenloom import Engine


@pytest.fixture(scope="package", autouse=True)
def importable_hooks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(PROJECT), prepend=":")
        yield


@pytest.fixture(scope="session")
def tiny(model_dir, tmp_path_factory):
    """One random layer behind a real tokenizer."""
    width = 64
    config = json.loads((model_dir / "config.json").read_text())
    config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "head_dim": width}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    matrices = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}_proj": (width, width) for name in matrices}
    shapes |= dict.fromkeys(["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"], width)
    shapes["embed_tokens"] = config["vocab_size"], width
    random = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": random.normal(0, 0.2, size).astype("f") for name, size in shapes.items()
    }
    files = {"config.json": json.dumps(config).encode(), "model.safetensors": save(weights)}
    return copy_model(model_dir, tmp_path_factory.mktemp("tiny"), files)


@pytest.fixture(scope="session")
def serving(tiny):
    """Gives a server of the tiny model, with the hooks, and a client of it."""

    @contextlib.contextmanager
    def serve(*flags, wait=True):
        flags = "--threads", 1, "--speculative-algorithm", "NONE", "--logit-processors", *HOOKS, *flags
        with (
            start_server("--max-total-tokens", 16384, *flags, model=tiny, wait=wait) as server,
            httpx.Client(base_url=server.url, timeout=120) as http,
        ):
            yield server, http

    return serve


@pytest.fixture(scope="session")
def make_engine(tiny):
    def make(**settings):
        return Engine(tiny, threads=1, speculative_algorithm="NONE", max_total_tokens=16384, **settings)

    return make
