import json

import httpx
import pytest
from tokenizers import Tokenizer

from tests.api.dialects.wire import KEYS
from tests.frontend.chat.checkpoints import make_checkpoint
from tests.support import copy_model, download_model


@pytest.fixture(scope="session")
def scripted(start_server, model_dir, tmp_path_factory):
    """Serves `chat`, which thinks, calls tools and fills in the middle, and `embed` and `rerank`."""
    folder = tmp_path_factory.mktemp("dialects")
    template = json.loads((model_dir / "tokenizer_config.json").read_text())["chat_template"]
    template += "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    thought = "{{ '<think>' + message.reasoning_content + '</think>' if message.reasoning_content }}"
    template = template.replace("'\n' + message['content']", "'\n'}}" + thought + "{{message['content']")
    markers = "<|fim_prefix|>", "<|fim_suffix|>", "<|file_sep|>", "<|fim_middle|>"
    chat = {
        "model": str(make_checkpoint(model_dir, folder / "chat", template, markers=markers)),
        "served-model-name": "chat",
        "context-length": 1024,
        "max-total-tokens": 8192,
        "logit-processors": ["speak=tests.api.dialects.script:speak"],
        "preferred-sampling-params": {
            "custom_logit_processor": "speak",
            "custom_params": {"tokenizer": str(model_dir / "tokenizer.json")},
            "max_tokens": 64,
        },
    }
    prompts = {"config_sentence_transformers.json": b'{"prompts": {"query": "query: "}}'}
    embedder = copy_model(download_model("sentence-transformers/all-MiniLM-L6-v2"), folder / "embed", prompts)
    embed = {"model": str(embedder), "served-model-name": "embed"}
    rerank = {
        "model": str(download_model("cross-encoder/ms-marco-MiniLM-L6-v2")),
        "served-model-name": "rerank",
    }
    models = [chat, embed | {"truncate-inputs": True}, rerank | {"rerank-format": "cohere"}]
    (folder / "config.json").write_text(json.dumps({"models": models}))
    (folder / "keys.json").write_text(json.dumps(KEYS))
    flags = "--api-keys", folder / "keys.json", "--threads", 1
    with start_server(*flags, model=f"--config={folder / 'config.json'}") as server:
        yield server


@pytest.fixture(scope="session")
def api(scripted):
    with httpx.Client(base_url=scripted.url, headers={"x-api-key": KEYS["ann"]}, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def saying(model_dir):
    """Gives the option that makes the model write a text."""
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    return lambda text: {"custom_params": {"tokens": tokenizer.encode(text).ids}}
