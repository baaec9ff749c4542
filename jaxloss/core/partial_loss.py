"""A loss that stays a sum until the whole batch is known."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NoReturn, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloss.core import agreement, linearity, mesh, pytrees
from jaxloss.core.checks import accumulation_dtype, as_scalar, is_inexact, spoil
from jaxloss.core.tally import Peak, Tally, read_off
from jaxloss.core.types import Axes, AxisName

Term = TypeVar("Term", bound="PartialLoss")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PartialLoss:
    """The loss of one piece of a batch, as a pytree of totals that add up across pieces.

    >>> import jaxloss
    >>> short, long = jaxloss.masked_mean([4.0]), jaxloss.masked_mean([1.0, 1.0, 1.0])
    >>> whole = short.merge(long)
    >>> print(whole, whole.compute(), whole.count, (2 * whole).compute())
    Mean(total=7.0, weight=4) 1.75 4 3.5

    A kind of loss is a subclass that sets `sums`, `counts` and `formula`, and is built with `of`. Totals that are in
    neither list are merged and reduced for `read` alone, and no coefficient scales them. A kind with no `sums`, or
    whose formula is not linear in them, is a metric: it can go in ``aux``, and is an error as a step's loss.

    `value_and_grad` knows no kind by name. A kind that needs more overrides these hooks: `same_in_every_piece`,
    `stack_advice`, `stray_axis_advice` and `refuse_sum_over`.
    """

    sums: ClassVar[tuple[str, ...]]
    """The totals that carry gradient. `formula` is linear in them, so that pieces can be differentiated apart."""
    counts: ClassVar[tuple[str, ...]]
    """The totals that carry none. The first is a scalar, which `count` reports."""
    formula: ClassVar[Callable[..., jax.Array]]
    """A static method from the sums and counts, as float keyword arguments, to the loss."""

    same_in_every_piece: ClassVar[bool] = False
    """Whether every piece holds the whole term. A step then counts it once, and gives NaN if two pieces disagree."""
    stack_advice: ClassVar[str] = (
        "If its entries are losses of their own, such as one per layer, make each a term: [jax.tree.map(lambda x: x[i],"
        " stack) for i in range(n)]. Only if they are pieces of one batch, merge them."
    )
    """The sentences that end the error for a stack of terms, which ``scan`` or ``vmap`` returned."""
    stray_axis_advice: ClassVar[str] = (
        'If the devices there hold copies, gather with all_gather(..., to="invarying"). If they split a vocabulary, '
        "pass vocab_axis_name. Add the axis to axis_name only if each token is scored on just one of them, as in a "
        "pipeline whose other stages mask it out."
    )
    """The sentences that end a step's error for a term that varies over an axis that the batch does not."""

    tallies: dict[str, Tally]
    shared_axes: Axes = ()
    """Untracked axes over which every device holds the same totals, which must be counted once."""

    __array_ufunc__ = None  # so that NumPy hands `coefficient * partial` to __rmul__

    def __init_subclass__(cls) -> None:
        pytrees.register(cls, ("tallies",), ("shared_axes",))

    def __post_init__(self) -> None:
        pytrees.introduce_to_flax(type(self), ("tallies",))
        if self.shared_axes:  # the record ends with the shard_map or pmap, so that terms are alike outside it
            object.__setattr__(self, "shared_axes", mesh.in_scope(self.shared_axes))

    @classmethod
    def of(cls, **totals: ArrayLike) -> Self:
        """The piece with these totals."""
        if missing := [name for name in (*cls.sums, *cls.counts) if name not in totals]:
            raise TypeError(f"{cls.__name__}.of needs {missing} too, since its sums and counts name them.")
        for count in (x for name in cls.counts if isinstance(x := totals[name], jax.core.Tracer) and is_inexact(x)):
            totals |= {n: linearity.tied_to(jnp.asarray(x), count) for n in cls.sums if is_inexact(x := totals[n])}
        fixed = {name: x for name, x in totals.items() if name not in cls.sums and isinstance(x, jax.Array)}
        return cls({name: Tally.of(x) for name, x in (totals | jax.lax.stop_gradient(fixed)).items()})

    def compute(self, axis_name: AxisName = None) -> jax.Array:
        """The loss over all devices, or 0 if nothing was counted. `axis_name` is as for `all_reduce`."""
        axes = self._axes_to_sum(axis_name)
        if axes and not self.same_in_every_piece and all(type(tally) is Tally for tally in self.tallies.values()):
            # As floats, sums and counts travel in one all-reduce.
            return read_off(self.formula(**mesh.psum(_formula_arguments(self, self), axes)))
        whole = self._all_reduce_over(axes) if axes else self
        return read_off(share_of(whole, whole))

    def all_reduce(self, axis_name: AxisName = None) -> Self:
        """This loss summed over the mesh, fit for ``out_specs=P()``.

        By default it is summed over every ``shard_map`` axis that it varies on; ``axis_name=()`` leaves it local.
        ``pmap`` and ``check_vma=False`` need the axes named. A term is never summed over an axis twice.
        """
        axes = self._axes_to_sum(axis_name)
        return replicated_over(self._all_reduce_over(axes), axes)

    def merge(self, other: Self) -> Self:
        """Two pieces of one loss as one."""
        if type(other) is not type(self):
            raise TypeError(f"Cannot merge a {type(self).__name__} with a {type(other).__name__}: they must be alike.")
        refuse_stacked(self)
        refuse_stacked(other)
        return _merge(self, other)

    @property
    def count(self) -> jax.Array | np.ndarray:
        """The denominator so far: a number of tokens or sequences, or a sum of weights.

        Outside ``jit`` it is an exact 64-bit NumPy scalar. Inside, a number beyond JAX's widest integer reads -1.
        """
        return self.read(self.counts[0])

    def read(self, name: str) -> jax.Array | np.ndarray:
        """One of the totals that were given to `of`, as merged so far. Its type is as for `count`."""
        refuse_stacked(self)
        if name not in self.tallies:
            raise ValueError(f"name is {name!r}, but this {type(self).__name__} holds only {list(self.tallies)}.")
        return read_off(self.tallies[name].read())

    def refuse_sum_over(self, name: str, axes: Axes) -> None:
        """Raise a ``ValueError`` if a sum over `axes` would give a wrong number. By default, any sum is allowed.

        A step calls this for a term, in the loss or in ``aux``, that it is about to sum over mesh axes that do not
        split the batch.

        Args:
          name: the term's place in what ``loss_fn`` returned, for the message.
          axes: those axes. There is at least one.
        """

    def __dir__(self) -> list[str]:
        """What a term offers. What declares its kind belongs to the class, and its fields are the stored format."""
        hidden = {*PartialLoss.__annotations__, "of", "refuse_sum_over"}
        return [name for name in super().__dir__() if name not in hidden]

    def __repr__(self) -> str:
        # JAX also prints pytrees whose leaves are shapes or specs, which cannot be read.
        readable = all(isinstance(word, jax.Array | np.ndarray) for word in jax.tree.leaves(self))
        totals = ", ".join(f"{name}={tally.read() if readable else tally}" for name, tally in self.tallies.items())
        return f"{type(self).__name__}({totals})"

    def __mul__(self, coefficient: ArrayLike) -> Self:
        if not self.sums:
            raise TypeError(f"A {type(self).__name__} is a metric, which takes no coefficient. Scale its values.")
        if fault := _nonlinearity(self, allow_offset=False):
            raise TypeError(f"{type(self).__name__}.formula {fault}, so it takes no coefficient. Scale its compute().")
        return _scale(self, as_scalar("A PartialLoss's coefficient", coefficient))

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self * (1 / as_scalar("A PartialLoss's divisor", divisor))

    def __neg__(self) -> Self:
        return self * -1

    def __float__(self) -> NoReturn:
        raise TypeError("A PartialLoss is not a number yet: call its compute().")

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(
            "A PartialLoss cannot be added. Join two pieces of one loss with a.merge(b). For several terms, return a "
            "dict of them from loss_fn, or add their .compute() values."
        )

    __radd__ = __sub__ = __rsub__ = __add__

    def _axes_to_sum(self, axis_name: AxisName) -> Axes:
        refuse_stacked(self)
        return mesh.split_axes(self, axis_name, self.shared_axes)

    def _all_reduce_over(self, axes: Axes) -> Self:
        return map_tallies(self, lambda tally: tally.sum_over(axes))


