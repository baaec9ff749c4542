"""One way to read the fields of a mapping, a config object or a module."""

import dataclasses
import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxloss.mfu.checks import as_amount, as_count, as_flag

_ABSENT = object()
# Layers are read one by one. A larger number is a mistake, and would take long to read.
MAX_LAYERS = 4096


def uncountable(reason: str) -> ValueError:
    return ValueError(
        f"{reason}. Describe the model with ModelSpec(...), or count any JAX model with count_flops(fn, *args)."
    )


def unsettled(reason: str, statement: str) -> ValueError:
    return ValueError(
        f"{reason}. State it: ModelSpec.from_config(config, {statement}), or --set {statement} on the command line."
    )


def checked_depth(name: str, num_layers: int) -> int:
    if num_layers > MAX_LAYERS:
        raise ValueError(f"{name} gives {num_layers:,} layers, but a config may have at most {MAX_LAYERS:,}")
    return num_layers


class Fields:
    """A config's fields, under those that the caller stated and over the defaults of its kind.

    The methods take all the names that one field may have. It is an error if two of them disagree.
    """

    def __init__(self, config: Any, stated: Mapping[str, Any]) -> None:
        self.config, self.stated = config, stated
        self.defaults: Mapping[str, Any] = {}
        # This kind of config's own names for a field. If it has none, the field keeps its default.
        self.spellings: Mapping[str, Sequence[str]] = {}
        self.consulted: set[str] = set()
        # The objects of transformers have attributes that their files lack or spell otherwise.
        self._sources = [each.to_dict() if hasattr(each, "to_diff_dict") else each for each in _sources(config)]

    def __contains__(self, name: str) -> bool:
        return name in self.stated or self._own(name) is not _ABSENT

    def names(self) -> set[str]:
        """What the config may have as fields. For an object that includes its methods."""
        listed = (source if isinstance(source, Mapping) else dir(source) for source in self._sources)
        return {name for names in listed for name in names if isinstance(name, str) and not name.startswith("_")}

    def enter(self, name: str) -> None:
        """Makes the nested config `name` the one that is read."""
        self._sources = [self.nested(name).config]

    def nested(self, name: str) -> "Fields":
        """The fields of the nested config `name`, of which there are none if it is absent."""
        value = self.get(name)
        if isinstance(value, str | int | float | Sequence):
            raise TypeError(f"{name} must be a mapping of field names to values, got {value!r:.80}")
        return Fields({} if value is None else value, {})

    def spell(self, *names: str) -> list[str]:
        return [spelling for name in names for spelling in self.spellings.get(name, (name,))]

    def get(self, *names: str) -> Any:
        """The value, or `None`. A field that is present and null does not take its default."""
        return self._find(names)[1]

    def optional(self, *names: str) -> int | None:
        """A size that may be absent, null or zero."""
        name, value = self._find(names)
        return None if value is None else as_count(name, value, minimum=0)

    def size(self, *names: str, minimum: int = 1) -> int:
        name, value = self._find(names)
        if value is None:
            names = (*self.spell(*names),)
            others = f" (nor {', '.join(names[1:])})" if names[1:] else ""
            raise unsettled(f"the config gives no {names[0]}{others}", f"{names[0]}=...")
        return as_count(name, value, minimum=minimum)

    def factor(self, name: str) -> float:
        return as_amount(*self._find([name])) if self.get(name) is not None else self.size(name)

    def layer_count(self, *names: str) -> int:
        return checked_depth(self._find(names)[0], self.size(*names, minimum=0))

    def flag(self, *names: str) -> bool | None:
        name, value = self._find(names)
        return None if value is None else as_flag(name, value)

    def items(self, *names: str) -> Sequence[Any] | None:
        name, value = self._find(names)
        if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
            raise TypeError(f"{name} must be a list or tuple, got {value!r:.80}")
        return value

    def refuse(self, neutral: Mapping[str, Any]) -> None:
        """Raises if one of these fields is set, and not to the value that leaves the model a plain decoder."""
        for name, value in neutral.items():
            if (found := self.get(name)) and found != value:
                raise uncountable(f"there is no formula for a model with {name}={found!r}")

    def _find(self, asked: Sequence[str]) -> tuple[str, Any]:
        names = self.spell(*asked)
        self.consulted.update(names)
        found = {name: self.stated[name] for name in names if name in self.stated}
        found = found or {name: value for name in names if (value := self._own(name)) is not _ABSENT}
        found = found or {name: self.defaults[name] for name in asked if name in self.defaults}
        given = [(name, value) for name, value in found.items() if value is not None]
        if any(value != given[0][1] for _, value in given[1:]):
            both = " and ".join(f"{name}={value!r}" for name, value in given)
            raise unsettled(f"{both} could each be {names[0]}", f"{names[0]}=...")
        return given[0] if given else ("", None)

    def _own(self, name: str) -> Any:
        for source in self._sources:
            if (value := _lookup(source, name)) is not _ABSENT:
                return value
        return _ABSENT


def _sources(config: Any) -> list[Any]:
    """A module that keeps a config is read through it and its declared fields: other attributes may mean anything."""
    for name in ("config", "cfg"):
        inner = _lookup(config, name)
        if inner is not _ABSENT and not isinstance(inner, str | os.PathLike | None):
            if dataclasses.is_dataclass(config):
                return [{field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}, inner]
            return [config, inner] if isinstance(config, Mapping) else [inner]
    return [config]


def _lookup(source: Any, name: str) -> Any:
    return source.get(name, _ABSENT) if isinstance(source, Mapping) else getattr(source, name, _ABSENT)


def label(value: Any) -> str:
    """The lower-case name of an enum member, a function or a string, which configs use interchangeably."""
    return (value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", str(value))).lower()
