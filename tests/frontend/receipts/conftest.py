import json

import pytest

from tests.release import checkpoints
from tests.release.replies import open_engine

# It tells of tools and thoughts, so that chats are parsed for both.
TEMPLATE = (
    '{% if tools %}Write <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if think %}<think>{% endif %}"
    "{# </think> #}"
)
PARSERS = {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    folder = checkpoints.save(tmp_path_factory.mktemp("receipts") / "llama", "llama")
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="package")
def adapter(tmp_path_factory):
    return checkpoints.save_adapter(tmp_path_factory.mktemp("receipts") / "adapter")


@pytest.fixture(scope="package")
def engine(llama, adapter):
    with open_engine(llama, lora_paths={"tuned": str(adapter)}, **PARSERS) as engine:
        yield engine
