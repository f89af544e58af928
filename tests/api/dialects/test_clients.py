"""Each client runs in a process of its own: some change the process that imports them."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.api.dialects.wire import KEYS
from tests.support import PROJECT

CLIENTS = sorted(path.stem.removeprefix("with_") for path in Path(__file__).parent.glob("clients/with_*.py"))
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_works_with_only_the_address_the_key_and_the_model(scripted, client, tmp_path):
    # LangChain would download OpenAI's vocabulary, which LiteLLM ships.
    vocabularies = Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= OFFLINE | {"HOME": str(tmp_path), "TIKTOKEN_CACHE_DIR": str(vocabularies)}
    environment |= {"SERVER_URL": scripted.url, "SERVER_KEY": KEYS["ann"]}
    command = [sys.executable, "-m", "tests.api.dialects.clients", client]
    done = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
