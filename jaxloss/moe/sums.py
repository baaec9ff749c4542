"""From checked arguments to the router's terms."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, is_amount, nan_unless
from jaxloss.core.linearity import tied_to
from jaxloss.core.partial_loss import Term
from jaxloss.core.types import Axes
from jaxloss.moe import terms
from jaxloss.moe.arguments import Router, check_declared, real_tokens
from jaxloss.ops.router import formulas, reference
from jaxloss.ops.router.axis import ExpertAxis, one_hot
from jaxloss.ops.router.contract import Request, Routing, Statistics
from jaxloss.ops.router.op import router_statistics, top_k_mask
from jaxloss.ops.segments import document_totals

Scope: TypeAlias = Literal["batch", "sequence", "microbatch"]

_MOST_COPIED = 2**18  # logits of a layer: a GPU copies them in less time than a launch takes


@functools.partial(jax.jit, static_argnames=("request", "scope", "axes"))
def router_terms(
    router: Router, load: jax.Array | None, request: Request, scope: Scope, axes: Axes
) -> tuple[terms.Balance | None, terms.RouterZ | None]:
    """The balance loss and the z-loss, or ``None`` for one that `request` leaves out. `axes` split the rows' length."""
    check_declared(router)
    router = _stacked_if_small(router)
    real, valid = real_tokens(router.mask, router.segments, axes)
    wanted = request if router.choices is None else request._replace(top_k=None)
    packed = router.segments if scope == "sequence" else None
    row_axes = len(router.token_shape) - 1 if scope == "sequence" and packed is None else 0
    if packed is None:
        statistics = functools.partial(router_statistics, wanted, router.implementation, row_axes)
    else:
        lengths, ends = document_totals(jnp.asarray(real, jnp.float32), packed.ids, axes)
        statistics = functools.partial(_document_statistics, wanted, packed.ids, lengths, axes)

    # Tokens are counted from the mask alone, so that a sweep which needs only them does not run the model.
    tokens = _count(real, router.token_shape, row_axes)
    (probabilities, counts, z), tokens = mesh.psum((_of_layers(statistics, router, real, valid), tokens), axes)

    def term(kind: type[Term], count: jax.Array, **totals: jax.Array) -> Term:
        return kind.of(count=count, weights=jnp.broadcast_to(count, (router.layers,)), **totals)

    z_term = None if z is None else term(terms.RouterZ, tokens.sum(dtype=jnp.int32), totals=_per_layer(z))
    if request.top_k is None or probabilities is None or counts is None:
        return None, z_term
    if router.choices is not None:
        all_named = jnp.all(counts.sum(-1, dtype=counts.dtype) == tokens[None] * request.top_k)
        probabilities *= nan_unless(all_named, probabilities.dtype)

    balance = functools.partial(term, assignments=counts.sum(range(1, 1 + row_axes), dtype=counts.dtype))
    if load is not None:
        return balance(terms.GivenLoadBalance, tokens, totals=_against(load, probabilities)), z_term
    scaled = probabilities * (router.experts / request.top_k)
    if scope == "batch":
        return balance(terms.BatchBalance, tokens, probabilities=scaled), z_term
    if packed is not None:
        documents = mesh.psum((ends & (lengths != 0)).sum(dtype=jnp.int32), axes)
        return balance(terms.SequenceBalance, documents, totals=scaled.sum(-1)), z_term
    length = jnp.maximum(tokens, 1).astype(scaled.dtype)[None, ..., None]
    products = scaled * (counts.astype(scaled.dtype) / length)
    if scope == "microbatch":
        return balance(terms.MicrobatchBalance, tokens, totals=products.sum(-1)), z_term
    sequences = (tokens > 0).sum(dtype=jnp.int32)
    return balance(terms.SequenceBalance, sequences, totals=_per_layer(products / length)), z_term


def _stacked_if_small(router: Router) -> Router:
    """Small layers cost less to copy than to launch and compile one by one. Large ones are read where they lie."""
    size = router.logits[0].size
    is_alike = all(len(set(map(jax.typeof, layers))) <= 1 for layers in (router.logits, router.choices or ()))
    if len(router.logits) == 1 or not is_alike or jax.export.is_symbolic_dim(size) or size > _MOST_COPIED:
        return router
    # Fused with its own slice of the gradient, each layer's backward pass would be compiled apart from the others'.
    logits = jnp.stack(lax.optimization_barrier(router.logits))
    choices = router.choices and (jnp.stack(router.choices),)
    return dataclasses.replace(router, logits=(logits,), choices=choices, layer_axis=0)


