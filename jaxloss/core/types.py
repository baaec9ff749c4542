"""Names for types that the whole package uses."""

from collections.abc import Hashable
from typing import Any, TypeAlias, TypeVar

PyTree: TypeAlias = Any
"""A nest of containers that JAX can flatten, whose structure only the caller knows."""
Tree = TypeVar("Tree")
Axes: TypeAlias = tuple[Hashable, ...]
AxisName: TypeAlias = Hashable | Axes | None
