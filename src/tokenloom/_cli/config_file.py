"""`serve --config FILE`. Each key is a flag, and is checked by the same code as on the command line."""

import argparse
import copy
import json
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from tokenloom._files import read_text
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.settings import FLAGS
from tokenloom._protocol.spelling import suggestion

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TAKE_OBJECTS = {
    spelling.removeprefix("--").replace("_", "-")
    for name, flag in FLAGS.items()
    if flag.parse == "json_object"
    for spelling in (name, *flag.aliases)
}
_OF_A_MODEL = {"model_path", *FLAGS} - {"request_memory"}

_Entries = list[tuple[str, Any]]


def read_defaults(parser: argparse.ArgumentParser, given: argparse.Namespace) -> dict[str, Any]:
    """The settings in `given.config` that the command line leaves open. Exits on a bad file."""
    path = Path(given.config)
    checker = copy.copy(parser)
    checker.prog = f"{parser.prog}: in {path}"
    try:
        entries = read_entries(path)
    except StartupError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    lists = [value for key, value in entries if key == "models" and value is not None]
    settings = vars(
        checker.parse_args(list(_as_flags(checker, [one for one in entries if one[0] != "models"])))
    )
    # A flag with a default wins by itself. A list would be extended instead of replaced.
    replaced = {name for name in vars(given) if _has_no_default(parser, name)}
    if replaced & {"model", "model_path"}:
        replaced |= {"model_path", "models"}
    if len(lists) > 1:
        checker.error("models is set twice")
    if lists and "models" not in replaced:
        settings["models"] = [
            {name: value for name, value in own.items() if name not in replaced}
            for own in _models(checker, lists[0])
        ]
    return {name: value for name, value in settings.items() if name not in replaced}


def _models(parser: argparse.ArgumentParser, listed: object) -> Iterator[dict[str, Any]]:
    """Each model's own settings."""
    if not (listed and isinstance(listed, list) and all(isinstance(each, str | dict) for each in listed)):
        parser.error("models takes a list, in which each is a model's name or its settings")
    for each in listed:
        entries = [("model", each)] if isinstance(each, str) else list(each.items())
        own = vars(parser.parse_args(list(_as_flags(parser, entries, _OF_A_MODEL))))
        if "model_path" not in own:
            parser.error("each of the models needs the key model")
        yield {name: value for name, value in own.items() if name in _OF_A_MODEL}


def _has_no_default(parser: argparse.ArgumentParser, name: str) -> bool:
    return parser.get_default(name) is argparse.SUPPRESS


def _as_flags(
    parser: argparse.ArgumentParser, entries: _Entries, allowed: Container[str] | None = None
) -> Iterator[str]:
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
        if allowed is not None and action.dest not in allowed:
            parser.error(f"{key} cannot be set for one of the models")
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
        if name in _TAKE_OBJECTS and isinstance(value, dict):
            try:
                value = json.dumps(value)
            except (TypeError, ValueError):
                parser.error(f"{key} holds a value that JSON does not have")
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


def read_entries(
    path: Path, role: str = "config file", content: str = "the names of flags to their values"
) -> _Entries:
    """A mapping in YAML, JSON or TOML, with any repeated keys. `role` and `content` describe it in errors."""
    text = read_text(path, role)
    kind = {".json": "JSON", ".toml": "TOML"}.get(path.suffix.lower(), "YAML")
    try:
        entries = {"JSON": _json_entries, "TOML": _toml_entries, "YAML": _yaml_entries}[kind](text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"The {role} {path} is not valid {kind}: {error}.") from None
    if entries is None:
        raise StartupError(f"The {role} {path} must map {content}.")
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

    def entries(mapping: yaml.MappingNode, may_list_models: bool) -> _Entries:
        found: _Entries = []
        for key_node, node in mapping.value:
            key = str(plain(key_node, True))
            if key.replace("_", "-").removeprefix("--") in _TAKE_OBJECTS and isinstance(
                node, yaml.MappingNode
            ):
                found.append((key, yaml.SafeLoader("").construct_document(node)))  # these values have types
            elif key == "models" and may_list_models and isinstance(node, yaml.SequenceNode):
                found.append((key, list(map(model, node.value))))
            else:
                found.append((key, plain(node)))
        return found

    def model(node: yaml.Node) -> Any:
        return dict(entries(node, False)) if isinstance(node, yaml.MappingNode) else plain(node, True)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            return entries(root, True)
    except yaml.MarkedYAMLError as error:
        where = f", on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{where}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    return [] if root is None else None
