"""`serve --config FILE`. Each key is a flag, and is checked by the same code as on the command line."""

import argparse
import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenloom._files import read_text
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.spelling import suggestion

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_Entries = list[tuple[str, Any]]


def read_defaults(parser: argparse.ArgumentParser, given: argparse.Namespace) -> dict[str, Any]:
    """The settings in `given.config` that the command line leaves open. Exits on a bad file."""
    path = Path(given.config)
    checker = copy.copy(parser)
    checker.prog = f"{parser.prog}: in {path}"
    try:
        entries = _read(path)
    except StartupError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    settings = vars(checker.parse_args(list(_as_flags(checker, entries))))
    # A flag with a default wins by itself. A list would be extended instead of replaced.
    replaced = {name for name in vars(given) if _has_no_default(parser, name)}
    if "model" in given:
        replaced.add("model_path")
    return {name: value for name, value in settings.items() if name not in replaced}


def _has_no_default(parser: argparse.ArgumentParser, name: str) -> bool:
    return parser.get_default(name) is argparse.SUPPRESS


def _as_flags(parser: argparse.ArgumentParser, entries: _Entries) -> Iterator[str]:
    actions = {
        flag.removeprefix("--"): action
        for flag, action in parser._option_string_actions.items()
        if action.dest not in ("help", "config")
    }
    seen = set()
    for key, value in entries:
        name = key.replace("_", "-").removeprefix("--")
        action = actions.get(name)
        if action is None:
            parser.error(f"there is no setting {key!r}{suggestion(name, actions)}")
        if action.dest in seen:
            parser.error(f"{key} is set twice")
        seen.add(action.dest)
        if value is None:
            continue
        if action.nargs == 0:
            if str(value).lower() not in _SWITCHES:
                parser.error(f"{key} must be true or false")
            if _SWITCHES[str(value).lower()]:
                yield f"--{name}"
            continue
        for item in _items(value) if action.nargs == "+" else [value]:
            if type(item) not in (str, int, float):
                parser.error(f"{key} takes {'a list of values' if action.nargs else 'one text or number'}")
            if item == "":
                parser.error(f"{key} is empty")
            yield f"--{name}={item}"


def _items(value: object) -> list[Any]:
    if isinstance(value, dict):
        return [f"{name}={path}" if isinstance(path, str) else None for name, path in value.items()]
    return value if isinstance(value, list) else [value]


def _read(path: Path) -> _Entries:
    text = read_text(path, "config file")
    kind = {".json": "JSON", ".toml": "TOML"}.get(path.suffix.lower(), "YAML")
    try:
        entries = {"JSON": _json_entries, "TOML": _toml_entries, "YAML": _yaml_entries}[kind](text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"The config file {path} is not valid {kind}: {error}.") from None
    if entries is None:
        raise StartupError(f"The config file {path} must map the names of flags to their values.")
    return entries


def _json_entries(text: str) -> _Entries | None:
    objects: list[_Entries] = []  # the outermost ends last; a dict would hide a repeated key

    def keep(entries: _Entries) -> dict[str, Any]:
        objects.append(entries)
        return dict(entries)

    return objects[-1] if isinstance(json.loads(text, object_pairs_hook=keep), dict) else None


def _toml_entries(text: str) -> _Entries:
    import tomllib

    return list(tomllib.loads(text).items())


def _yaml_entries(text: str) -> _Entries | None:
    """Values stay as they were typed: YAML would read a key of 0123 as 83, and a revision of 1.10 as 1.1."""
    import yaml

    def plain(node: yaml.Node, nested: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") and node.value else node.value
        if nested:  # no flag goes deeper, and aliases could make the walk endless
            return []
        if isinstance(node, yaml.MappingNode):
            return {str(plain(key, True)): plain(value, True) for key, value in node.value}
        return [plain(item, True) for item in node.value]

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        where = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{where}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    if not isinstance(root, yaml.MappingNode):
        return [] if root is None else None
    return [(str(plain(key, True)), plain(value)) for key, value in root.value]
