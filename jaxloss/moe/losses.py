"""The router's balance loss and z-loss."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias, get_args

from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_int, check_option
from jaxloss.core.partial_loss import replicated_over
from jaxloss.core.types import AxisName
from jaxloss.moe.arguments import Router, as_choices, as_load, as_router, check_scores
from jaxloss.moe.sums import Scope, router_terms
from jaxloss.moe.terms import Balance, RouterZ
from jaxloss.ops.op import ImplementationName
from jaxloss.ops.router.contract import Request, Score
from jaxloss.ops.segments import TRAILING, PaddingId

Layers: TypeAlias = ArrayLike | Sequence[ArrayLike]


def load_balancing_loss(
    router_logits: Layers,
    *,
    top_k: int,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    score: Score = "softmax",
    expert_indices: Layers | None = None,
    scope: Scope = "batch",
    load: ArrayLike | None = None,
    layer_axis: int | None = None,
    sequence_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> Balance:
    """The balance loss ``E · Σₑ fₑ·Pₑ``, averaged over layers: 1 when the `E` experts are used evenly.

    ``fₑ`` is expert e's share of the assignments, and ``Pₑ`` its mean probability. Only ``P`` carries gradient. From
    Switch Transformers (Fedus et al., 2021, arXiv:2101.03961); sigmoid scores and the sequence scope are DeepSeek-V3's
    (arXiv:2412.19437).

    Where each layer calls this for itself, join the terms with ``over_layers``. ``merge`` is for different tokens of
    the same layers, and would let one layer's imbalance cancel another's.

    Args:
      router_logits: ``[tokens, E]`` or ``[batch, length, E]``; a list of these, one per layer; or their stack. An array
        of three dimensions needs `mask`, `segment_ids` or `layer_axis` to say which it is, or to be put in a list.
      top_k: how many experts each token goes to: those with its largest logits, ties going to the lower index.
      mask: true or 1 for real tokens, shaped like one layer's logits without ``E``.
      segment_ids: as for `sequence_mean`, and shaped like `mask`. The sequence scope takes each document as a sequence.
      padding_id: as for `sequence_mean`. Padding is masked.
      score: ``"softmax"``; or ``"sigmoid"`` or ``"sqrtsoftplus"``, which are divided by their sum over the experts; or
        ``"identity"`` for inputs that are non-negative scores already, and are only divided.
      expert_indices: the experts that the router did choose, if not the plain top-k; shaped like `router_logits`, with
        `top_k` in place of ``E``. A token may name a column twice, as when the columns are groups of experts.
      scope: the tokens that ``f`` and ``P`` are taken over: the global ``"batch"``, each ``"sequence"``, or each
        ``"microbatch"``, which is what one call sees and so depends on how the batch was cut.
      load: counts ``[layers, E]`` to take ``f`` from, such as the last step's ``expert_counts``. One layer's may be
        ``[E]``. The batch scope then needs no extra forward pass. A row of zeros stands for an even load.
      layer_axis: the axis of a stack that runs over layers.
      sequence_axis_name: the ``shard_map`` axis that splits ``length``.
      implementation: ``"pallas"``, ``"xla"`` or ``"interpret"``; by default the kernel where it can run, else jnp.

    Returns:
      A term that also has ``expert_counts``: the ``[layers, E]`` assignments of these tokens, whatever `load` is.

    Raises:
      ValueError: if `mask` holds a number other than 0 and 1, a segment id contradicts `padding_id`, a real token has
        a negative ``"identity"`` score or an index that names no expert, or `load` is negative or not finite. Where
        those values are traced, the loss and its gradient are NaN instead.

    Examples:
      >>> import jax.numpy as jnp
      >>> logits = jnp.log(jnp.array([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9], [0.1, 0.9]]))
      >>> first, second = load_balancing_loss(logits[:2], top_k=1), load_balancing_loss(logits[2:], top_k=1)
      >>> print(f"{first.compute():.2f}", first.expert_counts, f"{first.merge(second).compute():.2f}")
      1.80 [[2 0]] 1.00
    """
    router = as_router(router_logits, mask, segment_ids, padding_id, layer_axis, implementation)
    return _balance_and_z(router, Request(score, top_k), expert_indices, scope, load, sequence_axis_name)[0]


def router_z_loss(
    router_logits: Layers,
    *,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    layer_axis: int | None = None,
    implementation: ImplementationName = None,
) -> RouterZ:
    """The mean of ``logsumexp(router_logits)²`` over tokens and layers, which keeps the logits small.

    From ST-MoE (Zoph et al., 2022, arXiv:2202.08906). The arguments are as for `load_balancing_loss`.

    Examples:
      >>> print(f"{router_z_loss([[0.0] * 8]).compute():.4f}")  # ln²8
      4.3241
    """
    router = as_router(router_logits, mask, segment_ids, padding_id, layer_axis, implementation)
    return router_terms(router, None, Request(z=True), "batch", ())[1]


def router_losses(
    router_logits: Layers,
    *,
    top_k: int,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    padding_id: PaddingId = TRAILING,
    score: Score = "softmax",
    expert_indices: Layers | None = None,
    scope: Scope = "batch",
    load: ArrayLike | None = None,
    layer_axis: int | None = None,
    sequence_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> tuple[Balance, RouterZ]:
    """`load_balancing_loss` and `router_z_loss` together, from one pass over the logits each way.

    The arguments are as for `load_balancing_loss`. The z-loss is a mean over tokens under every `scope`, and takes its
    input for logits under every `score`.

    Examples:
      >>> balance, z = router_losses([[0.0] * 8], top_k=8)
      >>> print(f"{balance.compute():.4f} {z.compute():.4f}")
      1.0000 4.3241
    """
    router = as_router(router_logits, mask, segment_ids, padding_id, layer_axis, implementation)
    return _balance_and_z(router, Request(score, top_k, z=True), expert_indices, scope, load, sequence_axis_name)


def _balance_and_z(
    router: Router, request: Request, expert_indices: object, scope: Scope, load: object, sequence_axis_name: AxisName
) -> tuple[Balance, RouterZ]:
    check_option("score", request.score, get_args(Score))
    check_option("scope", scope, get_args(Scope))
    if load is not None and scope != "batch":
        raise ValueError(f"load is given, but scope={scope!r} takes the load from each {scope}. Leave out one of them.")
    if scope == "sequence" and router.segments is not None and router.implementation not in (None, "xla"):
        raise ValueError(
            f"implementation is {router.implementation!r}, but no kernel takes scope='sequence' with segment_ids. Pass "
            "None or 'xla'."
        )
    if scope == "sequence" and router.segments is None and len(router.token_shape) < 2:
        raise ValueError(
            f"router_logits has tokens of shape {router.token_shape}, but scope='sequence' needs them as [batch, "
            "length]. Reshape flattened tokens, add a batch axis to a single sequence, or pass segment_ids."
        )
    if (top_k := as_int("top_k", request.top_k, minimum=1)) > router.experts and expert_indices is None:
        raise ValueError(f"top_k is {top_k}, but must be at most the {router.experts} experts of router_logits.")
    if request.score == "identity":
        check_scores(router)
    if expert_indices is not None:
        router = dataclasses.replace(router, choices=as_choices(expert_indices, router, top_k))
    load = None if load is None else as_load(load, router)
    axes = mesh.named_axes(sequence_axis_name, "sequence_axis_name")
    balance, z = router_terms(router, load, request._replace(top_k=top_k), scope, axes)
    return replicated_over(balance, axes), z and replicated_over(z, axes)
