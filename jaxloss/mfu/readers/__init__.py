"""From a config of any kind to the fields of a `ModelSpec`. Only this package knows the names of models."""

import os
from collections.abc import Mapping
from typing import Any

from jaxloss.mfu.readers import conventional, huggingface, maxtext
from jaxloss.mfu.readers.fields import Fields
from jaxloss.mfu.readers.files import load_config_file


def read_config(config: Any, stated: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = load_config_file(config)
    if isinstance(config, bytes | int | float | list | tuple | None):
        raise TypeError(
            f"config must be a ModelSpec, a config object or module, a mapping or a path, got {config!r:.80}"
        )
    if _is_saved_stack(config):
        return {**config, **stated}
    fields = Fields(config, stated)
    if maxtext.recognises(fields):
        values = maxtext.read(fields)
    elif huggingface.recognises(fields):
        values = huggingface.read(fields)
    else:
        values = conventional.read(fields)
    if ignored := sorted(stated.keys() - fields.consulted):
        raise ValueError(f"stating {', '.join(ignored)} would change nothing: this config is read by other field names")
    return values


def _is_saved_stack(config: Any) -> bool:
    """Whether it is `dataclasses.asdict` of a `ModelSpec` that lists layers. A plain one is read like any config."""
    if not isinstance(config, Mapping):
        return False
    listed = (config.get(name) for name in ("layers", "mtp_layers"))
    return any(isinstance(each, list | tuple) and each and isinstance(each[0], list | tuple) for each in listed)
