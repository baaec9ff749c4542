"""The names and nested sections of a config, as people write them. `data/conventions.json` lists the usual ones."""

import contextlib
import dataclasses
import enum
import os
import re
from collections.abc import Collection, Iterator, Mapping, MutableSequence, Sequence
from typing import Literal, NamedTuple

from jaxloss.mfu.tables import table

CONVENTIONS = table("conventions")
NAMES_OF = {field: (field, *names) for field, names in CONVENTIONS["synonyms"].items()}
# `hidden_dim` is the model's width or the MLP's.
FIELD_OF = {name: field for field, names in NAMES_OF.items() for name in names} | {"hidden_dim": "hidden_size"}
ABSENT = object()
_MAX_DEPTH = 8
# In a section about one part, a field keeps its name if that says which part is meant. Any other takes the section's
# name, so that `moe.top_k` is `moe_top_k`, and `moe.hidden_size` is not taken for the model's width.
_PART_SECTIONS = CONVENTIONS["part_sections"]
READ = {*CONVENTIONS["model_sections"], *_PART_SECTIONS}


class Section(NamedTuple):
    path: tuple[str, ...]
    fields: object

    @property
    def is_part(self) -> bool:
        return bool(self.path) and self.path[-1] in _PART_SECTIONS

    @property
    def where(self) -> str:
        return f" in section {'.'.join(self.path)!r}" if self.path else ""


def suggests(meaning: Literal["structural", "incidental", "other_subject", "unusual_attention"], name: str) -> bool:
    """Whether a word in `name` has that meaning. Such a guess may refuse a config, but never changes a count."""
    return bool(re.search("|".join(CONVENTIONS["patterns"][meaning]), name.lower()))


def sections(config: object, dismissed: Collection[str], path: tuple[str, ...] = ()) -> Iterator[Section]:
    """`config`, and those of its sections that describe the model."""
    if hasattr(config, "to_diff_dict") and hasattr(config, "to_dict"):
        config = config.to_dict()  # The objects of transformers have attributes that their files lack.
    inner = {name: lookup(config, name) for name in sorted(READ - {*dismissed})}
    inner = {name: value for name, value in inner.items() if is_section(value) and path.count(name) < 2}
    if Section(path, config).is_part:
        part, words = path[-1], re.compile(_PART_SECTIONS[path[-1]])
        yield Section(path, {k if words.search(k) else f"{part}_{k}": value for k, value in entries(config).items()})
    elif not inner.keys() & {"config", "cfg"} or hasattr(config, "keys"):
        yield Section(path, config)
    elif dataclasses.is_dataclass(config):
        # A module that keeps a config is read through it and its declared fields: other attributes may mean anything.
        yield Section(path, {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)})
    for name, value in inner.items():
        yield from sections(value, dismissed, (*path, name))


def is_section(value: object) -> bool:
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        return True
    is_record = hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    return is_record and not callable(value) and not isinstance(value, enum.Enum | os.PathLike | Sequence)


def lookup(config: object, name: str) -> object:
    return config.get(name, ABSENT) if isinstance(config, Mapping) else getattr(config, name, ABSENT)


def entries(config: object) -> dict[str, object]:
    """The public fields that have a value. A property may do anything, so one is run only if it may be a size."""
    found = {}
    for key in config if isinstance(config, Mapping) else dir(config):
        name = str(key)
        is_property = "property" in type(getattr(type(config), name, None)).__name__
        if not name.startswith("_") and (not is_property or suggests("structural", name)):
            with contextlib.suppress(Exception):  # Such as Hydra's, for a value that only a running job has.
                value = lookup(config, key)
                if not (is_property and is_section(value)):  # Levanter derives named axes from its sizes.
                    found[name] = list(value) if isinstance(value, MutableSequence) else value
    return found


def nested_fields(section: Section) -> Iterator[tuple[Section, str, object]]:
    """Each field in the sections and lists of sections below `section` that may describe the text decoder."""
    pending, seen = [section], {}  # YAML's aliases and objects' references may form cycles.
    while pending:
        holder = pending.pop(0)
        for name, value in entries(holder.fields).items():
            if holder is not section:
                yield holder, name, value
            for item in filter(is_section, [value, *value] if isinstance(value, list | tuple) else [value]):
                if id(item) not in seen and len(holder.path) < _MAX_DEPTH and not suggests("other_subject", name):
                    seen[id(item)] = item
                    pending.append(Section((*holder.path, name), item))
