"""The term that a cross-entropy returns."""

from collections.abc import Callable
from typing import Literal, ParamSpec, Protocol, cast, overload

import jax

from jaxloss.core import mesh
from jaxloss.core.groups import Groups
from jaxloss.core.means import Mean, divide, total_weight, with_groups
from jaxloss.core.partial_loss import refuse_stacked
from jaxloss.core.tally import read_off
from jaxloss.core.types import Axes
from jaxloss.ops.head.contract import SoftmaxStatistics

_P = ParamSpec("_P")


class CrossEntropy(Mean):
    """A mean cross-entropy with metrics, which are merged and reduced with it and which no coefficient scales.

    Each is a weighted mean over the tokens that the term holds so far. Inside ``shard_map``, call `all_reduce` first.
    """

    @property
    def accuracy(self) -> jax.Array:
        """The share of tokens whose label's logit is above every other."""
        return self._mean("correct")

    @property
    def nll(self) -> jax.Array:
        """The mean negative log-likelihood, without label smoothing or z-loss. Its ``exp`` is the perplexity."""
        return self._mean("nll")

    @property
    def z(self) -> jax.Array:
        """The mean of ``logsumexp²``."""
        return self._mean("z")

    def _mean(self, name: str) -> jax.Array:
        refuse_stacked(self)
        dtype = self.tallies[name].high.dtype
        return read_off(divide(self.tallies[name].to_float(dtype), self.tallies["weight"].to_float(dtype)))


class _ByMetrics(Protocol[_P]):
    @overload
    def __call__(self, *args: object, metrics: Literal[True], **options: object) -> CrossEntropy: ...
    @overload
    def __call__(self, *args: _P.args, **options: _P.kwargs) -> Mean: ...


def typed_by_metrics(function: Callable[_P, Mean]) -> _ByMetrics[_P]:
    """`function` itself, of which type checkers then know that ``metrics=True`` gives a `CrossEntropy`."""
    return cast(_ByMetrics[_P], function)


def mean_totals(loss: jax.Array, counted: jax.Array, axes: Axes) -> dict[str, jax.Array]:
    """Those of a `Mean`, from a `loss` that is a part to be summed over the vocabulary's `axes`."""
    total = mesh.psum(loss, axes)
    # Gathered labels are typed as if they differed.
    return {"total": total, "weight": mesh.one_copy(total_weight(counted), like=total)}


def cross_entropy_term(
    loss: jax.Array, found: SoftmaxStatistics, weights: jax.Array, counted: jax.Array, groups: Groups | None, axes: Axes
) -> Mean:
    """What was `found` is in parts too. It gives the term its metrics, if it holds what is `correct`."""
    totals, found = mean_totals(loss, counted, axes), jax.lax.stop_gradient(found)
    nll = -found.log_probs[..., 0] + 0 * weights  # with the NaN of a bad argument
    if found.correct is not None:
        per_token = {"correct": found.correct, "nll": nll, "z": found.log_normalizer**2}
        # 0·nll carries a NaN into the accuracy, which a comparison would have turned into a plausible miss.
        totals |= mesh.psum({name: (weights * (x + 0 * nll)).sum() for name, x in per_token.items()}, axes)
    term = (Mean if found.correct is None else CrossEntropy).of(**totals)
    if groups is None:
        return term
    groups, counted = jax.tree.map(lambda x: mesh.one_copy(x, like=totals["total"]), (groups, counted))
    return with_groups(term, groups, mesh.psum(nll, axes), counted)
