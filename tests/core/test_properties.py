"""Seeded properties of tallies and of merging."""

import math
import operator

import chex
import jax
import numpy as np
import pytest

import jaxloss
from jaxloss.core.tally import Tally

SEEDS = pytest.mark.parametrize("seed", range(3))


def in_random_order(rng, items, join):
    """`items` joined pair by pair, in a random order and bracketing."""
    items = list(items)
    while len(items) > 1:
        items.append(join(*(items.pop(rng.integers(len(items))) for _ in range(2))))
    return items[0]


@SEEDS
def test_integer_tallies_are_exact(seed):
    rng = np.random.default_rng(seed)
    values = (2 ** rng.uniform(0, 31, 64)).astype(np.int32)
    assert in_random_order(rng, map(Tally.of, values), operator.add).read() == values.sum(dtype=np.int64)
    assert Tally.of(values).sum().read() == values.sum(dtype=np.int64)


@SEEDS
def test_float_tallies_keep_what_float32_would_round_away(seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=64) * 10 ** rng.uniform(-4, 4, 64)).astype(np.float32)
    total = in_random_order(rng, map(Tally.of, values), jax.jit(operator.add))
    assert abs(total.read() - math.fsum(values)) <= 1e-12 * np.abs(values).sum()


@SEEDS
@pytest.mark.parametrize("weighted", [False, True])
def test_merging_in_any_order_gives_the_whole(seed, weighted):
    rng = np.random.default_rng(seed)
    mask = rng.random((16, 5)) < rng.random((16, 1)) ** 2
    values = np.where(mask, rng.normal(3, 2, mask.shape), np.nan).astype(np.float32)
    weights = mask * rng.random(mask.shape, np.float32) if weighted else mask
    kinds = jaxloss.masked_mean, jaxloss.masked_sum, jaxloss.masked_max, jaxloss.masked_min
    pieces = [[kind(*row) for kind in kinds] for row in zip(values, weights, strict=True)]
    total = np.nansum(values.astype(np.float64) * weights)
    expected = [total / weights.sum(dtype=np.float64), total, np.nanmax(values), np.nanmin(values)]

    chex.clear_trace_counter()
    merge = jax.jit(chex.assert_max_traces(lambda a, b: jaxloss.merge(a, b), n=1))
    merged = in_random_order(rng, pieces, merge)
    chex.assert_trees_all_equal_shapes_and_dtypes(merged, pieces[0])
    chex.assert_trees_all_close(jaxloss.compute(merged), expected, rtol=1e-6)


def test_the_advice_for_a_stack_keeps_its_entries_apart():
    stack = jax.vmap(jaxloss.masked_mean)(np.array([[4.0, 0.0], [1.0, 1.0]]), np.array([[True, False], [True, True]]))
    with pytest.raises(ValueError, match="make each a term"):
        stack.compute()
    assert jaxloss.compute([jax.tree.map(operator.itemgetter(i), stack) for i in range(2)]) == [4, 1]
