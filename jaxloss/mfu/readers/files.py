"""Config files."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# A JSON config may list every quantised matrix. YAML is slow to parse, and MaxText's base.yml has 140 kB.
_MAX_BYTES = {"JSON": 4 * 2**20, "YAML": 2**18}
_MAX_DEPTH, _MAX_VALUES = 32, 500_000
_TOO_DEEP = f"it is nested more than {_MAX_DEPTH} deep"


def load_config_file(location: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a YAML file, a JSON file, or a folder's `config.json`."""
    path = Path(location).expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"there is no file {path}: give a local config file, or a folder with config.json. Nothing is downloaded."
        )
    language, parse = ("YAML", _parse_yaml) if path.suffix.lower() in (".yml", ".yaml") else ("JSON", parse_json)
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES[language] + 1)
    if len(data) > _MAX_BYTES[language]:
        raise ValueError(f"{path} is too large to be a config: give the model's JSON or YAML config, not its weights")
    try:
        config = parse(data)
    except ValueError as error:
        raise ValueError(f"{path} is not a {language} config: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a config: it holds no mapping of field names to values")
    return config


def parse_json(data: bytes | str) -> Any:
    try:
        config = json.loads(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_size(config, lambda value: value.values() if isinstance(value, dict) else _items(value))
    return config


def _parse_yaml(data: bytes) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError("reading a YAML config needs PyYAML: pip install pyyaml") from None
    try:
        loader = yaml.SafeLoader(data)
        # An alias is one node until it is expanded, so the size is checked before any value is built.
        root = loader.get_single_node()
        _check_size(root, lambda node: _items(getattr(node, "value", node)))
        return root and loader.construct_document(root)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _items(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else ()


def _check_size(root: Any, children: Callable[[Any], Iterable[Any]]) -> None:
    pending, values = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        inside = [(child, depth + 1) for child in children(value)]
        values += len(inside)
        if depth > _MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if values > _MAX_VALUES:
            raise ValueError(f"it expands to more than {_MAX_VALUES:,} values")
        pending += inside