def _of_layers(
    statistics: Callable[[Routing], Statistics], router: Router, real: jax.Array | None, valid: jax.Array | bool
) -> Statistics:
    """The `statistics` of each layer, stacked on axis 0."""

    def of_layer(logits: jax.Array, chosen: jax.Array | None) -> Statistics:
        if chosen is not None:  # clipped, so that no wide index wraps into range
            chosen = jnp.clip(chosen.astype(int), -1, router.experts).astype(jnp.int32)
        return statistics(_aligned(Routing(logits, None if real is None else real[..., None], chosen)))

    of_stack = of_layer if router.layer_axis is None else jax.vmap(of_layer, router.layer_axis)
    each = [of_stack(*pair) for pair in zip(router.logits, router.choices or [None] * len(router.logits), strict=True)]
    dtype = accumulation_dtype(*(stack.dtype for stack in router.logits))

    def join(*parts: jax.Array) -> jax.Array:
        layers = jnp.stack if router.layer_axis is None else jnp.concatenate
        if parts[0].dtype == jnp.int32:
            return layers(parts)
        sums = layers([part.astype(dtype) for part in parts]) * nan_unless(valid, dtype)
        mask = router.mask  # one that is being differentiated is refused
        return tied_to(sums, mask) if mask is not None and jnp.issubdtype(mask.dtype, jnp.floating) else sums

    return jax.tree.map(join, *each)


def _aligned(routing: Routing) -> Routing:
    """`routing`, with all arrays split over devices as the logits are, and whole along the experts."""
    routing = mesh.vary_alike(routing)
    if not (split := [s for x in jax.tree.leaves(routing) if any((s := jax.typeof(x).sharding).spec)]):
        return routing
    return jax.reshard(routing, split[0].update(spec=jax.P(*split[0].spec[: routing.logits.ndim - 1], None)))


def _document_statistics(
    request: Request, segment_ids: jax.Array, lengths: jax.Array, axes: Axes, routing: Routing
) -> Statistics:
    """`Statistics` in which each probability is weighted by its expert's count in its document, over ``lengths²``.

    `lengths` are the real tokens of each token's document. The number of documents is not known when tracing. So each
    token is given its own document's counts, in an array of the logits' shape.
    """
    logits, mask, choices = routing
    dtype = accumulation_dtype(logits.dtype)
    if choices is None:
        chosen = top_k_mask(logits, request.top_k).astype(jnp.int32)
    else:
        chosen = one_hot(choices, logits.shape[-1]).sum(-2, dtype=jnp.int32)
    chosen = reference.masked(chosen, mask)
    loads = jax.vmap(lambda column: document_totals(column, segment_ids, axes)[0], -1, -1)(chosen)

    @jax.checkpoint
    def weighted_sums(logits: jax.Array, loads: jax.Array) -> Statistics:
        # Masking a result keeps NaNs in masked logits out of its value, but not out of JAX's own derivatives.
        logits = reference.masked(reference.as_rounded(logits), mask)
        terms = formulas.statistics(request._replace(top_k=None), logits, ExpertAxis())
        assert terms.probabilities is not None
        weights = loads.astype(dtype) / jnp.square(jnp.maximum(lengths.astype(dtype), 1))[..., None]
        return reference.masked_sums(terms._replace(probabilities=terms.probabilities * weights), mask)

    # Without the barrier, XLA holds the masked logits while it sums the loads.
    return weighted_sums(*lax.optimization_barrier((logits, loads)))._replace(counts=reference.column_sums(chosen))


def _against(load: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Each layer's loss times its tokens, under a given `load`, in which a row of zeros stands for an even one."""
    load = lax.stop_gradient(load).astype(probabilities.dtype).reshape(probabilities.shape)
    valid = is_amount(load).all()
    peak = load.max(-1, keepdims=True)
    relative = jnp.where(valid & (peak > 0), load / jnp.where(peak > 0, peak, 1), 1)
    return (probabilities * relative).sum(-1) / relative.mean(-1) * nan_unless(valid, probabilities.dtype)


def _count(real: jax.Array | None, shape: tuple[int, ...], row_axes: int) -> jax.Array:
    """The real tokens for each index of the first `row_axes` axes."""
    if real is None:
        return jnp.full(shape[:row_axes], math.prod(shape[row_axes:]), jnp.int32)
    return real.sum(range(row_axes, real.ndim), dtype=jnp.int32)


def _per_layer(sums: jax.Array) -> jax.Array:
    return sums.sum(range(1, sums.ndim))
