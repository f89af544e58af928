import pytest

from tests.cli.helpers import KEY
from tests.support import start_server


@pytest.fixture(scope="package")
def locked_server():
    with start_server("--api-key", KEY, "--threads", 1, "--context-length", 1024) as running:
        yield running
