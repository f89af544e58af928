"""Joins a checkpoint's template and formats into one entry point for the server and `Engine`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from tokenloom._frontend.chat.conversation import Conversation, Function
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._frontend.chat.formats import choose_reasoning_format, choose_tool_format, unread_tool_format
from tokenloom._frontend.chat.grammar import GrammarWriter
from tokenloom._frontend.chat.prompt import write_prompt
from tokenloom._frontend.chat.reply_parser import MarkerRemover, Markers, ReasoningParser, ReplyParser
from tokenloom._frontend.chat.template import Template, checkpoint_templates, override_templates
from tokenloom._frontend.chat.tool_parser import ToolCallParser
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.images.marks import marks_of
from tokenloom._frontend.requests.schemas import parse_schema
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.worker import Grammar

_Result = TypeVar("_Result")

# Threads of their own, since they wait for templates, and other work must not wait behind them.
_THREADS = ThreadPoolExecutor(16, "chat")


class Chat:
    def __init__(self, frontend: Frontend) -> None:
        """Raises StartupError for a bad `chat_template` or parser name."""
        config, tokenizer = frontend.config, frontend.tokenizer
        self._require_generation = frontend.require_generation
        self._tokenizer = tokenizer
        self._context_length = frontend.info.context_length
        self._marks = marks_of(frontend.info, tokenizer)
        texts = checkpoint_templates(tokenizer.folder, tokenizer.config, frontend.info.image_tiling)
        if config.chat_template is not None:
            texts = override_templates(config.chat_template, texts)
        named_tokens = tokenizer.named_tokens()
        self._templates = {name: Template(text, named_tokens) for name, text in texts.items()}
        if config.chat_template is not None:
            self._check_templates(config.chat_template)
        all_text = "".join(texts.values())
        self._tool_format = choose_tool_format(config.tool_call_parser, all_text)
        self._unread_tool_format = unread_tool_format(
            config.tool_call_parser, all_text, frontend.info.model_type
        )
        self._reasoning_format = choose_reasoning_format(config.reasoning_parser, all_text)

    @property
    def reasoning_closer(self) -> str | None:
        return self._reasoning_format.closer if self._reasoning_format else None

    @staticmethod
    async def offload(work: Callable[[], _Result]) -> _Result:
        """Runs whatever calls `render` or `prepare`, which may block, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(_THREADS, copy_context().run, work)

    def render(self, conversation: Conversation) -> str:
        """The prompt. It holds its own special tokens, so encode it without adding any."""
        for param, entries in ("messages", conversation.messages), ("tools", conversation.tools):
            if len(entries) > self._context_length:  # each takes a token, and rendering them stalls others
                message = f"{len(entries)} {param} cannot fit a context of {self._context_length} tokens."
                raise RequestError(message, param=param)
        conversation.check_images(self._marks)
        wants_tools = conversation.tools and conversation.tool_choice != "none"
        name = "tool_use" if wants_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError("This model has no default chat template: give one with --chat-template.")
        image_mark = "" if isinstance(self._marks, str) else self._marks.in_chat
        return write_prompt(conversation, self._templates[name], self._tool_format, image_mark)

    def effort_variables(self, effort: str) -> dict[str, object]:
        """OpenAI's `reasoning_effort` in the template's own terms. Raises RequestError if it has none."""
        text = "".join(template.source for template in self._templates.values())
        if "reasoning_effort" in text:
            return {"reasoning_effort": effort}
        if "enable_thinking" in text:
            return {"enable_thinking": effort != "none"}
        if effort == "none" and self._reasoning_format is None:
            return {}
        raise RequestError("This model's chat template has no reasoning_effort.", param="reasoning_effort")

    def prepare(self, conversation: Conversation, settings: GenerationRequest) -> PreparedChat:
        """`settings` is the request without a prompt. Raises RequestError."""
        self._require_generation()
        functions = conversation.callable_functions()
        if functions and self._unread_tool_format and not conversation.must_call:
            raise RequestError(
                f"This model writes tool calls in {self._unread_tool_format} format, which is not supported. "
                "Force a call with tool_choice, or leave the tools out.",
                param="tools",
            )
        prompt = self.render(conversation)
        is_reasoning = self._reasoning_format is not None and self._reasoning_format.is_open_after(prompt)
        sampling = settings.sampling
        grammar = self._grammar(conversation, functions, sampling, prompt)
        if grammar is not None:
            sampling = replace(sampling, json_schema=None)
        elif sampling.regex is not None or sampling.ebnf is not None:
            is_reasoning = False  # the caller's own grammar rules from the first token
        reasoning = self._reasoning_format if conversation.separate_reasoning else None

        # The parsers must see their markers, so special tokens are kept, and the others removed here.
        parses = bool(functions or reasoning)
        unwanted = self._other_special_tokens if parses and sampling.skip_special_tokens else None
        if unwanted:
            sampling = replace(sampling, skip_special_tokens=False)

        def new_parser() -> ReplyParser:
            names, parallel = {function.name for function in functions}, conversation.parallel_tool_calls
            return ReplyParser(
                MarkerRemover(unwanted) if unwanted else None,
                ReasoningParser(reasoning, already_open=is_reasoning) if reasoning else None,
                ToolCallParser(self._tool_format, names, parallel=parallel) if names else None,
            )

        request = replace(
            settings,
            text=prompt,
            images=conversation.images(),
            add_special_tokens=False,
            sampling=sampling,
            grammar=grammar or settings.grammar,
        )
        return PreparedChat(request, new_parser, self._tokenizer)

    def _grammar(
        self, conversation: Conversation, functions: list[Function], sampling: SamplingParams, prompt: str
    ) -> Grammar | None:
        """A grammar that takes the place of the request's JSON schema, if tools or reasoning need one."""
        if sampling.regex is not None or sampling.ebnf is not None:
            if conversation.must_call:
                raise RequestError("A forced tool_choice excludes regex and ebnf.", param="tool_choice")
            return None
        reasoning = self._reasoning_format
        is_reasoning = reasoning is not None and reasoning.is_open_after(prompt)
        has_schema, strict = sampling.json_schema is not None, any(f.strict for f in functions)
        if not (conversation.must_call or strict or (has_schema and (functions or is_reasoning))):
            return None
        writer = GrammarWriter({token.content: id for id, token in self._tokenizer.added_tokens.items()})
        parallel = conversation.allows_several_calls
        if conversation.must_call:
            answer = writer.calls(self._tool_format, functions, parallel=parallel)
        elif sampling.json_schema is None:
            answer = writer.text_or_calls(self._tool_format, functions, parallel=parallel)
            if reasoning and not is_reasoning and not reasoning.is_closed_after(prompt):
                answer = f"{writer.optional_reasoning(reasoning)} {answer}"
        else:
            answer = writer.json(parse_schema(sampling.json_schema))
            if functions:
                answer = f"({answer} | {writer.calls(self._tool_format, functions, parallel=parallel)})"
        if is_reasoning and reasoning:
            answer = f"{writer.reasoning(reasoning.closer)} {answer}"
        return writer.finish(answer)

    def _check_templates(self, origin: str) -> None:
        for template in self._templates.values():
            try:
                template.check()
            except ValueError as error:
                raise StartupError(f"The chat template {origin} is not valid Jinja, at {error}") from None

    @cached_property
    def _other_special_tokens(self) -> Markers | None:
        """The special tokens that no parser reads, or None if no parser reads any."""
        markers = set(self._tool_format.markers)
        special = {token.content for token in self._tokenizer.added_tokens.values() if token.special}
        framing: tuple[str, ...] = ()
        if reasoning := self._reasoning_format:  # whose markers may be several tokens long
            framing = reasoning.framing
            texts = (reasoning.opener, reasoning.closer, *framing)
            markers |= {token for token in special if any(token in text for text in texts)}
        return Markers(special - markers | set(framing)) if special & markers else None
