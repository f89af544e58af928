import pytest

from tokenloom._checkpoints.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokenizer(model_dir):
    return Tokenizer(model_dir)
