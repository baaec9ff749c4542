"""From a config of any kind to a `ModelSpec`. Only this package knows the names of models."""

import os
from collections.abc import Mapping
from typing import Any

from jaxloss.mfu.readers import flax_configs, huggingface, maxtext
from jaxloss.mfu.readers.fields import Fields
from jaxloss.mfu.readers.files import load_config_file
from jaxloss.mfu.spec import ModelSpec


def read_config(config: Any, stated: Mapping[str, Any]) -> ModelSpec:
    if isinstance(config, str | os.PathLike):
        config = load_config_file(config)
    if isinstance(config, bytes | int | float | list | tuple | None):
        raise TypeError(
            f"config must be a ModelSpec, a config object or module, a mapping or a path, got {config!r:.80}"
        )
    fields = Fields(config, stated)
    if maxtext.recognises(fields):
        spec = maxtext.read(fields)
    elif huggingface.recognises(fields):
        spec = huggingface.read(fields)
    else:
        spec = flax_configs.read(fields)
    if ignored := sorted(stated.keys() - fields.consulted):
        raise ValueError(f"stating {', '.join(ignored)} would change nothing: this config is read by other field names")
    return spec
