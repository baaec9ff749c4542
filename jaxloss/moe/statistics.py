"""Differentiable sums over tokens, whatever implements them."""

import dataclasses
import functools
from typing import Any, Literal

import jax

from jaxloss.core import mesh
from jaxloss.moe import cpu, dispatch, plain
from jaxloss.moe.contract import Implementation, Request, Statistics, Tokens
from jaxloss.moe.primitive import Operation, Target


def router_statistics(request: Request, implementation: Implementation, groups: int, tokens: Tokens) -> Statistics:
    """The statistics of `tokens`, whose first `groups` dimensions are summed apart."""
    return _Forward("statistics", implementation, request)(_aligned(tokens), groups=groups)


def column_sums(rows: jax.Array, implementation: Implementation) -> jax.Array:
    """``rows.sum(0)``, in 32 bits or more."""
    return _Dispatched("column_sums", implementation)(_aligned(Tokens(rows)).logits, groups=0)


def _aligned(tokens: Tokens) -> Tokens:
    """`tokens`, with all arrays split over devices as the logits are, and whole along the experts."""
    tokens = mesh.vary_alike(tokens)
    if not (split := [s for x in jax.tree.leaves(tokens) if any((s := jax.typeof(x).sharding).spec)]):
        return tokens
    return jax.reshard(tokens, split[0].update(spec=jax.P(*split[0].spec[: tokens.logits.ndim - 1], None)))


@dataclasses.dataclass(frozen=True)
class _Dispatched(Operation):
    """The function of this name in `plain`, `kernels` or, where it improves on `plain`, `cpu`."""

    function: Literal["statistics", "gradient", "column_sums"]
    implementation: Implementation
    request: Request | None = None

    def plain(self, *args: Any, groups: int) -> Any:
        return self._from(plain)(*args, groups=groups)

    def lowered(self, target: Target, *args: Any, groups: int) -> Any:
        choice = dispatch.choose(self.implementation, target, self.request, jax.tree.leaves(args)[0], groups)
        if choice == "plain" or (choice == "cpu" and not hasattr(cpu, self.function)):
            return self.plain(*args, groups=groups)
        if choice == "cpu":
            local = self._from(cpu)
        else:
            from jaxloss.moe import kernels, mosaic  # importing Pallas is slow

            local = mosaic.interpreted(self._from(kernels)) if choice == "interpret" else self._from(kernels)
        result = jax.eval_shape(functools.partial(self.plain, groups=groups), *args)
        opaque = target.partitionable and choice != "interpret"  # custom_partitioning cannot hold a callback
        return dispatch.on_each_shard(local, args, result, groups, opaque)

    def _from(self, module: Any) -> Any:
        function = getattr(module, self.function)
        return function if self.request is None else functools.partial(function, self.request)


class _Forward(_Dispatched):
    def tangent(self, args: tuple[Any, ...], tangents: tuple[Any, ...], *, groups: int) -> Statistics:
        assert self.request is not None
        derivative = _Tangent(self.implementation, self.request._replace(top_k=None))
        return derivative(args[0]._replace(choices=None), tangents[0].logits, groups=groups)


class _Backward(_Dispatched):
    def tangent(self, args: tuple[Any, ...], tangents: tuple[Any, ...], *, groups: int) -> jax.Array:
        def backward(tokens: Tokens, cotangent: Statistics) -> jax.Array:
            # The mask is applied here, because plain.gradient may apply it to bits, which have no derivative.
            return plain.masked(self.plain(Tokens(_blanked(tokens).logits), cotangent, groups=groups), tokens.mask)

        return jax.jvp(backward, args, tangents)[1]


def _blanked(tokens: Tokens) -> Tokens:
    """Masking a result keeps NaNs in masked logits out of its value, but not out of JAX's own derivatives."""
    return tokens._replace(logits=plain.masked(tokens.logits, tokens.mask))


@dataclasses.dataclass(frozen=True)
class _Tangent(Operation):
    """Forward mode, which runs in jnp. Reverse mode transposes it to the gradient, and so saves only the logits."""

    implementation: Implementation
    request: Request

    def plain(self, *args: Any, groups: int) -> Statistics:
        tokens, d_logits = args

        def forward(logits: jax.Array) -> Statistics:
            return plain.statistics(self.request, _blanked(tokens._replace(logits=logits)), groups=groups)

        return jax.jvp(forward, (tokens.logits,), (d_logits,))[1]

    def transposed(self, cotangent: Statistics, *args: Any, groups: int) -> jax.Array:
        return _Backward("gradient", self.implementation, self.request)(*args, cotangent, groups=groups)
