"""A caller's guess at a reply, such as the old text of a file that is being edited."""

from typing import Literal

import msgspec


class TextPart(msgspec.Struct):
    text: str
    type: Literal["text"] = "text"


class PredictedContent(msgspec.Struct):
    """OpenAI's form."""

    content: str | list[TextPart]
    type: Literal["content"] = "content"


Prediction = str | list[int] | PredictedContent


class PredictionCounts(msgspec.Struct, frozen=True):
    """The prediction's tokens that the reply followed, and the rest of them."""

    accepted: int
    rejected: int


def text_or_tokens(prediction: Prediction) -> str | list[int]:
    if not isinstance(prediction, PredictedContent):
        return prediction
    content = prediction.content
    return content if isinstance(content, str) else "".join(part.text for part in content)
