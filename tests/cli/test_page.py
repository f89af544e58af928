"""The page, in Chromium."""

import math
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli.helpers import KEY
from tests.frontend.pooling.samples import MINILM
from tests.support import MODEL_ID, download_model, start_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MARKUP = "<img src=x onerror=alert(1)><b>é😀</b>"
PATIENCE_MS = 120_000

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a breach of the policy, or a request to a second origin."""
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    problems, origins = [], set()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda entry: "Failed to load resource" in entry.text or problems.append(entry.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not problems and len(origins) == 1


def unlock(page, server):
    page.goto(server.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(KEY + "\n")
    expect(page.get_by_label("Message")).to_be_focused()


def add_to_requests(page, **fields):
    def amend(route):
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route("**/v1/chat/completions", amend)


def reading(page, title):
    return page.get_by_role("figure", name=title).locator("strong")


def test_the_numbers_need_the_key_and_the_page_has_a_strict_policy(page, locked_server):
    assert httpx.get(f"{locked_server.url}/page/state").status_code == 401
    response = page.goto(locked_server.url)
    policy = response.headers["content-security-policy"]
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    assert MODEL_ID not in response.text()
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key was refused.")
    expect(page.get_by_role("main")).to_be_hidden()


def test_chat_by_keyboard_shows_the_apis_probabilities_and_feeds_the_plots(page, locked_server):
    unlock(page, locked_server)
    page.get_by_label("Max tokens").fill("6")
    page.get_by_label("Seed").fill("7")
    page.get_by_label("Message").fill("Tell a story.")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(page.locator(".reply footer")).to_contain_text("6 tokens")
    body = sent.value.post_data_json | {"stream": False, "stream_options": None}
    headers = {"Authorization": f"Bearer {KEY}".encode()}
    (choice,) = httpx.post(sent.value.url, json=body, headers=headers, timeout=120).json()["choices"]
    assert page.locator(".text").text_content() == choice["message"]["content"]

    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    entry = choice["logprobs"]["content"][1]
    expect(page.locator(".token.chosen")).to_have_text(entry["token"])
    percents = [100 * math.exp(rival["logprob"]) for rival in entry["top_logprobs"]]
    shares = [f"{percent:.1f}%" if percent >= 0.1 else "<0.1%" for percent in percents]
    assert page.locator(".rival span").all_text_contents()[:5] == shares

    for title in "First token", "Between tokens", "Cache hits":
        expect(reading(page, title)).not_to_have_text("\u2013")
    page.get_by_label("Message").fill("Go on.")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    said = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert said == ["Tell a story.", choice["message"]["content"], "Go on."]


def test_model_and_user_text_stay_text_on_a_narrow_dark_screen(page, locked_server):
    page.set_viewport_size({"width": 340, "height": 640})
    unlock(page, locked_server)
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    add_to_requests(page, regex=MARKUP.replace("(", r"\(").replace(")", r"\)"))
    page.get_by_label("Message").fill(MARKUP + "w" * 60)
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".reply footer")).to_contain_text("tokens/s")
    assert page.locator(".user, .text").all_text_contents() == [MARKUP + "w" * 60, MARKUP]
    assert page.locator("img, b").count() == 0
    assert page.locator("html").evaluate("root => root.scrollWidth") == 340


def test_a_lone_token_that_is_part_of_a_character_is_spelled_as_the_api_does(page, locked_server):
    unlock(page, locked_server)
    add_to_requests(page, regex="😀", max_tokens=1)
    page.keyboard.type("Hi\n")
    page.locator(".picked").wait_for()
    assert page.locator(".picked code").text_content().startswith(r"bytes:\xf0")
    assert page.locator(".reply footer").text_content().startswith("1 token ")


def test_escape_stops_a_reply_and_a_refusal_is_shown(page, locked_server):
    unlock(page, locked_server)
    add_to_requests(page, ignore_eos=True)
    page.keyboard.type("Hi\n")
    expect(page.get_by_role("figure", name="Queue")).to_contain_text("1 running")
    page.keyboard.press("Escape")
    expect(page.locator(".reply footer")).to_contain_text("stopped")
    expect(page.get_by_role("figure", name="Queue")).to_contain_text("0 running")
    page.get_by_label("Message").fill("long " * 2000)
    page.keyboard.press("Enter")
    expect(page.locator(".reply .problem")).to_contain_text("1024")


def test_a_model_that_cannot_chat_says_so_and_each_replica_has_its_line(page):
    flags = "--dp-size", 2, "--threads", 1, "--served-model-name", MARKUP
    with start_server(*flags, model=download_model(MINILM)) as server:
        page.goto(server.url)
        expect(page.get_by_text("This model cannot chat")).to_contain_text("embedding model")
        expect(page.get_by_label("Message")).to_be_disabled()
        expect(page.locator("#model")).to_have_text(MARKUP)
        expect(page.get_by_role("figure", name="KV use").locator("g")).to_have_count(2)
        body = {"input": "A cat.", "routed_dp_rank": 1}
        httpx.post(f"{server.url}/v1/embeddings", json=body, timeout=120).raise_for_status()
        line = page.get_by_role("figure", name="First token").locator("g")
        expect(line).to_have_attribute("data-replica", "1")
    expect(page.get_by_role("status")).to_have_text("unreachable")
