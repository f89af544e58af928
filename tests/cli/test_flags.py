import re
import subprocess
import sys

import msgspec
import pytest

from tests.support import PROJECT
from tokenloom._cli.engine_flags import engine_settings
from tokenloom._cli.flags import parse_arguments
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.settings import FLAGS


def config_of(*flags):
    return msgspec.convert(engine_settings(parse_arguments(["serve", *flags])), EngineConfig)


def test_every_setting_has_a_flag_and_every_flag_is_documented(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["serve", "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags >= {f"--{name.replace('_', '-')}" for name in EngineConfig.__struct_fields__}
    manual = (PROJECT / "docs/flags.md").read_text()
    assert flags <= set(re.findall(r"--[a-z-]+", manual))


@pytest.mark.parametrize("flags", [["m"], ["--model-path", "m"], ["--model", "m", "--enable-mixed-chunk"]])
def test_the_model_may_be_named_in_three_ways(flags):
    assert config_of(*flags) == EngineConfig(model_path="m")


def test_flags_become_settings():
    flags = "m --chunked-prefill-size -1 --enable-priority-scheduling --logit-processors a=b:c d"
    assert config_of(*flags.split()) == EngineConfig(
        model_path="m", chunked_prefill_size=-1, schedule_policy="priority", logit_processors=("a=b:c", "d")
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["m", "--nnodes", "2"], "--nnodes"),
        (["m", "--node-rank", "1"], "--node-rank"),
        (["--dist-init-addr", "host:1", "--model-path", "m"], "--dist-init-addr"),
        (["m", "--quant", "int8"], "--quant"),
        (["m", "--port", "70000"], "70000"),
        (["m", "--threads", "0"], "--threads"),
        (["m", "--api-key", ""], "empty"),
        (["m", "--model", "n"], "once"),
        ([], "MODEL"),
    ],
)
def test_a_bad_command_line_gets_one_line(capsys, flags, cause):
    with pytest.raises(SystemExit) as stop:
        config_of(*flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and cause in line


def test_help_shows_the_defaults_that_the_engine_has(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with pytest.raises(SystemExit):
        parse_arguments(["serve", "--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)
    shown = {entry.split()[0].rstrip(","): re.findall(r"\(default: (.*)\)", entry) for entry in entries}
    assert shown["--max-running-requests"] == [str(EngineConfig(model_path="m").max_running_requests)]
    assert (shown["--watchdog-timeout"], shown["--mem-fraction-static"]) == (["300"], ["0.85"])
    assert (shown["--port"], shown["--disable-radix-cache"]) == (["30000"], [])


def test_the_command_line_is_read_without_the_imports_that_would_delay_the_worker():
    script = "import sys, tokenloom._cli as cli; cli.parse_arguments(['serve', 'm']); print(*sys.modules)"
    assert "msgspec" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_the_manual_gives_the_declared_defaults():
    manual = (PROJECT / "docs/flags.md").read_text()
    for name, flag in FLAGS.items():
        default = flag.unset if flag.default is None else flag.default
        if type(default) in (int, float) or isinstance(flag.default, str):
            row = re.search(rf"^\| `--{name.replace('_', '-')}`[^|]*\| `?([\w.-]+)", manual, re.MULTILINE)
            assert row and type(default)(row[1]) == default, name
