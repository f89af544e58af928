import pytest

from tests.support import start_server
from tests.tools.helpers import KEY


@pytest.fixture(scope="package")
def locked_server():
    with start_server("--api-key", KEY, "--threads", 1, "--context-length", 1024) as running:
        yield running
