"""What an operation declares: its results, their dimensions, its FLOPs, its derivatives and its implementations."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax

from jaxloss.core.checks import check_option
from jaxloss.core.types import PyTree
from jaxloss.ops import mapping
from jaxloss.ops.partition import Split
from jaxloss.ops.target import Target

ImplementationName: TypeAlias = Literal["pallas", "xla", "interpret"] | None


class Site(NamedTuple):
    """Where a call runs."""

    target: Target
    batch: tuple[int, ...]
    """The sizes of the axes that ``vmap`` has put around the call."""
    split: Split
    """The mesh axes that split each dimension. They are not known yet when an implementation is chosen."""


class Implementation(NamedTuple):
    """One row of an operation's table. A call takes the first row that suits it, among those of the name it gives."""

    name: str | None
    """The value of ``implementation=`` that asks for it, or ``None`` for a row that stands in for every name."""
    run: Callable[..., PyTree]
    """``run(op, site, inputs)``, on one device's shard."""
    suits: Callable[..., bool] = lambda op, site, inputs: True
    """``suits(op, site, input types)``. The last row of a name runs when that name is given, suited or not.
    Rows below one that suits every call run only by name."""
    needs_shards: bool = False
    """True for a kernel or a data-dependent loop, whose inputs XLA would gather instead of splitting the work."""
    vmap: Callable[[Callable, mapping.Levels], Callable] = mapping.vectorized
    """How `run` is applied over the axes of ``vmap``."""


@dataclasses.dataclass(frozen=True)
class Op:
    """A function from a pytree of arrays to another, described for one call. `primitive.apply` makes that call.

    Its fields are its static arguments. Where a method is given types, they are those of one element of any ``vmap``.
    """

    implementations: ClassVar[tuple[Implementation, ...]]
    implementation: ImplementationName

    def result_types(self, inputs: PyTree) -> PyTree:
        """The shape and dtype of each result."""
        raise NotImplementedError

    def dims(self, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Pytree prefixes of the inputs and of the results, with strings that name their dimensions.

        In ``"... _ vocab"``, the dots are the tokens' dimensions, ``_`` is one that an implementation needs whole, and
        any other name may be split over devices. A result is summed over the split dimensions that it lacks.
        """
        raise NotImplementedError

    def flops(self, inputs: PyTree) -> int:
        """The FLOPs of its matmuls, with every token counted."""
        return 0

    def jvp(self, inputs: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        """The results and their tangents. Zero is ``None``, both ways, and may stand for a whole subtree."""
        raise NotImplementedError

    def transpose(self, inputs: PyTree, cotangents: PyTree) -> PyTree:
        """For an operation that is linear in the `inputs` that are ``None``: their cotangents, arranged as `inputs`."""
        raise NotImplementedError

    def pruned(self, used: PyTree) -> "Op":
        """An operation on the same inputs that may leave out, as ``None``, the results that are not `used`."""
        return self

    def manual_split(self) -> Split:
        """Dimensions that the caller's own ``shard_map`` has split. Sums over them are left to the caller."""
        return {}

    def treats_tokens_apart(self) -> bool:
        """Whether each token's results come from it alone, so that a ``vmap`` over tokens just adds more of them."""
        return False

    def choose(self, site: Site, inputs: PyTree) -> Implementation:
        rows = [row for row in self.implementations if not row.name or self.implementation in (None, row.name)]
        usable = (row for row in rows if site.target.reaches_shards or not row.needs_shards)
        return next((row for row in usable if row.suits(self, site, inputs)), rows[-1])


def tangent_of(function: Callable[..., PyTree], args: PyTree, tangents: PyTree) -> PyTree:
    """JAX's own derivative of ``function(*args)``, in the leaves whose tangent is not ``None``."""
    moving = jax.tree.map(lambda x, tangent: None if tangent is None else x, args, tangents)
    with_the_rest = functools.partial(jax.tree.map, lambda x, new: x if new is None else new, args)
    return jax.jvp(lambda moved: function(*with_the_rest(moved)), (moving,), (tangents,))[1]


def has_work(site: Site, x: mapping.Shaped) -> bool:
    """Whether `x` and the batch around it are neither empty nor of symbolic size, as a kernel's grid needs."""
    size = math.prod((*site.batch, *x.shape))
    return not jax.export.is_symbolic_dim(size) and size > 0


def check_implementation_name(implementation: object) -> None:
    check_option("implementation", implementation, (None, "pallas", "xla", "interpret"))
