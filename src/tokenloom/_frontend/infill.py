"""Fill in the middle: a prompt from the text before and after a gap, in the model's own tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest


class _Marks(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    suffix_first: bool = False


_MARKS = (
    _Marks("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Marks("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Marks("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Marks("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    _Marks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Marks("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Marks("<PRE>", "<SUF>", "<MID>"),
    _Marks("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Marks("[PREFIX]", "[SUFFIX]", "", suffix_first=True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>")


class Infill:
    def __init__(self, frontend: Frontend, param: str) -> None:
        """Raises `RequestError`, which names `param`, for a model that has no such tokens."""
        frontend.require_generation()
        self._defaults = frontend.defaults
        self._ids = {token.content: id for id, token in frontend.tokenizer.added_tokens.items()}
        for marks in _MARKS:
            if all(mark in self._ids for mark in marks[:3] if mark):
                self._marks = marks
                return
        message = f"{param} needs a model that fills in the middle, and this one has no tokens for that."
        raise RequestError(message, param=param)

    def prompt(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> str:
        """`files` are the names and texts of others in the project."""
        marks = self._marks
        before, after = marks.prefix + prefix, marks.suffix + suffix
        return (
            self._context(files) + (after + before if marks.suffix_first else before + after) + marks.middle
        )

    def with_stop_tokens(self, request: GenerationRequest) -> GenerationRequest:
        """A chat model's end token is often not the one that ends a gap."""
        sampling = self._defaults.fill(request).sampling
        if sampling.ignore_eos:
            return request
        ends = [self._ids.get(mark) for mark in (*self._marks[:3], *_REPOSITORY, *_FILE, *_ENDS)]
        stops = [*(sampling.stop_token_ids or ()), *(id for id in ends if id is not None)]
        return replace(request, sampling=replace(sampling, stop_token_ids=stops))

    def _context(self, files: Sequence[tuple[str, str]]) -> str:
        repository, separator = (
            next(filter(self._ids.__contains__, one), "") for one in (_REPOSITORY, _FILE)
        )
        if not (files and separator):
            return "".join(f"{name}\n{text}\n\n" for name, text in files)
        listing = "".join(f"{separator}{name}\n{text}" for name, text in (*files, ("current", "")))
        return f"{repository}project\n{listing}" if repository else listing
