import subprocess
import sys

import pytest

from tokenloom import Engine, StartupError
from tokenloom._cli.engine_flags import engine_settings
from tokenloom._cli.flags import parse_arguments
from tokenloom._serving.launch import resolve_config

FILES = {
    "a.yaml": """# a comment
model-path: org/model
port: 8000
revision: 1.10
api_key: 0123
chunked-prefill-size: -1
disable-radix-cache: true
is-embedding: false
threads: null
allowed-media-domains: [a.example, b.example]
lora-paths:
  one: /adapters/é
""",
    "a.json": """{"model-path": "org/model", "port": 8000, "revision": "1.10", "api_key": "0123",
\t"chunked-prefill-size": -1, "disable-radix-cache": true, "is-embedding": false, "threads": null,
\t"allowed-media-domains": ["a.example", "b.example"], "lora-paths": {"one": "/adapters/é"}}""",
    "a.toml": """model-path = "org/model"
port = 8000
revision = "1.10"
api_key = "0123"
chunked-prefill-size = -1
disable-radix-cache = true
allowed-media-domains = ["a.example", "b.example"]
lora-paths = ["one=/adapters/é"]
""",
}


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        parse_arguments(list(map(str, words)))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    return line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    (tmp_path / name).write_text(FILES[name], encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    arguments = parse_arguments(["serve", "--config", str(tmp_path / name)])
    assert (arguments.host, arguments.port, arguments.api_key) == ("127.0.0.1", 8000, "0123")
    assert engine_settings(arguments) == {
        "model_path": "org/model",
        "revision": "1.10",
        "chunked_prefill_size": -1,
        "disable_radix_cache": True,
        "allowed_media_domains": ["a.example", "b.example"],
        "lora_paths": ["one=/adapters/é"],
    }


def test_flags_override_the_file_even_with_their_default_values(tmp_path):
    (tmp_path / "a.yaml").write_text(FILES["a.yaml"], "utf-8")
    flags = "other", "--port", "30000", "--allowed-media-domains", "c.example", "--config"
    arguments = parse_arguments(["serve", *flags, str(tmp_path / "a.yaml")])
    assert (arguments.model_path, arguments.port, arguments.revision) == ("other", 30000, "1.10")
    assert arguments.allowed_media_domains == ["c.example"]


@pytest.mark.parametrize(
    "name", ["hicache_storage_dir", "crash_dump_folder", "chat_template", "allowed_local_media_path"]
)
def test_a_tilde_is_the_home_folder_though_no_shell_has_seen_it(tiny_model, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "a.yaml").write_text(f"{name}: ~/a")
    arguments = parse_arguments(["serve", str(tiny_model), "--config", str(tmp_path / "a.yaml")])
    assert getattr(resolve_config(engine_settings(arguments)), name) == "/home/someone/a"


def test_the_short_flags_of_sglang_launch_lines_work():
    settings = engine_settings(parse_arguments(["serve", "m", "--tp", "2", "--dp", "3"]))
    assert (settings["tp_size"], settings["dp_size"]) == (2, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("quantisation: int8", "did you mean 'quantization'?"),
        ("port: 1\nport: 2", "port is set twice"),
        ("port: 70000", "70000"),
        ("api-key:", "api-key is empty"),
        ("threads: [1, 2]", "threads takes one"),
        ("is-embedding: perhaps", "true or false"),
        ("config: other.yaml", "no setting 'config'"),
        ("- port", "must map"),
        ("port: 1\nhost: [", "on line 2"),
        ("lora-paths: &a [*a]", "lora-paths takes a list"),
        ("port: \x01", "not valid YAML"),
    ],
)
def test_a_bad_config_file_gets_one_line_that_names_it(tmp_path, capsys, text, cause):
    (tmp_path / "bad.yml").write_text(text)
    line = refusal(capsys, "serve", "m", "--config", tmp_path / "bad.yml")
    assert cause in line and "bad.yml" in line


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("serv m", "serve"),
        ("bacth m", "batch"),
        ("serve m --prot 80", "--port"),
        ("serve m --max_total_tokens=5", "--max-total-tokens"),
        ("serve m --quant int8", "--quantization"),
        ("serve m --ctx-size 512", "--context-length"),
        ("serve m --max-num-seqs 4", "--max-running-requests"),
        ("serve m --chat-template-file t", "--chat-template"),
        ("chat m --temprature 0", "--temperature"),
        ("batch m in --ouput out", "--output"),
        ("bench u --concurency 2", "--concurrency"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(capsys, words, meant):
    assert f"did you mean '{meant}'?" in refusal(capsys, *words.split())


@pytest.mark.parametrize("words", ["m in -o out", "m --threads 1 in -o out", "-o out in --model-path m"])
def test_batch_takes_flags_between_its_files(words):
    arguments = parse_arguments(["batch", *words.split()])
    assert (arguments.model_path, arguments.input, arguments.output) == ("m", "in", "out")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("batch m in", "tokenloom batch: name the output with -o"),
        ("batch m -o out", "tokenloom batch: name both MODEL and IN.jsonl"),
        ("chat", "tokenloom chat: name the model"),
    ],
)
def test_what_is_missing_is_named_with_its_command(capsys, words, cause):
    assert refusal(capsys, *words.split()).startswith(cause)


