"""The page, in Chromium."""

import io
import json
import math
import shutil

import httpx
import pytest
from PIL import Image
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


class Script:
    """The real page, with scripted answers in place of a model's."""

    def __init__(self, page, server, **state):
        self.page, self.sent, self.replies, self.frozen = page, [], [], False
        self.state = {"models": ["m"], "takes_images": False} | state
        page.route("**/v1/chat/completions", self._answer)
        page.route("**/page/state*", self._report)
        unlock(page, server)

    def say(self, text, *reply):
        self.replies += reply
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")
        self.wait()

    def wait(self):
        expect(self.page.locator(".reply").last).to_have_attribute("aria-busy", "false")

    def _report(self, route):
        if self.frozen:
            return
        if "authorization" not in route.request.headers:
            return route.fulfill(status=401, json={})
        totals = {"replica": 0, "running": 1, "waiting": 2, "kv_use": 0.5}
        model = route.request.url.partition("?model=")[2] or "m"
        fixed = {"model": model, "facts": [], "status": "ready", "seconds": 1, "replicas": [totals]}
        route.fulfill(json=fixed | self.state)

    def _answer(self, route):
        """A reply is a list of deltas, each with its tokens' bytes and logprobs."""
        self.sent.append(route.request.post_data_json)
        if not self.replies:
            return route.abort()
        if (reply := self.replies.pop(0)) is None:
            return None  # it never begins
        choices = []
        for delta, *tokens in reply:
            entries = [
                {"token": repr(token), "bytes": list(token), "logprob": logprob, "top_logprobs": []}
                for token, logprob in tokens
            ]
            choices.append({"delta": delta, "logprobs": {"content": entries}})
        choices.append({"delta": {}, "finish_reason": "stop"})
        events = [json.dumps({"choices": [choice]}) for choice in choices]
        route.fulfill(body="".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]))


def words(text, kind="content"):
    return [({kind: text[at : at + 3]}, (text[at : at + 3].encode(), -0.5)) for at in range(0, len(text), 3)]


MARKDOWN = """\
# Title

Some **bold**, `a<b>` and [a link](https://example.com/a), [no link](javascript:alert(1)),
![no image](https://example.com/a.png) <img src=x onerror=alert(1)> snake_case_name 2 * 3 * 4

1. one
   - inner
2. two

| a | b |
|---|---|
| 1 | 2 |

```html
<script>alert("**" + LONG)</script>
```""".replace("LONG", "x" * 80)


def test_markdown_and_reasoning_are_shown_safely_on_a_phone_and_survive_a_reload(page, locked_server):
    page.set_viewport_size({"width": 320, "height": 568})
    script = Script(page, locked_server)
    script.say("Hi", words("Let me see.", "reasoning_content") + words(MARKDOWN))
    for _ in range(2):
        text = page.locator(".text")
        for selector, expected in {
            "h3": ["Title"],
            "strong": ["bold"],
            "em, img, script, b": [],
            "p > code": ["a<b>"],
            "ol > li > ul > li": ["inner"],
            "th, td": ["a ", "b ", "1 ", "2 "],
            "pre": [MARKDOWN.split("\n")[-2]],
        }.items():
            assert [one.lstrip() for one in text.locator(selector).all_text_contents()] == expected
        links = [link.get_attribute("href") for link in text.locator("a").all()]
        assert links == ["https://example.com/a", "https://example.com/a.png"]
        assert text.locator("pre .token").count() > 20
        expect(page.locator(".thought")).to_be_hidden()
        page.get_by_text("Reasoning").click()
        expect(page.locator(".thought")).to_have_text("Let me see.")
        assert page.locator("html").evaluate("root => root.scrollWidth") == 320
        assert page.locator("#messages").bounding_box()["height"] > 300
        unlock(page, locked_server)  # loads the page again
    assert KEY not in page.evaluate("JSON.stringify(localStorage)")
    page.get_by_text("Settings").click()
    page.get_by_label("System").fill("One.\nTwo.")
    assert page.get_by_label("System").bounding_box()["width"] > 250
    script.say("More", words("Yes."))
    said = [(one["content"], one.get("reasoning_content")) for one in script.sent[-1]["messages"]]
    assert said == [("One.\nTwo.", None), ("Hi", None), (MARKDOWN, "Let me see."), ("More", None)]


def test_what_is_shown_is_what_is_sent_after_a_failure_a_retry_and_an_edit(page, locked_server):
    script = Script(page, locked_server)

    def last_sent():
        return [message["content"] for message in script.sent[-1]["messages"]]

    script.say("one")
    expect(page.locator(".reply .problem")).to_contain_text("Check that it is running, then retry")
    colors = page.locator(".problem:visible, #facts").evaluate_all(
        "all => all.map(e => getComputedStyle(e).color)"
    )
    assert len(set(colors)) == 2
    script.say("two", words("2"))
    assert last_sent() == ["one", "two"]
    script.replies.append(words("II"))
    page.get_by_role("button", name="Retry").last.click()
    expect(page.locator(".text").last).to_have_text("II")
    assert last_sent() == ["one", "two"]
    script.replies.append(words("1"))
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited text").fill("uno")
    page.keyboard.press("Enter")
    expect(page.locator(".user, .text")).to_have_text(["uno", "1"])
    assert last_sent() == ["uno"]
    page.get_by_role("button", name="New chat").click()
    unlock(page, locked_server)
    assert page.locator(".user").count() == 0


def test_a_double_click_and_a_cancelled_composition_leave_the_reply_running(page, locked_server):
    Script(page, locked_server).replies.append(None)
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").dblclick()
    page.get_by_label("Message").dispatch_event("keydown", {"key": "Escape", "isComposing": True})
    assert page.locator(".reply").get_attribute("aria-busy") == "true"
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer")).to_contain_text("stopped")


def test_the_inspector_follows_the_latest_reply_and_rates_a_character_by_all_its_tokens(page, locked_server):
    script = Script(page, locked_server)
    script.say("Hi", words("Yes."))
    script.say(
        "Smile", [({}, (b"\xf0\x9f", math.log(0.1))), ({"content": "😀"}, (b"\x98\x80", math.log(0.5)))]
    )
    expect(page.locator(".token.chosen")).to_have_text("😀")
    expect(page.locator(".picked")).to_have_text('"😀"5.0%')


def test_the_chosen_model_gets_the_attached_image(page, locked_server):
    script = Script(page, locked_server, models=["m", "other"], takes_images=True)
    page.get_by_label("Model").select_option("other")
    Image.new("RGB", (8, 8), "red").save(image := io.BytesIO(), "PNG")
    files = {"a.png": image.getvalue(), "b.png": b"not an image"}
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator("#note")).to_contain_text("b.png is not an image")
    script.say("What is it?", words("Red."))
    picture, text = script.sent[0]["messages"][0]["content"]
    assert script.sent[0]["model"] == "other" and text["text"] == "What is it?"
    unlock(page, locked_server)
    expect(page.get_by_label("Model")).to_have_value("other")
    assert page.locator(".question img").get_attribute("src") == picture["image_url"]["url"]


def test_a_frozen_server_is_unreachable_and_leaves_a_gap_in_the_plots(page, locked_server):
    script = Script(page, locked_server)
    expect(reading(page, "Queue")).to_have_text("2")
    script.frozen = True
    expect(page.get_by_role("status")).to_have_text("unreachable")
    expect(reading(page, "Queue")).to_have_text("\u2013")
    script.frozen = False
    expect(page.get_by_role("figure", name="Queue").locator(".trace")).to_have_count(2)
