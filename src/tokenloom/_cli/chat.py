"""`tokenloom chat`: a conversation in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import signal
import sys
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenloom._cli.engine_flags import add_engine_flags, engine_settings, prepare_process
from tokenloom._cli.flag_types import count
from tokenloom._cli.terminal import printable
from tokenloom._files import as_text, bare_line
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.sampling import SAMPLER_OPTIONS, Declaration

if TYPE_CHECKING:
    from tokenloom import Completion, Engine

_HELP = """\
/clear   forget the conversation
/undo    forget the last exchange
/exit    leave; so does Ctrl-D
Ctrl-C stops a reply. End a line with \\ to go on in the next."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    parser.set_defaults(run=run)
    add = parser.add_argument_group("conversation").add_argument
    add("--system", default=None, metavar="TEXT", help="the system message")
    add("--max-tokens", type=count, default=None, metavar="N", help="in a reply (default: what fits)")
    add("--seed", type=int, default=None, metavar="N", help="makes a conversation repeatable")
    for name, declared in SAMPLER_OPTIONS.items():
        if declared.type in (int, float):
            default = "the model's" if declared.option.from_checkpoint else declared.default
            text = f"{declared.option.help} (default: {default})"
            add(f"--{name.replace('_', '-')}", type=partial(_number, declared), metavar="N", help=text)
    add_engine_flags(parser)


def _number(declared: Declaration, text: str) -> object:
    with contextlib.suppress(ValueError):
        value = declared.type(text)
        if declared.option.allows is None or declared.option.allows(value):
            return value
    raise argparse.ArgumentTypeError(
        f"expected a number that is {declared.option.rule or 'valid'}, not {text!r}"
    )


def run(arguments: argparse.Namespace) -> int:
    from tokenloom import Engine

    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    interactive = sys.stdin.isatty()
    prepare_process(arguments)
    settings = engine_settings(arguments)
    if interactive:
        _note(f"Loading {settings['model_path']}...")
    with Engine(settings.pop("model_path"), **settings) as engine:
        # Fails now if the model cannot chat, rather than after the first message is typed.
        engine.chat([{"role": "user", "content": "Hi"}], max_new_tokens=0)
        conversation = _Conversation(engine, arguments)
        if interactive:
            _converse(conversation)
        else:
            with open(sys.stdin.fileno(), "rb", closefd=False) as pipe, as_text(pipe, "replace") as lines:
                for line in filter(str.strip, map(bare_line, lines)):
                    conversation.say(line)
    return 0


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # gives `input` line editing and the up arrow

        if os.environ.get("TERM") != "dumb":
            # Python turns this off, and then each line of a paste is sent as a message.
            readline.parse_and_bind("set enable-bracketed-paste on")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _note("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.")
    while True:
        try:
            match (message := _read_message()).strip():
                case "":
                    pass
                case "/exit" | "/quit":
                    return
                case "/clear":
                    conversation.exchanges.clear()
                    _note("The conversation is forgotten.")
                case "/undo":
                    del conversation.exchanges[-1:]
                    _note("The last exchange is forgotten.")
                case command if command[0] == "/" and command[1:].isalpha():
                    _note(_HELP)
                case _:
                    conversation.say(message)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except RequestError as error:
            if error.status >= 500:
                raise
            _note(f"{error}{' /undo and /clear make room.' if conversation.exchanges else ''}")


def _read_message() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        lines.append(input(". "))
    return "\n".join(lines)


class _Conversation:
    def __init__(self, engine: Engine, arguments: argparse.Namespace) -> None:
        self.exchanges: list[tuple[str, str]] = []
        self._engine = engine
        self._system = arguments.system
        self._options: dict[str, Any] = {
            **{name: value for name, value in vars(arguments).items() if name in SAMPLER_OPTIONS},
            "max_new_tokens": arguments.max_tokens,
            "seed": arguments.seed,
        }

    def say(self, message: str) -> None:
        """A reply that Ctrl-C cuts short stays in the history as far as it was shown."""
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        for question, answer in self.exchanges:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": message})
        reply = _Reply()
        with (
            contextlib.suppress(KeyboardInterrupt),
            contextlib.closing(self._engine.stream_chat(messages, **self._options)) as pieces,
        ):
            for piece in pieces:
                reply.show(piece)
        if reply.tokens:
            self.exchanges.append((message, "".join(reply.text)))
        print(flush=True)
        _note(reply.summary())


class _Reply:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.tokens = 0
        self._thinking = False
        self._ending: str | None = None
        self._first_tokens = 0
        self._asked_at = self._first_at = self._last_at = time.monotonic()

    def show(self, piece: Completion) -> None:
        self._last_at = time.monotonic()
        if not self.tokens:
            self._first_at, self._first_tokens = self._last_at, len(piece.token_ids)
        self.tokens += len(piece.token_ids)
        self._ending = piece.finish_reason
        self.text.append(piece.text)
        if piece.reasoning:
            self._thinking = True
            print(_dim(printable(piece.reasoning), sys.stdout.isatty()), end="", flush=True)
        if piece.text and self._thinking:
            self._thinking = False
            print("\n")
        print(printable(piece.text), end="", flush=True)

    def summary(self) -> str:
        facts = [f"{self.tokens} token{'' if self.tokens == 1 else 's'}"]
        if self._last_at > self._first_at:
            rate = (self.tokens - self._first_tokens) / (self._last_at - self._first_at)
            facts.append(f"{rate:.1f} tokens/s")
        if self.tokens:
            facts.append(f"the first after {self._first_at - self._asked_at:.2f} s")
        if self._ending in (None, "length"):
            facts.append("reached the length limit" if self._ending else "stopped")
        return f"[{', '.join(facts)}]"


def _note(text: str) -> None:
    print(_dim(printable(text), sys.stderr.isatty()), file=sys.stderr, flush=True)


def _dim(text: str, is_terminal: bool) -> str:
    styled = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[2m{text}\x1b[0m" if styled else text
