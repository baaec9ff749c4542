"""One way to read the fields of a mapping, a config object or a module."""

import enum
from collections.abc import Mapping, Sequence

from jaxloss.mfu.readers.sections import ABSENT, Section, is_section, lookup, nested_fields, sections
from jaxloss.mfu.scalars import as_amount, as_count, as_flag

# Layers are read one by one. A larger number is a mistake, and would take long to read.
_MAX_LAYERS = 4096


def uncountable(reason: str) -> ValueError:
    return ValueError(
        f"{reason}. Describe the model with ModelSpec(...), or count any JAX model with count_flops(fn, *args)."
    )


def unsettled(reason: str, statement: str) -> ValueError:
    return ValueError(
        f"{reason}. State it: ModelSpec.from_config(config, {statement}), or --set {statement} on the command line."
    )


def checked_depth(name: str, num_layers: int) -> int:
    if num_layers > _MAX_LAYERS:
        raise ValueError(f"{name} gives {num_layers:,} layers, but a config may have at most {_MAX_LAYERS:,}")
    return num_layers


class Fields:
    """A config's fields, under those that the caller stated and over the defaults of its kind.

    The methods take all the names that one field may have. It is an error if two of them disagree. A name with a dot
    is that of a field in a section.
    """

    def __init__(self, config: object, stated: Mapping[str, object]) -> None:
        self.stated = stated
        self.dismissed = {name for name, value in stated.items() if value is None or value is False}
        self.sections = list(sections(config, self.dismissed))
        self.defaults: Mapping[str, object] = {}
        # This kind of config's own names for a field. If it has none, the field keeps its default.
        self.spellings: Mapping[str, Sequence[str]] = {}
        self.consulted: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.stated or bool(self._own(name))

    def section(self, name: str) -> object:
        """The nested config `name`, which is empty if it is absent."""
        value = self.get(name)
        if not (value is None or is_section(value)):
            raise TypeError(f"{name} must be a mapping of field names to values, got {value!r:.80}")
        return {} if value is None else value

    def spell(self, *names: str) -> list[str]:
        return [spelling for name in names for spelling in self.spellings.get(name, (name,))]

    def get(self, *names: str) -> object:
        """The value, or `None`. A field that is present and null does not take its default."""
        return self._find(names)[1]

    def optional(self, *names: str) -> int | None:
        """A size that may be absent, null or zero."""
        name, value = self._find(names)
        return None if value is None else as_count(name, value, minimum=0)

    def size(self, *names: str, minimum: int = 1) -> int:
        name, value = self._find(names)
        if value is None:
            names = (*self.spell(*names),) or names
            others = f" (nor {', '.join(names[1:])})" if names[1:] else ""
            nested = (each for section in self.sections for each in nested_fields(section))
            if places := sorted({section.where for section, name, size in nested if name in names and size}):
                others += f" except{' and'.join(places)}: if a section is the model, pass that section"
            raise unsettled(f"the config gives no {names[0]}{others}", f"{names[0]}=...")
        return as_count(name, value, minimum=minimum)

    def factor(self, name: str) -> float:
        return as_amount(*self._find([name])) if self.get(name) is not None else self.size(name)

    def depth(self, name: str = "num_hidden_layers") -> int:
        return checked_depth(self._find([name])[0], self.size(name, minimum=0))

    def flag(self, *names: str) -> bool | None:
        name, value = self._find(names)
        return None if value is None else as_flag(name, value)

    def items(self, *names: str) -> Sequence[object] | None:
        name, value = self._find(names)
        if value is None or (isinstance(value, Sequence) and not isinstance(value, str)):
            return value
        raise TypeError(f"{name} must be a list or tuple, got {value!r:.80}")

    def refuse(self, neutral: Mapping[str, object]) -> None:
        """Raises if one of these fields is set, and not to the value that leaves the model a plain decoder."""
        for name, value in neutral.items():
            if (found := self.get(name)) and label(found) != label(value):
                raise uncountable(f"there is no formula for a model with {name}={found!r}")

    def _find(self, asked: Sequence[str]) -> tuple[str, object]:
        names = self.spell(*asked)
        self.consulted.update(name.partition(".")[0] for name in names)
        found = [(name, self.stated[name], "") for name in names if name in self.stated]
        found = found or [each for name in names for each in self._own(name)]
        found = found or [(name, self.defaults[name], "") for name in asked if name in self.defaults]
        given = [(name, value, where) for name, value, where in found if value is not None]
        if any(value != given[0][1] for _, value, _ in given[1:]):
            both = " and ".join(f"{name}={value!r}{where}" for name, value, where in given)
            raise unsettled(f"{both} could each be {names[0]}", f"{names[0]}=...")
        return given[0][:2] if given else ("", None)

    def _own(self, name: str) -> list[tuple[str, object, str]]:
        outer, _, field = name.rpartition(".")
        places = [Section((), self.section(outer))] if outer else self.sections
        return [(name, value, each.where) for each in places if (value := lookup(each.fields, field)) is not ABSENT]


def label(value: object) -> str:
    """The lower-case name of an enum member, a function or a string, which configs use interchangeably."""
    return (value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", str(value))).lower()
