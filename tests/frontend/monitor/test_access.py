import httpx
import pytest

from tests.api.helpers import refusal
from tokenloom._api.access import Access
from tokenloom._api.routes import ROUTES
from tokenloom._protocol.errors import RequestError


def status(access, key, admin):
    try:
        access.check(f"Bearer {key}", admin)
    except RequestError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("api_key", "admin_key", "address", "ordinary", "admin"),
    [
        (None, None, "127.0.0.1", [200, 200, 200], [200, 200, 200]),
        (None, None, "::1", [200, 200, 200], [200, 200, 200]),
        (None, None, "0.0.0.0", [200, 200, 200], [403, 403, 403]),
        (None, None, "::", [200, 200, 200], [403, 403, 403]),
        ("user", None, "0.0.0.0", [401, 200, 401], [401, 200, 401]),
        (None, "bóss", "0.0.0.0", [200, 200, 200], [401, 401, 200]),
        ("user", "bóss", "127.0.0.1", [401, 200, 200], [401, 401, 200]),
    ],
)
def test_who_may_call_what(api_key, admin_key, address, ordinary, admin):
    access = Access(api_key, admin_key, address)
    assert [status(access, key, False) for key in ("", "user", "bóss")] == ordinary
    assert [status(access, key, True) for key in ("", "user", "bóss")] == admin


def test_every_admin_route_needs_the_admin_key_and_probes_need_none(serving):
    guarded = [path for route in ROUTES if route.admin for path in route.paths]
    assert {"/start_profile", "/stop_profile", "/update_weights_from_disk"} <= set(guarded)
    user, admin = ({"authorization": f"Bearer {key}"} for key in ("user-secret", "admin-secret"))
    with serving("--api-key", "user-secret", "--admin-api-key", "admin-secret") as (_, http):
        for path in guarded:
            assert "admin key" in refusal(http.post(path, headers=user), 401)
        assert "No profile" in refusal(http.post("/stop_profile", headers=admin))
        assert {http.get(path).status_code for path in ("/health", "/metrics")} == {200}
        info = http.get("/server_info", headers=user)
        assert info.status_code == 200 and "secret" not in info.text


def test_a_web_page_cannot_make_calls_on_a_server_with_no_key(server):
    with httpx.Client(base_url=server.url, timeout=120) as http:
        for headers in ({"origin": "http://elsewhere.test"}, {"sec-fetch-site": "cross-site"}):
            assert "web page" in refusal(http.post("/stop_profile", headers=headers), 403)
            assert "--cors-origins" in refusal(http.get("/v1/models", headers=headers), 403)
        assert "No profile" in refusal(http.get("/stop_profile", headers={"sec-fetch-site": "none"}))


def test_one_rank_takes_any_routed_rank_and_a_flush_any_query(server):
    body = {"text": "a", "data_parallel_rank": 1, "sampling_params": {"max_new_tokens": 1}}
    assert httpx.post(f"{server.url}/generate", json=body, timeout=60).status_code == 200
    assert httpx.post(f"{server.url}/flush_cache?timeout=60&unknown=1", timeout=90).status_code == 200