def replicated_over(term: Term, axis_name: AxisName) -> Term:
    """Record that the totals have been summed over `axis_name`, in case JAX does not track that."""
    axes = mesh.without(mesh.untracked(mesh.named_axes(axis_name)), term.shared_axes)
    return dataclasses.replace(term, shared_axes=term.shared_axes + axes)


def map_tallies(term: Term, function: Callable[[Tally], Tally]) -> Term:
    """`term` with `function` applied to each of its totals."""
    return dataclasses.replace(term, tallies={name: function(tally) for name, tally in _addable(term).items()})


def float_count(term: PartialLoss) -> jax.Array:
    return term.tallies[term.counts[0]].to_float(float)


def refuse_stacked(term: PartialLoss) -> None:
    """Raise a ``ValueError`` if `term` is a stack of terms."""
    if shape := jnp.shape(term.tallies[term.counts[0]].high):
        raise ValueError(f"This PartialLoss is a stack of shape {shape}, made by scan or vmap. {term.stack_advice}")


def refuse_nonlinear(name: str, term: PartialLoss, *, as_share: bool) -> None:
    """Raise a ``TypeError`` unless the gradients of this term's pieces add up; with `as_share`, their values too."""
    if fault := _nonlinearity(term, allow_offset=not as_share):
        raise TypeError(
            f"{name} is a {type(term).__name__}, whose formula {fault}, so its pieces do not add up. Return the term "
            f"from fn, and {linearity.USE_WHOLE_BATCH}, by calling compute() on the result."
        )


