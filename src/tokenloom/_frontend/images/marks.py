"""The tokens that stand for images in a prompt."""

import re
from itertools import accumulate

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.images import IMAGE_TOKEN, ImageFormat, Tiling
from tokenloom._protocol.worker import Ready

_TILING_TOKENS = r"<(image|fake_token_around_image|global-img|row_\d_col_\d)>"


class Marks:
    def __init__(self, tiling: ImageFormat, tokenizer: Tokenizer) -> None:
        self.tiling = tiling
        self._tokenizer = tokenizer
        # A model with a `Scaling` is also served as a text model, whose prompts may hold any token.
        self.are_always_reserved = isinstance(tiling, Tiling)
        if isinstance(tiling, Tiling):
            if tokenizer.token_id(IMAGE_TOKEN) != tiling.token_id:
                raise StartupError(
                    f"The tokenizer's {IMAGE_TOKEN} is not the image_token_id, {tiling.token_id}."
                )
            self.id, self._margin, pattern = tiling.token_id, "", _TILING_TOKENS
            self.text = self.in_chat = self._filler = IMAGE_TOKEN
        else:
            self.id, self._margin = tiling.mark_id, tiling.margin
            ids = tiling.mark_id, tiling.opener_id, tiling.token_id, tiling.closer_id
            self.text, opener, self._filler, closer = texts = [tokenizer.token_text(id) for id in ids]
            self.in_chat = self.text if tiling.adds_ends else opener + self.text + closer
            pattern = "|".join(map(re.escape, texts))
        self.reserved = re.compile(pattern)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, False)

    def text_with_margins(self, text: str) -> str:
        """They are added before tokenizing, since a line break beside one joins it in a token."""
        if not self._margin or self._filler in text:
            return text
        return text.replace(self.text, self._margin + self.text + self._margin)

    def ids_with_margins(self, ids: list[int]) -> list[int]:
        if not self._margin or self.tiling.token_id in ids:
            return ids
        margin = self.encode(self._margin)
        return [id for token in ids for id in ([*margin, token, *margin] if token == self.id else [token])]

    def are_laid_out(self, prompt: list[int], image_count: int) -> bool:
        """Whether the prompt has the runs of its images already, and not a mark for each."""
        tiling = self.tiling
        marks, filled = prompt.count(self.id), prompt.count(tiling.token_id)
        if marks == image_count and (self.id == tiling.token_id or not filled):
            return False
        run = tiling.tile_tokens if isinstance(tiling, Tiling) else 1
        if filled % run or filled < image_count * run:
            message = (
                f"The prompt has {marks} {self.text} tokens for {image_count} images, and needs one for each."
            )
            raise RequestError(message, param="image_data")
        return True

    def starts_of_runs(self, prompt: list[int], lengths: list[int]) -> list[int]:
        positions = [position for position, token in enumerate(prompt) if token == self.tiling.token_id]
        *firsts, total = accumulate(lengths, initial=0)
        if len(positions) != total or any(
            positions[first + length - 1] - positions[first] >= length
            for first, length in zip(firsts, lengths, strict=True)
        ):
            sizes = ", ".join(map(str, lengths if len(set(lengths)) > 1 else lengths[:1]))
            raise RequestError(
                f"The prompt's {len(positions)} {self._filler} tokens are not the {len(lengths)} runs of "
                f"{sizes} that its images need; write one {self.text} for each image.",
                param="image_data",
            )
        return [positions[first] for first in firsts]


def marks_of(info: Ready, tokenizer: Tokenizer) -> Marks | str:
    """Or else, why the model takes no images, if there is more to say than that."""
    tiling = info.image_tiling
    if tiling is None:
        return info.image_refusal
    if not isinstance(tiling, Tiling):
        for id in tiling.token_id, tiling.opener_id, tiling.closer_id:
            if id not in tokenizer.added_tokens:
                return f"Its tokenizer has no added token {id}, which config.json names for images."
    return Marks(tiling, tokenizer)
