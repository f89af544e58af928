"""The page's picker and attachments, against a server of two models."""

import json

import pytest
from playwright.sync_api import expect

from tests.cli.test_page import CHROMIUM, browser, page  # noqa: F401
from tests.frontend.images.pictures import noise, saved
from tests.support import start_server


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_an_image_reaches_the_model_that_is_picked(page, tiny, model_dir, tmp_path):  # noqa: F811
    shared = {"context-length": 1024, "max-total-tokens": 2048}
    models = [
        {"model": str(folder), "served-model-name": name, **shared}
        for name, folder in (("reads", model_dir), ("sees", tiny.folder))
    ]
    (tmp_path / "config.json").write_text(json.dumps({"models": models}))
    with start_server("--threads", 1, model=f"--config={tmp_path / 'config.json'}") as server:
        page.goto(server.url)
        expect(page.get_by_label("Model")).to_have_value("reads")
        expect(page.get_by_label("Attach images")).to_be_hidden()
        page.get_by_label("Model").select_option("sees")
        expect(page.get_by_label("Attach images")).to_be_visible()
        image = {"name": "a.png", "mimeType": "image/png", "buffer": saved(noise(9, 9, 1), "PNG")}
        page.locator("#files").set_input_files([image])
        expect(page.get_by_label("Remove this image")).to_be_visible()
        page.get_by_label("Max tokens").fill("2")
        page.get_by_role("button", name="Send").click()
        footer = page.locator(".reply[aria-busy=false] footer")
        assert "reached the length limit" in footer.text_content()

        page.get_by_label("Model").select_option("reads")
        page.get_by_role("button", name="Retry").click()
        expect(footer).to_contain_text("This model takes no images")