def test_a_word_that_is_like_nothing_gets_no_suggestion(capsys):
    assert "did you mean" not in refusal(capsys, "serve", "m", "--zebra")
    assert "no flag '--port'" in refusal(capsys, "chat", "m", "--port", "1")


@pytest.mark.parametrize(
    ("typed", "meant"), [("max_total_token", "max_total_tokens"), ("max_model_len", "context_length")]
)
def test_a_mistyped_engine_setting_gets_a_suggestion(typed, meant):
    with pytest.raises(StartupError, match=f"'{typed}'; did you mean '{meant}'"):
        Engine("m", **{typed: 5})


@pytest.mark.parametrize("command", ["serve", "chat", "batch", "bench", "verify"])
def test_help_is_in_groups(capsys, command):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    group = "server" if command in ("serve", "bench", "verify") else "scheduling"
    assert f"\n{group}:\n" in capsys.readouterr().out


def test_serve_imports_none_of_the_tools():
    script = (
        "import sys, tokenloom._cli as cli, tokenloom._api.transport.http, tokenloom._serving.launch;"
        "cli.parse_arguments(['serve', 'm']); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.removeprefix("tokenloom.") for name in loaded}
    parser = {"_cli.flags", "_cli.engine_flags", "_cli.flag_types", "_cli.signals"}
    assert {name for name in ours if name.startswith(("_cli.", "_bench", "_api.page"))} == parser
    assert not ours & {"yaml", "difflib"}


SEVERAL = {
    "a.yaml": """quantization: int8
threads: 3
models:
  - model: org/chat
    revision: 1.10
    threads: 1
    lora-paths: {sql: /sql}
    default-chat-template-kwargs: {enable_thinking: false}
  - org/embedder
""",
    "a.toml": """quantization = "int8"
threads = 3
[[models]]
model = "org/chat"
revision = "1.10"
threads = 1
lora-paths = ["sql=/sql"]
default-chat-template-kwargs = {enable_thinking = false}
[[models]]
model = "org/embedder"
""",
}


@pytest.mark.parametrize("name", SEVERAL)
def test_a_config_file_gives_each_model_its_settings(tmp_path, name):
    (tmp_path / name).write_text(SEVERAL[name])
    words = ["serve", "--config", str(tmp_path / name)]
    own = {"model_path": "org/chat", "revision": "1.10", "lora_paths": ["sql=/sql"]}
    own["default_chat_template_kwargs"] = {"enable_thinking": False}
    arguments = parse_arguments(words)
    assert arguments.named_models == [own | {"threads": 1}, {"model_path": "org/embedder"}]
    assert engine_settings(arguments) == {"quantization": "int8", "threads": 3}
    assert parse_arguments([*words, "--threads", "2"]).named_models[0] == own
    alone = parse_arguments([*words, "other"])
    assert alone.model_path == "other" and "named_models" not in alone


def test_models_may_stand_between_flags_and_one_keeps_its_own_settings():
    several = parse_arguments(["serve", "a", "--port", "1", "b", "c", "--model-aliases", "*"])
    assert [own["model_path"] for own in several.named_models] == ["a", "b", "c"]
    one = parse_arguments(
        ["serve", "a", "--served-model-name", "x", "--models-dir", "d", "--keep-alive", "5m"]
    )
    assert one.named_models == [{"model_path": "a", "served_model_name": "x"}]
    assert (engine_settings(one), one.keep_alive) == ({}, 300)


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("models: [{model: a, port: 1}]", "", "port cannot be set for one"),
        ("models: [{threads: 1}]", "", "needs the key model"),
        ("models: a", "", "takes a list"),
        ("models: &a [*a]", "", "takes a list"),
        ("models: [a]\nmodel: b", "", "once"),
        ("default-chat-template-kwargs: &a {b: *a}", "m", "JSON does not have"),
        ("", "a b --served-model-name x", "--served-model-name is for one model"),
        ("", "--keep-alive 5m", "name a MODEL"),
        ("", "m --keep-alive soon", "such as 5m"),
    ],
)
def test_a_bad_list_of_models_gets_one_line(tmp_path, capsys, text, words, cause):
    (tmp_path / "a.yaml").write_text(text)
    assert cause in refusal(capsys, "serve", *words.split(), "--config", tmp_path / "a.yaml")
