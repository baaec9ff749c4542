"""The terms of a loss as a flat dict, named by their place in what ``loss_fn`` returned."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxloss.core.partial_loss import PartialLoss, refuse_stacked
from jaxloss.core.term_trees import is_term, map_terms
from jaxloss.core.types import PyTree

Terms: TypeAlias = dict[str, PartialLoss]


def map_named(function: Callable[[str, PartialLoss], PyTree], prefix: str, tree: PyTree) -> PyTree:
    def visit(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        return function(prefix + jax.tree_util.keystr(path), node) if is_term(node) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=is_term)


def named(prefix: str, tree: PyTree) -> Terms:
    terms: Terms = {}
    map_named(terms.__setitem__, prefix, tree)
    return terms


def loss_terms(name: str, tree: PyTree) -> Terms:
    map_terms(refuse_stacked, name, tree)
    if not (terms := named("loss", tree)):
        raise ValueError(f"{name} is {tree!r}, but must hold at least one PartialLoss.")
    for place, term in terms.items():
        if not term.sums:
            raise TypeError(
                f"{place} is a {type(term).__name__}, a metric whose gradient cannot be taken piece by piece. Return it"
                " in aux, with has_aux=True."
            )
    return terms


def counts_only(terms: Terms) -> Terms:
    return {
        name: dataclasses.replace(term, tallies={count: term.tallies[count] for count in term.counts})
        for name, term in terms.items()
    }
