"""Everything that 813c91a offered is still there. Additions are free."""

import httpx
import pytest

from tests.release import surface
from tests.release.replies import recorded

RELEASED = recorded("surface")


def assert_kept(part, today):
    lost = {name: (then, today.get(name)) for name, then in RELEASED[part].items() if today.get(name) != then}
    assert not lost, f"as released, and today: {lost}"


@pytest.fixture(scope="module")
def get(llama, start_server):
    with start_server("--threads", 1, "--max-total-tokens", 2048, model=llama) as server:
        yield lambda path: httpx.get(server.url + path, timeout=60).raise_for_status().json()


def test_python_names():
    assert_kept("python", surface.python_names())


def test_flags():
    assert_kept("flags", surface.flags())


def test_routes_and_their_request_fields(get):
    assert_kept("routes", surface.routes(get("/openapi.json")))


@pytest.mark.parametrize("path", ["/server_info", "/model_info"])
def test_the_keys_of(get, path):
    assert_kept(path, surface.keys(path, get(path)))


def test_the_defaults_of_the_engine(get):
    assert_kept("defaults", get("/server_info"))
