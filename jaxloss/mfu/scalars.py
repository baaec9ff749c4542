"""Host numbers: Python, NumPy or concrete JAX scalars in, Python numbers out, which cannot overflow."""

import dataclasses
import reprlib
import sys
from collections.abc import Mapping
from typing import ClassVar, Self, dataclass_transform

import jax


def as_count(name: str, value: object, *, minimum: int = 1) -> int:
    number = _as_number(name, value)
    if number < minimum or number != int(number):
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(number)


def as_amount(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = _as_number(name, value)
    if number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'zero or more' if allow_zero else 'positive'}, got {value!r}")
    return float(number)


def as_flag(name: str, value: object) -> bool:
    """`value` as a `bool`. Truthiness would not do: it reads the string "false" as true."""
    if getattr(value, "shape", ()) != () or value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_scalar(name: str, value: object) -> None:
    """Refuses what cannot be one number on the host, without reading its value."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced: FLOPs and MFU are computed on the host, outside jit")
    if shape := getattr(value, "shape", ()):
        raise TypeError(f"{name} must be one number, got an array of shape {shape}")


def _as_number(name: str, value: object) -> int | float:
    check_scalar(name, value)
    number = value.item() if hasattr(value, "shape") and hasattr(value, "item") else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} must be one number, got {reprlib.repr(value)}")
    if not abs(number) <= sys.float_info.max:  # `math.isfinite` overflows on a huge integer.
        raise ValueError(f"{name} must be finite, got {value!r}")
    return number


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Sizes:
    """Each subclass is a frozen dataclass, whose sizes and flags are checked and made Python's own."""

    _may_be_zero: ClassVar[tuple[str, ...]] = ()  # So may a size whose default is zero.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            name, value = field.name, getattr(self, field.name)
            if value is not field.default and field.type in (bool, bool | None):
                object.__setattr__(self, name, as_flag(name, value))
            elif value is not field.default and field.type in (int, int | None):
                minimum = 0 if field.default == 0 or name in self._may_be_zero else 1
                object.__setattr__(self, name, as_count(name, value, minimum=minimum))

    @classmethod
    def of(cls, sizes: Mapping[str, object]) -> Self:
        """From sizes that have not been checked yet."""
        return cls(**sizes)
