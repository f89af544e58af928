"""The images among a conversation's content."""

import re

from tokenloom._frontend.chat.conversation import Conversation
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput

_LAYOUT_TOKEN = re.compile(r"<(image|fake_token_around_image|global-img|row_\d_col_\d)>")


def check(conversation: Conversation, model_takes_images: bool) -> None:
    for part in conversation.parts():
        if part.type == "image_url":
            if not model_takes_images:
                raise RequestError("This model takes no images: leave out image_url.", param="messages")
            if part.image_url is None:
                raise RequestError("A content part of type 'image_url' has no image_url.", param="messages")
        elif model_takes_images and (token := _LAYOUT_TOKEN.search(part.text or part.refusal or "")):
            message = f"A message's text holds {token[0]}, which this model reserves for image_url parts."
            raise RequestError(message, param="messages")


def inputs(conversation: Conversation) -> list[ImageInput]:
    urls = [part.image_url for part in conversation.parts() if part.type == "image_url"]
    return [
        ImageInput(url) if isinstance(url, str) else ImageInput(url.url, url.detail == "low")
        for url in urls
        if url is not None
    ]
