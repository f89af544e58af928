"""A loopback server without a key, called by web pages and by programs that resemble them."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import sync_playwright

from tests.api.helpers import refusal
from tests.support import start_server
from tokenloom._api.transport.browsers import Origins
from tokenloom._protocol.errors import StartupError

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# Names under .test resolve to loopback, and no other name resolves.
ONLY_LOOPBACK = [
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
]
IMAGE = """url => new Promise(done => {
    const image = Object.assign(new Image(), {referrerPolicy: "no-referrer", onload: done, onerror: done});
    image.src = url;
}).then(() => {})"""
FETCH = """([url, options]) =>
    fetch(url, options).then(async reply => [reply.status, await reply.text()], () => null)"""
ABORT_ALL = {"method": "POST", "body": '{"abort_all": true}'}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The port of a web site, which has whatever name it is called by."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def port(site):
    with start_server(
        "--threads", 1, "--cors-origins", f"http://Friend.test:{site}/", "http://own.test:*"
    ) as server:
        yield httpx.URL(server.url).port
        assert not httpx.get(f"{server.url}/is_sleeping", timeout=120).json()["is_sleeping"]


@pytest.fixture(scope="module")
def page():
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=ONLY_LOOPBACK).new_page()
        page.set_default_timeout(120_000)
        yield page


def status_seen(page, url, script, argument):
    """What the server answered, which the page itself may not be able to see."""
    session = page.context.new_cdp_session(page)
    statuses = []
    session.on("Network.responseReceivedExtraInfo", lambda event: statuses.append(event["statusCode"]))
    session.send("Network.enable")
    page.evaluate(script, argument)
    for _ in range(1000):
        if statuses:
            session.detach()
            return statuses[0]
        page.wait_for_timeout(20)
    raise AssertionError(f"{url} was not answered")


@pytest.mark.parametrize("visited", ["stranger.test", "localhost"])
def test_another_site_gets_403_by_any_name_of_the_server(page, site, port, visited):
    page.goto(f"http://{visited}:{site}/")
    page.wait_for_load_state("networkidle")
    for name in ("127.0.0.1", "localhost", "rebound.test", "own.test"):
        for path in ("/release_memory_occupation", "/flush_cache"):
            url = f"http://{name}:{port}{path}"
            assert status_seen(page, url, IMAGE, url) == 403, url
        url = f"http://{name}:{port}/abort_request"
        assert status_seen(page, url, FETCH, [url, ABORT_ALL | {"mode": "no-cors"}]) == 403, url


def test_a_page_whose_name_now_resolves_to_loopback_reads_and_does_nothing(page, port):
    response = page.goto(f"http://rebound.test:{port}/")
    assert response.status == 403 and f"--cors-origins http://rebound.test:{port}" in response.text()
    disguised = {"referrerPolicy": "no-referrer", "headers": {"user-agent": "curl/8", "accept-language": ""}}
    for call in (
        ["/server_info", disguised],
        ["/release_memory_occupation", disguised],
        ["/abort_request", ABORT_ALL],
    ):
        assert page.evaluate(FETCH, call)[0] == 403


def test_a_listed_origin_streams_and_reads_errors_but_makes_no_admin_call(page, site, port):
    page.goto(f"http://friend.test:{site}/")

    def call(path, body):
        headers = {"content-type": "application/json", "authorization": "Bearer x", "x-stainless-os": "any"}
        options = {"method": "POST", "headers": headers, "body": body}
        return page.evaluate(FETCH, [f"http://127.0.0.1:{port}{path}", options])

    status, text = call("/v1/completions", '{"prompt": "Hi", "max_tokens": 2, "stream": true}')
    assert status == 200 and text.endswith("data: [DONE]\n\n")
    assert [call(path, "{")[0] for path in ("/v1/completions", "/none", "/pause_generation")] == [
        400,
        404,
        403,
    ]
    page.goto(f"http://stranger.test:{site}/")
    assert call("/tokenize", '{"prompt": "Hi"}') is None


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "own.test"])
def test_the_built_in_page_opens_from_a_link_and_calls_the_server(page, site, port, name):
    page.goto(f"http://stranger.test:{site}/")
    with page.expect_navigation() as navigation:
        page.evaluate("url => { location = url }", f"http://{name}:{port}/")
    assert navigation.value.status == 200
    assert (
        page.evaluate(FETCH, ["/page/state", {}])[0]
        == page.evaluate(FETCH, ["/abort_request", ABORT_ALL])[0]
        == 200
    )


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"},
        {"user-agent": "Mozilla/5.0 (Windows NT 10.0; Microsoft Windows 10.0.22631; en-US) PowerShell/7.4.1"},
        {"x-forwarded-for": "192.0.2.1", "x-forwarded-host": "llm.test", "via": "1.1 proxy"},
    ],
)
def test_programs_keep_every_route_through_a_proxy(port, headers):
    with httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers=headers | {"host": "llm.test"}, timeout=120
    ) as http:
        for path in ("/health", "/v1/models", "/flush_cache?timeout=60", "/resume_memory_occupation"):
            assert http.get(path).status_code == 200
        assert http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200


def test_an_origin_must_match_whole_and_an_application_is_no_page(port):
    def post(origin):
        url = f"http://127.0.0.1:{port}/tokenize"
        return httpx.post(url, json={"prompt": "Hi"}, headers={"origin": origin}, timeout=120)

    for origin in (
        "null",
        "file://",
        "http://own.test.other.test:80",
        "https://own.test:1",
        "http://localhost:1",
    ):
        assert f"--cors-origins {origin}" in refusal(post(origin), 403)
        assert "access-control-allow-origin" not in post(origin).headers
    assert post("tauri://localhost").status_code == 200


def test_no_origin_is_listed_by_default_and_a_bad_one_is_refused():
    headers = {b"origin": b"https://chat.test"}
    assert not Origins().reply_headers(headers)
    for patterns in (["*"], ["https://*.test"], ["http://a.test, https://chat.test:443"]):
        assert (
            dict(Origins(patterns).reply_headers(headers))[b"access-control-allow-origin"]
            == headers[b"origin"]
        )
    for pattern in ("chat.test", "https://chat.test/app"):
        with pytest.raises(StartupError, match="--cors-origins"):
            Origins([pattern])
