"""An image gives the same tokens in every dialect."""

import httpx

from tests.api.helpers import post
from tests.frontend.images.pictures import data_url, noise, user


def test_every_dialect_reads_an_image_alike(tiny, start_server):
    picture = noise(50, 40)
    url, options = data_url(picture), {"seed": 1, "max_tokens": 4, "return_receipt": True}
    data = url.partition(",")[2]
    parts = [
        {"type": "input_image", "image_url": url, "detail": "original"},
        {"type": "input_text", "text": "Hi"},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": data}
    turn = {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hi"}]}
    ollama = {"options": options, "stream": False}
    with (
        start_server("--threads", 1, "--max-total-tokens", 2048, model=tiny.folder) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        chat = post(
            http, "/v1/chat/completions", messages=[user(picture, "Hi", detail="original")], **options
        )
        for reply in (
            post(http, "/v1/responses", input=[{"role": "user", "content": parts}], **options),
            post(http, "/v1/messages", messages=[turn], **options),
            post(http, "/api/chat", messages=[{"role": "user", "content": "Hi", "images": [data]}], **ollama),
            post(http, "/api/generate", prompt="Hi", images=[data], **ollama),
        ):
            assert reply["receipt"] == chat["choices"][0]["receipt"]
        counted = post(http, "/v1/messages/count_tokens", messages=[turn])
        assert counted == {"input_tokens": chat["usage"]["prompt_tokens"]}
        assert "vision" in post(http, "/api/show")["capabilities"]
