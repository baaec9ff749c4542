"""Differentiable sums over tokens, whatever implements them."""

import dataclasses

import jax

from jaxloss.core import mesh
from jaxloss.moe import plain
from jaxloss.moe.contract import Implementation, Request, Statistics, Tokens
from jaxloss.moe.primitive import Operation


def router_statistics(request: Request, implementation: Implementation, groups: int, tokens: Tokens) -> Statistics:
    """The statistics of `tokens`, whose first `groups` dimensions are summed apart."""
    return _Forward(request, implementation)(_aligned(tokens), groups=groups)


def column_sums(rows: jax.Array, implementation: Implementation) -> jax.Array:
    """``rows.sum(0)``, in 32 bits or more."""
    return _ColumnSums(implementation)(_aligned(Tokens(rows)).logits, groups=0)


def _aligned(tokens: Tokens) -> Tokens:
    """`tokens`, with all arrays split over devices as the logits are, and whole along the experts."""
    tokens = mesh.vary(tokens, mesh.varying_axes(tokens))
    if not (split := [s for x in jax.tree.leaves(tokens) if any((s := jax.typeof(x).sharding).spec)]):
        return tokens
    return jax.reshard(tokens, split[0].update(spec=jax.P(*split[0].spec[: tokens.logits.ndim - 1], None)))


@dataclasses.dataclass(frozen=True)
class _Forward(Operation):
    request: Request
    implementation: Implementation

    def plain(self, tokens: Tokens, *, groups: int) -> Statistics:
        return plain.statistics(self.request, tokens, groups=groups)

    def tangent(self, args: tuple[Tokens], tangents: tuple[Tokens], *, groups: int) -> Statistics:
        derivative = _Tangent(self.request._replace(top_k=None), self.implementation)
        return derivative(args[0]._replace(choices=None), tangents[0].logits, groups=groups)


@dataclasses.dataclass(frozen=True)
class _Tangent(Operation):
    """Forward mode, which runs in jnp. Reverse mode transposes it to `_Backward`, and so saves only the logits."""

    request: Request
    implementation: Implementation

    def plain(self, tokens: Tokens, d_logits: jax.Array, *, groups: int) -> Statistics:
        def forward(logits: jax.Array) -> Statistics:
            return plain.statistics(self.request, tokens._replace(logits=logits), groups=groups)

        return jax.jvp(forward, (tokens.logits,), (d_logits,))[1]

    def transposed(self, cotangent: Statistics, tokens: Tokens, *, groups: int) -> jax.Array:
        return _Backward(self.request, self.implementation)(tokens, cotangent, groups=groups)


@dataclasses.dataclass(frozen=True)
class _Backward(Operation):
    request: Request
    implementation: Implementation

    def plain(self, tokens: Tokens, cotangent: Statistics, *, groups: int) -> jax.Array:
        return plain.gradient(self.request, tokens, cotangent, groups=groups)


@dataclasses.dataclass(frozen=True)
class _ColumnSums(Operation):
    implementation: Implementation

    def plain(self, rows: jax.Array, *, groups: int) -> jax.Array:
        return plain.column_sums(rows, groups=groups)
