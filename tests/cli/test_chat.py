import os
import pty
import re
import readline
import select
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.cli.helpers import tokenloom
from tests.frontend.pooling.samples import MINILM
from tests.support import download_model, wait_until
from tokenloom._cli.terminal import printable

# Makes the terminal the process's own, so that a typed Ctrl-C becomes a signal.
ON_TERMINAL = "import os, sys; os.login_tty(0); from tokenloom._cli import main; sys.exit(main())"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._unread = b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read_until(self, pattern):
        def arrived():
            while select.select([self._descriptor], [], [], 0)[0]:
                self._unread += os.read(self._descriptor, 4096)
            return re.search(pattern.encode(), self._unread, re.DOTALL)

        wait_until(arrived, f"the terminal shows {pattern!r}")
        end = arrived().end()
        shown, self._unread = self._unread[:end], self._unread[end:]
        return shown.decode()


@contextmanager
def chat_on_a_terminal(*words, kind="dumb"):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_TERMINAL, "chat", *map(str, words), "--threads", "1"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, **streams, env=os.environ | {"TERM": kind}) as process:
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_ctrl_c_stops_only_the_reply_and_the_history_is_kept(model_dir, tmp_path):
    # The model counts on from the number of messages, which shows what the history holds.
    template = "{% for n in range(6) %} {{ 100 * messages | length + n }},{% endfor %}"
    (tmp_path / "count.jinja").write_text(template)
    flags = "--temperature", 0, "--chat-template", tmp_path / "count.jinja"
    with chat_on_a_terminal(model_dir, *flags) as (terminal, process):

        def ask_and_interrupt(text, first_number):
            terminal.read_until("> ")
            terminal.type(text)
            assert int(re.search(r"\d{3}", terminal.read_until(r"\d{3},"))[0]) == first_number
            terminal.type("\x03")
            terminal.read_until(r"\[\d+ tokens, [\d.]+ tokens/s, the first after [\d.]+ s, stopped\]")

        ask_and_interrupt("Hi\n", 106)
        ask_and_interrupt("Two \\\nlines\n", 306)
        terminal.type("/undo\n")
        terminal.read_until("forgotten")
        ask_and_interrupt("Again\n", 306)
        terminal.type("/clear\n")
        terminal.read_until("forgotten")
        ask_and_interrupt("Hi\n", 106)
        terminal.read_until("> ")
        terminal.type("\x04")
        assert process.wait(60) == 0


@pytest.mark.skipif("libedit" in readline.__doc__, reason="only GNU readline knows a paste from typing")
def test_pasted_lines_are_one_message(model_dir, tmp_path):
    count = "{{ ' ' ~ messages[-1].content.split('\\n') | length * 12 }}"
    (tmp_path / "lines.jinja").write_text("{{ messages[-1].content }}" + count * 12)
    flags = "--temperature", 0, "--max-tokens", 6, "--chat-template", tmp_path / "lines.jinja"
    with chat_on_a_terminal(model_dir, *flags, kind="xterm") as (terminal, _):
        assert "\x1b[?2004h" in terminal.read_until("> ")  # without it, a terminal marks no paste
        terminal.type("\x1b[200~one\rtwo\rthree\x1b[201~\r")
        assert " 36" in terminal.read_until("length limit")


def test_a_model_cannot_send_escape_sequences(model_dir, tmp_path):
    (tmp_path / "echo.jinja").write_text("{{ messages[-1].content * 12 }}")
    flags = "--temperature", 0, "--max-tokens", 10, "--chat-template", tmp_path / "echo.jinja", "--threads", 1
    result = tokenloom("chat", model_dir, *flags, input=" \x1b[31m red\n")
    assert result.returncode == 0 and "reached the length limit" in result.stderr
    assert "\\x1b[31m" in result.stdout and "\x1b" not in result.stdout


def test_piped_messages_read_alike_however_they_were_saved(model_dir, tmp_path):
    (tmp_path / "echo.jinja").write_text(
        "{% for message in messages[:-1] %}{{ message.content }}\n{% endfor %}"
        "{{ (' one ' ~ messages[-1].content ~ ' two') * 12 }}"
    )
    flags = "--temperature", 0, "--max-tokens", 6, "--chat-template", tmp_path / "echo.jinja", "--threads", 1

    def replies(saved):
        (tmp_path / "in").write_bytes(saved)
        with (tmp_path / "in").open() as messages:
            return tokenloom("chat", model_dir, *flags, stdin=messages).stdout.splitlines()

    first, second = clean = replies("café\ntea\n".encode())
    assert "one café two" in first and "one tea two" in second
    assert replies("café\r\n\r\ntea".encode("utf-16")) == clean
    assert replies("\ufeffcafé\r\n\ufeff\n\ufefftea\n".encode()) == clean


def test_every_control_character_but_tab_and_newline_is_spelled_out():
    assert printable("a\tb\r\né\x9b\x07\r\x08\x7f") == "a\tb\né\\x9b\\x07\\x0d\\x08\\x7f"


def test_a_model_that_cannot_chat_says_so_at_once():
    result = tokenloom("chat", download_model(MINILM), "--threads", 1, input="")
    assert result.returncode == 1 and "is an embedding model" in result.stderr
