"""Pytrees whose leaves are terms."""

from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import jax

from jaxloss.core.partial_loss import PartialLoss
from jaxloss.core.types import AxisName, PyTree

Terms: TypeAlias = dict[str, PartialLoss]


def is_term(node: object) -> TypeGuard[PartialLoss]:
    return isinstance(node, PartialLoss)


def map_terms(function: Callable[..., object], name: str, tree: PyTree, *others: PyTree) -> PyTree:
    """``jax.tree.map`` over a pytree that must hold nothing but `PartialLoss` terms."""

    def visit(path: jax.tree_util.KeyPath, term: object, *rest: object) -> object:
        if not is_term(term):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is a bare value, but must be a PartialLoss: a mean that is already"
                " taken cannot be weighted. Use masked_mean for per-token values, or regularizer for a term that does"
                " not depend on the batch."
            )
        return function(term, *rest)

    return jax.tree.map_with_path(visit, tree, *others, is_leaf=is_term)


def map_named(function: Callable[[str, PartialLoss], PyTree], prefix: str, tree: PyTree) -> PyTree:
    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        return function(prefix + jax.tree_util.keystr(path), node) if is_term(node) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=is_term)


def named(prefix: str, tree: PyTree) -> Terms:
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_term)
    return {prefix + jax.tree_util.keystr(path): node for path, node in nodes if is_term(node)}


def counts_only(terms: Terms) -> Terms:
    return {name: type(t)({c: t.tallies[c] for c in t.counts}, t.shared_axes) for name, t in terms.items()}


def compute(tree: PyTree, axis_name: AxisName = None) -> PyTree:
    """`PartialLoss.compute` of every term of a pytree.

    >>> import jaxloss
    >>> print(jaxloss.compute({"accuracy": jaxloss.masked_mean([True, False])})["accuracy"])
    0.5
    """
    return map_terms(lambda term: term.compute(axis_name), "tree", tree)


def merge(a: PyTree, b: PyTree) -> PyTree:
    """`PartialLoss.merge` of two pytrees, term by term. ``None`` is the empty start of a running total.

    >>> import jaxloss
    >>> total = None
    >>> for losses in ([4.0], [1.0, 1.0, 1.0]):
    ...     total = jaxloss.merge(total, {"loss": jaxloss.masked_mean(losses)})
    >>> print(total["loss"].compute())
    1.75
    """
    if a is None or b is None:
        return map_terms(lambda term: term, *(("b", b) if a is None else ("a", a)))
    shapes: list[object] = [jax.tree.structure(tree, is_leaf=is_term) for tree in (a, b)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"a and b must hold the same terms, but a is {shapes[0]} and b is {shapes[1]}.")
    return map_terms(lambda left, right: left.merge(right), "a", a, b)