def _nonlinearity(term: PartialLoss, *, allow_offset: bool) -> str | None:
    if term.formula.__module__.startswith("jaxloss."):  # the tests check these, which spares every program the trace
        return None
    sums, counts = (tuple((n, term.tallies[n].high.shape) for n in names) for names in (term.sums, term.counts))
    return linearity.nonlinearity(term.formula, sums, counts, allow_offset=allow_offset)


def _addable(term: PartialLoss) -> dict[str, Tally]:
    """The totals, less any maximum of nothing, which is 0 in a term of zeros and would beat negative values."""
    return {name: t.only_if(float_count(term) != 0) if isinstance(t, Peak) else t for name, t in term.tallies.items()}


def _formula_arguments(piece: PartialLoss, whole: PartialLoss) -> dict[str, jax.Array]:
    dtype = accumulation_dtype(*(piece.tallies[name].high.dtype for name in piece.sums or piece.counts))
    sums = {name: piece.tallies[name].to_float(dtype) for name in piece.sums}
    counts = {name: whole.tallies[name].to_float(dtype) for name in piece.counts}
    return sums | counts


@jax.jit
def share_of(piece: PartialLoss, whole: PartialLoss) -> jax.Array:
    """What `piece` adds to the loss of `whole`, of which only the counts are read."""
    return piece.formula(**_formula_arguments(piece, whole))


@functools.partial(jax.jit, inline=True)
def _scale(piece: Term, coefficient: jax.Array) -> Term:
    sums = {name: piece.tallies[name] for name in piece.sums}
    scaled = jax.tree.map(lambda word: word * coefficient.astype(word.dtype), sums)
    return dataclasses.replace(piece, tallies=piece.tallies | scaled)


@jax.jit
def _merge(a: Term, b: Term) -> Term:
    left, right = ({name: t.high.dtype.name + str(list(t.high.shape)) for name, t in x.tallies.items()} for x in (a, b))
    if left != right:
        raise ValueError(
            f"Cannot merge totals {left} with {right}. Pieces of one loss need the same dtypes and options, and either"
            " boolean masks or weights throughout."
        )
    first, second = _addable(_as_part_beside(a, b)), _addable(_as_part_beside(b, a))
    return dataclasses.replace(a, tallies={name: first[name] + second[name] for name in first})


def _as_part_beside(term: Term, other: Term) -> Term:
    """`term`, fit to be added to `other` where only one of the two is known to be the same on every device."""
    if axes := mesh.without(mesh.varying_axes(other), mesh.varying_axes(term)):  # or a later sum would count its copies
        term = map_tallies(term, lambda tally: mesh.vary(tally, axes).only_if(mesh.is_first(axes)))
    if axes := mesh.without(other.shared_axes, term.shared_axes):  # a running total, or else a piece that is not whole
        term = spoil(term, agreement.identical(term, axes))
    return term
