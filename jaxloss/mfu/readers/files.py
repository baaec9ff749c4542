"""Config files."""

import json
import os
from pathlib import Path
from typing import Any

_MAX_BYTES = 4 * 2**20


def load_config_file(location: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a YAML file, a JSON file, or a folder's `config.json`."""
    path = Path(location).expanduser()
    if path.is_dir():
        path /= "config.json"
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is too large to be a config: give the model's JSON or YAML config, not its weights")

    if path.suffix.lower() in (".yml", ".yaml"):
        try:
            import yaml
        except ImportError:
            raise ImportError(f"reading {path} needs PyYAML: pip install pyyaml") from None
        language, parse, errors = "YAML", yaml.safe_load, (yaml.YAMLError, ValueError)
    else:
        language, parse, errors = "JSON", json.loads, (ValueError,)  # type: ignore[assignment]
    try:
        config = parse(data)
    except errors as error:
        raise ValueError(f"{path} is not a {language} config: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a config: it holds no mapping of field names to values")
    return config
