"""The links, flags and paths that the manual names exist."""

import contextlib
import functools
import io
import re

import pytest

from tests.docs.pages import CONTRIBUTING, PAGES, ROOT, all_blocks, anchors, blocks, commands, prose
from tokenloom._cli.flags import parse_arguments

COMMANDS = (
    "serve",
    "chat",
    "batch",
    "bench",
    "verify",
    "profile",
    "replay",
    "audit",
    "fit",
    "pull",
    "list",
    "remove",
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@functools.cache
def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    options = re.findall(r"^  (-\S.*?)(?:  |$)", printed.getvalue(), re.MULTILINE)
    return flags_in(" ".join(options))


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


@pytest.mark.parametrize("page", [*PAGES, CONTRIBUTING], ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", prose(PAGES[0]).partition("## Manual")[2]))
    assert not {page.name for page in PAGES[1:]} - listed


@each_page
def test_commands_have_the_flags_that_are_shown(page):
    lines = [command for block in blocks(page, "sh", "console") for command in commands(block.text)]
    for line in lines + code_spans(prose(page)):
        if found := re.search(rf"\btokenloom ({'|'.join(COMMANDS)})\b(.*)", line):
            assert not flags_in(found[2]) - flags_of(found[1]), line


@each_page
def test_flags_in_the_text_exist(page):
    text = prose(page)
    if page.name == "migrating.md":  # the first column has the other server's
        text = re.sub(r"^\|.*?\|", "", text, flags=re.MULTILINE)
    scripts = "".join(
        path.read_text() for name in ("benchmarks", "examples") for path in ROOT.glob(f"{name}/*.py")
    )
    known = set().union(re.findall(r'"(--[\w-]+)"', scripts), *map(flags_of, COMMANDS))
    assert not flags_in(" ".join(span for span in code_spans(text) if span.startswith("--"))) - known


def test_flags_said_to_be_missing_are_missing():
    text = prose(ROOT / "docs/migrating.md")
    missing = flags_in(" ".join(re.findall(r"^\|(.*?)\| None\b", text, re.MULTILINE)))
    assert missing
    assert not missing & flags_of("serve")


@pytest.mark.parametrize("block", [one for one in all_blocks("yaml") if "model-path:" in one.text], ids=str)
def test_config_files_are_read(block, tmp_path):
    (tmp_path / "config.yaml").write_text(block.text)
    assert parse_arguments(["serve", "--config", str(tmp_path / "config.yaml")]).model_path in block.text


@pytest.mark.parametrize("page", [ROOT / "docs/architecture.md", CONTRIBUTING], ids=lambda page: page.name)
def test_the_pages_about_the_code_name_real_paths(page):
    spans = [span for span in code_spans(prose(page)) if "NAME" not in span]
    paths = [span for span in spans if re.fullmatch(r"[\w./]+(/|\.(py|h|cpp|toml|txt))|_\w+", span)]
    bases = (ROOT, ROOT / "native", ROOT / "src/tokenloom")
    assert paths
    assert not [path for path in paths if not any((base / path).exists() for base in bases)]
