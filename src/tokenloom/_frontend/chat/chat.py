"""Joins a checkpoint's template and formats into one entry point for the server and `Engine`."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tokenloom._frontend.chat.conversation import Conversation, Function
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._frontend.chat.formats import ToolFormat, known_reasoning_format, named_tool_format
from tokenloom._frontend.chat.grammar import GrammarWriter
from tokenloom._frontend.chat.markup import Markers
from tokenloom._frontend.chat.prompt import write_prompt
from tokenloom._frontend.chat.reply_format import ReplyFormat, is_plain, read_format
from tokenloom._frontend.chat.reply_parser import CallsInThought, MarkerRemover, ReasoningParser, ReplyParser
from tokenloom._frontend.chat.template import Template, checkpoint_templates, override_templates
from tokenloom._frontend.chat.tool_parser import ToolCallParser
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.images.marks import marks_of
from tokenloom._frontend.offload import offload
from tokenloom._frontend.requests.schemas import parse_schema
from tokenloom._frontend.requests.thinking import thinking_budget
from tokenloom._protocol.errors import PromptTooLong, RequestError, StartupError, log_warning
from tokenloom._protocol.generation import GenerationRequest, SamplingParams

_Result = TypeVar("_Result")

# Threads of their own, since a template may be slow, and other work must not wait behind it.
_THREADS = ThreadPoolExecutor(64, "chat")
_READS_THINKING = re.compile(r"\b(if|and|or|not) thinking\b")
# These were served before formats were learned. Their grammars stay as they were, so that requests keep
# their tokens, unless a request asks to think first.
_FIRST_FAMILIES = {
    "gemma3", "gemma3_text", "gpt2", "idefics3", "llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe",
}  # fmt: skip


class _Reading(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """All that reading a reply takes, beside the checkpoint and the flags. Receipts store it."""

    tools: dict[str, Any] = {}  # each one's parameters, if the format needs them to type its arguments
    parallel: bool = True
    reasoning: bool = False  # is split off
    thought_is_open: bool = False
    thought_continues: bool = False
    removes_markup: bool = False


class Chat:
    def __init__(self, frontend: Frontend) -> None:
        """Raises StartupError for a bad `chat_template` or parser name."""
        config, tokenizer = frontend.config, frontend.tokenizer
        self._require_generation = frontend.require_generation
        self._tokenizer = tokenizer
        self._info = frontend.info
        self._default_variables = config.default_chat_template_kwargs or {}
        self._marks = marks_of(frontend.info, tokenizer)
        texts = checkpoint_templates(tokenizer.folder, tokenizer.config, frontend.info.image_tiling)
        if config.chat_template is not None:
            texts = override_templates(config.chat_template, texts)
        named_tokens = tokenizer.named_tokens()
        self._templates = {name: Template(text, named_tokens) for name, text in texts.items()}
        if config.chat_template is not None:
            self._check_templates(config.chat_template)
        self._has_own_template = config.chat_template is None
        self.template_source = texts.get("default", "")
        self._all_text = "".join(texts.values())
        self._named_tools = named_tool_format(config.tool_call_parser, self._all_text)
        self._known_reasoning = known_reasoning_format(config.reasoning_parser, self._all_text)
        if not is_plain(self._all_text):  # in the background, so that the start does not wait for Jinja
            _THREADS.submit(self._announce)

    @cached_property
    def format(self) -> ReplyFormat:
        template = self._templates.get("tool_use") or self._templates.get("default")
        declared = self._tokenizer.config.get("response_template")
        return read_format(template, self._all_text, declared, self._named_tools, self._known_reasoning)

    @property
    def reasoning_closer(self) -> str | None:
        reasoning = self._known_reasoning or self.format.reasoning
        return reasoning.closer if reasoning else None

    @property
    def thinks(self) -> bool:
        return self.reasoning_closer is not None

    @staticmethod
    async def offload(work: Callable[[], _Result]) -> _Result:
        """Runs whatever calls `render` or `prepare`, which may block, off the event loop."""
        return await offload(work, _THREADS)

    def render(self, conversation: Conversation) -> str:
        """The prompt. It holds its own special tokens, so encode it without adding any."""
        limit = self._info.context_length
        for param, entries in ("messages", conversation.messages), ("tools", conversation.tools):
            if len(entries) > limit:  # each takes a token
                message = f"{len(entries)} {param} cannot fit a context of {limit} tokens."
                raise PromptTooLong(message, f"at least {len(entries)}", limit, param)
        conversation.check_images(self._marks)
        name = "tool_use" if conversation.listed_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError("This model has no default chat template: give one with --chat-template.")
        image_mark = "" if isinstance(self._marks, str) else self._marks.in_chat
        effort = self._effort_variables(conversation.reasoning_effort)
        variables = {**self._default_variables, **effort, **conversation.chat_template_kwargs}
        return write_prompt(conversation, variables, self._templates[name], self.format, image_mark)

    def prepare(self, conversation: Conversation, settings: GenerationRequest) -> PreparedChat:
        """`settings` is the request without a prompt. Raises RequestError."""
        self._require_generation()
        functions = conversation.callable_functions()
        prompt, form, sampling = self.render(conversation), self.format, settings.sampling
        request = replace(settings, text=prompt, images=conversation.images(), add_special_tokens=False)
        reading = self._thought_at_start(conversation, sampling, prompt)
        relaxed: set[str] = set()
        if self._needs_grammar(conversation, functions, sampling, reading):
            writer = GrammarWriter({token.content: id for id, token in self._tokenizer.added_tokens.items()})
            start = self._reply_rule(writer, conversation, functions, sampling, prompt, reading)
            request.grammar, relaxed = writer.finish(start), writer.relaxed
            sampling = replace(sampling, json_schema=None)
        budget = self._thinking_budget(conversation)
        if form.reasoning and budget is not None:
            markers = form.reasoning.opener, form.reasoning.closer
            request.thinking = thinking_budget(
                self._tokenizer, self._info.vocab_size, budget, *markers, is_open=reading.thought_is_open
            )

        types_arguments = any(one.parameters for one in (form.tools, *form.read_tools))
        reading.tools = {one.name: one.parameters if types_arguments else None for one in functions}
        reading.parallel = conversation.parallel_tool_calls
        reading.reasoning = conversation.separate_reasoning and form.reasoning is not None
        parses = functions or reading.reasoning or (conversation.separate_reasoning and form.text.opener)
        reading.removes_markup = bool(parses) and sampling.skip_special_tokens
        if reading.removes_markup and self._removers[0]:  # the parsers must see their markers
            sampling = replace(sampling, skip_special_tokens=False)
        request.sampling = sampling
        if sampling.return_receipt:
            request.reading = msgspec.to_builtins(reading)
        return PreparedChat(request, partial(self._parser, reading), self._tokenizer, tuple(sorted(relaxed)))

    def parser_for(self, reading: dict[str, Any]) -> ReplyParser:
        """For a reply whose request had this `reading`."""
        try:
            return self._parser(msgspec.convert(reading, _Reading))
        except msgspec.ValidationError as error:
            raise RequestError(f"The reading is invalid: {error}.") from None

    def _parser(self, reading: _Reading) -> ReplyParser:
        form, thought = self.format, None
        special, framing = self._removers if reading.removes_markup else (None, None)
        if reading.reasoning and form.reasoning:
            thought = ReasoningParser(
                form.reasoning, already_open=reading.thought_is_open, continues=reading.thought_continues
            )
        tools = partial(
            ToolCallParser,
            form.tools,
            reading.tools,
            parallel=reading.parallel,
            schemas=reading.tools,
            other_formats=form.read_tools,
        )
        return ReplyParser(
            MarkerRemover(special) if special else None,
            thought,
            tools() if reading.tools else None,
            CallsInThought(tools()) if reading.tools and thought else None,
            MarkerRemover(framing) if framing else None,
        )

    def _effort_variables(self, effort: str | None) -> dict[str, object]:
        """`reasoning_effort` in the template's own terms."""
        if effort is None:
            return {}
        if "reasoning_effort" in self._all_text:
            return {"reasoning_effort": effort}
        if "enable_thinking" in self._all_text:
            return {"enable_thinking": effort != "none"}
        return {"thinking": effort != "none"} if _READS_THINKING.search(self._all_text) else {}

    def _thinking_budget(self, conversation: Conversation) -> int | None:
        """Where the template cannot turn thinking off, the thought is closed at once."""
        has_switch = "reasoning_effort" in self._all_text or "enable_thinking" in self._all_text
        if conversation.reasoning_effort == "none" and not has_switch:
            return 0
        return conversation.thinking_budget

    def _thought_at_start(
        self, conversation: Conversation, sampling: SamplingParams, prompt: str
    ) -> _Reading:
        form = self.format.reasoning
        has_own_grammar = sampling.regex is not None or sampling.ebnf is not None
        if form is None or (has_own_grammar and not conversation.continue_final_message):
            return _Reading()  # the caller's own grammar rules from the first token
        is_open, continues = form.is_open_after(prompt), False
        if conversation.continue_final_message:
            begun = conversation.final_text()
            continues = not is_open and begun.rfind(form.opener) > begun.rfind(form.closer)
            is_open = continues or (is_open and begun.rfind(form.closer) <= begun.rfind(form.opener))
        # A schema waits for a thought only if the prompt ends in a well-known opener, or on request.
        is_held = sampling.json_schema is not None or (continues and conversation.must_call)
        if is_held and not conversation.may_think_first and (continues or form is not self._known_reasoning):
            return _Reading()
        return _Reading(thought_is_open=is_open, thought_continues=continues)

    def _needs_grammar(
        self,
        conversation: Conversation,
        functions: list[Function],
        sampling: SamplingParams,
        reading: _Reading,
    ) -> bool:
        """Whether tools or reasoning need a grammar in place of the request's JSON schema."""
        if sampling.regex is not None or sampling.ebnf is not None:
            if conversation.must_call:
                raise RequestError("A forced tool_choice excludes regex and ebnf.", param="tool_choice")
            return False
        if conversation.must_call or any(function.strict for function in functions):
            return True
        may_think = conversation.may_think_first and self.format.reasoning is not None
        return sampling.json_schema is not None and bool(functions or reading.thought_is_open or may_think)

    def _reply_rule(
        self,
        writer: GrammarWriter,
        conversation: Conversation,
        functions: list[Function],
        sampling: SamplingParams,
        prompt: str,
        reading: _Reading,
    ) -> str:
        form, parallel = self.format, conversation.allows_several_calls
        is_free = not conversation.must_call and sampling.json_schema is None
        keeps_tokens = self._info.model_type in _FIRST_FAMILIES and not conversation.may_think_first
        tools = self._kept_format(is_free) if keeps_tokens else form.tools
        if conversation.must_call:
            answer = writer.calls(tools, functions, parallel=parallel)
        elif sampling.json_schema is None:
            answer = writer.text_or_calls(tools, form.text, functions, parallel=parallel)
        else:
            answer = writer.json(parse_schema(sampling.json_schema))
            if conversation.may_think_first or reading.thought_is_open:
                answer = writer.framed(answer, form.text)
            if functions:
                answer = f"({answer} | {writer.calls(tools, functions, parallel=parallel)})"
        if form.reasoning is None:
            return answer
        if reading.thought_is_open:
            return f"{writer.reasoning(form.reasoning)} {answer}"
        is_off = form.reasoning.is_closed_after(prompt) and form.reasoning.closer not in form.text.others
        if is_off or keeps_tokens or not (is_free or conversation.may_think_first):
            return answer
        before_text = is_free and not form.text.opener
        return f"{writer.optional_reasoning(form.reasoning, before_text=before_text)} {answer}"

    def _kept_format(self, is_free: bool) -> ToolFormat:
        """The common format, unless free text could then hold a call of the model's own, unchecked."""
        own, common = self.format.tools, self.format.common_tools
        is_held = not is_free or own.opener == common.opener
        return common if self._has_own_template and is_held else own

    def _check_templates(self, origin: str) -> None:
        for template in self._templates.values():
            try:
                template.check()
            except ValueError as error:
                raise StartupError(f"The chat template {origin} is not valid Jinja, at {error}") from None

    def _announce(self) -> None:
        if self.format.warning:
            log_warning("%s", self.format.warning)

    @cached_property
    def _removers(self) -> tuple[Markers | None, Markers | None]:
        added = self._tokenizer.added_tokens.values()
        return self.format.removers({token.content for token in added if token.special})
