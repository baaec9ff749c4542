"""From a config of any kind to a `ModelSpec`. Only this package and its tables know the names of models."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path

from jaxloss.mfu.readers import conventional, huggingface, maxtext
from jaxloss.mfu.readers.fields import Fields
from jaxloss.mfu.spec import ModelSpec

# A JSON config may list every quantised matrix. YAML is slow to parse, and MaxText's base.yml has 140 kB.
_MAX_BYTES = {"JSON": 4 * 2**20, "YAML": 2**18}


def read_config(config: object, stated: Mapping[str, object]) -> ModelSpec:
    if isinstance(config, ModelSpec):
        return dataclasses.replace(config, **stated) if stated else config  # type: ignore[arg-type]
    if isinstance(config, str | os.PathLike):
        config = _load(config)
    if isinstance(config, bytes | int | float | list | tuple | None):
        raise TypeError(
            f"config must be a ModelSpec, a config object or module, a mapping or a path, got {config!r:.80}"
        )
    match config:
        case {"layers": _, "mtp_layers": _} | {"layers": [[*_], *_]} | {"mtp_layers": [[*_], *_]}:  # A saved spec.
            return ModelSpec(**{**config, **stated})  # type: ignore[arg-type, dict-item]
    fields = Fields(config, stated)
    reader = maxtext if maxtext.recognises(fields) else huggingface if huggingface.recognises(fields) else conventional
    spec = reader.read(fields)
    if ignored := sorted(stated.keys() - fields.consulted):
        raise ValueError(f"stating {', '.join(ignored)} would change nothing: this config is read by other field names")
    return spec


def _load(location: str | os.PathLike[str]) -> dict[str, object]:
    """The fields of a YAML file, a JSON file, or a folder's `config.json`."""
    path = Path(location).expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise FileNotFoundError(
            f"there is no file {path}: give a local config file, or a folder with config.json. Nothing is downloaded."
        )
    language = "YAML" if path.suffix.lower() in (".yml", ".yaml") else "JSON"
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES[language] + 1)
    if len(data) > _MAX_BYTES[language]:
        raise ValueError(f"{path} is too large to be a config: give the model's JSON or YAML config, not its weights")
    if language == "YAML":
        import yaml  # It comes with Flax, and JSON needs neither.
    try:
        config = yaml.safe_load(data) if language == "YAML" else json.loads(data)
    except Exception as error:  # Each library has its own errors, and deep nesting raises a RecursionError.
        raise ValueError(f"{path} is not a {language} config: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a config: it holds no mapping of field names to values")
    return config
