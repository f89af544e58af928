import pytest

import tokenloom


@pytest.fixture(scope="module")
def engine(model_dir):
    processors = ["force=tests.engine.processors:force"]
    with tokenloom.Engine(model_dir, context_length=2048, logit_processors=processors) as running:
        yield running
