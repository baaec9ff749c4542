"""The router's balance loss and z-loss."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, as_int
from jaxloss.core.means import Mean, divide, total_weight
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.moe.arguments import Stacks, as_choices, as_logits, as_mask, check_implementation, token_shape
from jaxloss.ops.op import ImplementationName, check_option
from jaxloss.ops.router.contract import Request, Routing, Score, Statistics
from jaxloss.ops.router.op import router_statistics

Layers: TypeAlias = ArrayLike | Sequence[ArrayLike]
Scope: TypeAlias = Literal["batch", "sequence", "microbatch"]


class Balance(PartialLoss):
    """A balance loss, which also knows how busy each expert was."""

    @property
    def expert_counts(self) -> jax.Array | np.ndarray:
        """``[layers, experts]``: the tokens assigned to each expert so far, as integers that read like `count`."""
        self.refuse_stacked()
        return self.tallies["assignments"].read()


class BatchBalance(Balance):
    """The balance of a whole batch, which is known only when all its pieces are."""

    sums = ("probabilities",)
    counts = ("tokens", "assignments")

    @staticmethod
    def formula(probabilities: jax.Array, tokens: jax.Array, assignments: jax.Array) -> jax.Array:
        return divide(_imbalance(probabilities, assignments), tokens)


class SequenceBalance(Balance, Mean):
    """The mean of the balance losses of non-empty sequences."""


class MicrobatchBalance(Balance, Mean):
    """The mean of the balance losses of pieces, each weighted by its tokens."""


def load_balancing_loss(
    router_logits: Layers,
    *,
    top_k: int,
    mask: ArrayLike | None = None,
    score: Score = "softmax",
    expert_indices: Layers | None = None,
    scope: Scope = "batch",
    layer_axis: int | None = None,
    sequence_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> Balance:
    """The balance loss ``E · Σₑ fₑ·Pₑ``, averaged over layers: 1 when the `E` experts are used evenly.

    ``fₑ`` is expert e's share of the assignments, and ``Pₑ`` its mean probability. Only ``P`` carries gradient. From
    Switch Transformers (Fedus et al., 2021, arXiv:2101.03961); sigmoid scores and the sequence scope are DeepSeek-V3's
    (arXiv:2412.19437).

    Args:
      router_logits: ``[tokens, E]`` or ``[batch, length, E]``; a list of these, one per layer; or their stack.
      top_k: how many experts each token goes to: those with its largest logits, ties going to the lower index.
      mask: true or 1 for real tokens, shaped like one layer's logits without ``E``.
      score: ``"softmax"``, or ``"sigmoid"`` for sigmoids divided by their sum over the experts.
      expert_indices: the experts that the router did choose, if not the plain top-k; shaped like `router_logits`, with
        `top_k` in place of ``E``.
      scope: the tokens that ``f`` and ``P`` are taken over: the global ``"batch"``, each ``"sequence"``, or each
        ``"microbatch"``, which is what one call sees and so depends on how the batch was cut.
      layer_axis: the axis of a stack that runs over layers.
      sequence_axis_name: the ``shard_map`` axis that splits ``length``.
      implementation: ``"pallas"``, ``"xla"`` or ``"interpret"``; by default the kernel where it can run, else jnp.

    Returns:
      A `PartialLoss` that also has ``expert_counts``, of shape ``[layers, E]``.

    >>> logits = jnp.log(jnp.array([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9], [0.1, 0.9]]))
    >>> first, second = load_balancing_loss(logits[:2], top_k=1), load_balancing_loss(logits[2:], top_k=1)
    >>> print(f"{first.compute():.2f}", first.expert_counts, f"{first.merge(second).compute():.2f}")
    1.80 [[2 0]] 1.00
    """
    check_option("score", score, get_args(Score))
    check_option("scope", scope, get_args(Scope))
    logits, layer_axis = as_logits(router_logits, layer_axis)
    for stack in logits:
        check_implementation(implementation, "router_logits", stack)
    shape, experts = token_shape(logits, layer_axis), logits[0].shape[-1]
    if (top_k := as_int("top_k", top_k, minimum=1)) > experts:
        raise ValueError(f"top_k is {top_k}, but must be at most the {experts} experts of router_logits.")
    if scope == "sequence" and len(shape) < 2:
        raise ValueError(
            f"router_logits has tokens of shape {shape}, but scope='sequence' needs them as [batch, length]. Reshape"
            " flattened tokens, or add a batch axis to a single sequence."
        )
    mask = as_mask(mask, shape)
    choices = None if expert_indices is None else as_choices(expert_indices, logits, layer_axis, top_k, mask)
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    loss = _load_balancing_loss(logits, mask, choices, top_k, score, scope, layer_axis, axes, implementation)
    return loss.replicated_over(axes) if axes else loss


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7, 8))
def _load_balancing_loss(
    logits: Stacks,
    mask: jax.Array | None,
    choices: Stacks | None,
    top_k: int,
    score: Score,
    scope: Scope,
    layer_axis: int | None,
    axes: Axes,
    implementation: ImplementationName,
) -> Balance:
    shape = token_shape(logits, layer_axis)
    row_axes = len(shape) - 1 if scope == "sequence" else 0
    request = Request(score, top_k if choices is None else None)
    probabilities, counts, _ = _layer_statistics(request, implementation, logits, mask, choices, layer_axis, row_axes)
    # Tokens are counted from the mask alone, so that a sweep which needs only them does not run the model.
    probabilities, counts, tokens = mesh.psum((probabilities, counts, _real_tokens(mask, shape, row_axes)), axes)
    if choices is not None:
        probabilities *= _nan_unless(jnp.all(counts.sum(-1, dtype=counts.dtype) == tokens[None] * top_k))
    if scope == "batch":
        return BatchBalance.of(probabilities=probabilities, tokens=tokens, assignments=counts)
    imbalance = _imbalance(probabilities, counts.astype(probabilities.dtype))
    if scope == "microbatch":
        return MicrobatchBalance.of(total=imbalance, weight=tokens, assignments=counts)
    return SequenceBalance.of(
        total=divide(imbalance, tokens.astype(imbalance.dtype)).sum(),
        weight=total_weight(tokens > 0),
        assignments=counts.sum(range(1, 1 + row_axes), dtype=counts.dtype),
    )


def router_z_loss(
    router_logits: Layers,
    *,
    mask: ArrayLike | None = None,
    layer_axis: int | None = None,
    implementation: ImplementationName = None,
) -> PartialLoss:
    """The mean of ``logsumexp(router_logits)²`` over tokens and layers, which keeps the logits small.

    From ST-MoE (Zoph et al., 2022, arXiv:2202.08906). The arguments are as for `load_balancing_loss`.

    >>> print(f"{router_z_loss(jnp.zeros((3, 8))).compute():.4f}")  # ln²8
    4.3241
    """
    logits, layer_axis = as_logits(router_logits, layer_axis)
    for stack in logits:
        check_implementation(implementation, "router_logits", stack)
    return _router_z_loss(logits, as_mask(mask, token_shape(logits, layer_axis)), layer_axis, implementation)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _router_z_loss(
    logits: Stacks, mask: jax.Array | None, layer_axis: int | None, implementation: ImplementationName
) -> Mean:
    *_, z = _layer_statistics(Request(z=True), implementation, logits, mask, None, layer_axis, 0)
    return Mean.of(total=z.mean(), weight=_real_tokens(mask, token_shape(logits, layer_axis), 0))


def _layer_statistics(
    request: Request,
    implementation: ImplementationName,
    logits: Stacks,
    mask: jax.Array | None,
    choices: Stacks | None,
    layer_axis: int | None,
    row_axes: int,
) -> tuple[jax.Array, ...]:
    """The `Statistics` of each layer and each index of the first `row_axes` token axes: ``[layers, *rows, ...]``."""

    def of_stack(stack: jax.Array, chosen: jax.Array | None) -> Statistics:
        if chosen is not None:  # clipped, so that no wide index wraps into range
            chosen = jnp.clip(chosen.astype(int), -1, stack.shape[-1]).astype(jnp.int32)
        if layer_axis is not None:
            stack, chosen = jax.tree.map(lambda x: jnp.moveaxis(x, layer_axis, 0), (stack, chosen))
        real = None if mask is None else jnp.broadcast_to(mask.astype(bool)[..., None], (*stack.shape[:-1], 1))
        groups = row_axes + (layer_axis is not None)
        return router_statistics(request, implementation, groups, Routing(stack, real, chosen))

    # The layers of a list are read where they lie: stacking them would copy every logit.
    each = [of_stack(*pair) for pair in zip(logits, choices or [None] * len(logits), strict=True)]
    dtype = accumulation_dtype(*(stack.dtype for stack in logits))
    valid = True if mask is None or mask.dtype == bool else jnp.all((mask == 0) | (mask == 1))

    def join(*parts: jax.Array) -> jax.Array:
        layers = jnp.stack if layer_axis is None else jnp.concatenate
        if parts[0].dtype == jnp.int32:
            return layers(parts)
        return layers([part.astype(dtype) for part in parts]) * _nan_unless(valid)

    return jax.tree.map(join, *each)


def _real_tokens(mask: jax.Array | None, shape: tuple[int, ...], row_axes: int) -> jax.Array:
    if mask is None:
        return jnp.full(shape[:row_axes], math.prod(shape[row_axes:]), jnp.int32)
    return mask.astype(bool).sum(range(row_axes, mask.ndim), dtype=jnp.int32)


def _imbalance(probabilities: jax.Array, assignments: jax.Array) -> jax.Array:
    """The loss times the number of tokens, from sums of shape ``[layers, ..., experts]``."""
    shares = divide(assignments, assignments.sum(-1, keepdims=True))
    return shares.shape[-1] * (shares * probabilities).sum(-1).mean(0)


def _nan_unless(valid: jax.Array | bool) -> jax.Array:
    """A factor that spoils a loss and its gradient when a traced argument turns out to be invalid."""
    return jnp.where(valid, 1.0, jnp.nan)
