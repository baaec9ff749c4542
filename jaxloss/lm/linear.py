"""Cross-entropy and log-probabilities of ``hidden @ kernel``, without the full logits."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jaxloss.core import mesh
from jaxloss.core.checks import accumulation_dtype, as_array, as_int, check_rank, check_shape
from jaxloss.core.means import Mean, total_weight
from jaxloss.core.mesh import Axes, AxisName
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.lm.chunks import Head, compute_dtype, losses_and_gradients
from jaxloss.lm.per_token import Options, refuse_option_gradients
from jaxloss.lm.targets import as_options, as_targets, token_weights
from jaxloss.ops.partition import Split, on_shards, sharded_like, token_dims


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    vocab_axis_name: AxisName = None,
) -> PartialLoss:
    """``cross_entropy(hidden @ kernel + bias, labels, ...)``, holding only one chunk of the logits at a time.

    Ignored tokens are skipped. Gradients are formed in the same pass, in float32, and only for the inputs that are
    differentiated: value and gradient take three matmuls, two with a frozen head, and the value alone one.

    Args:
      hidden: ``[..., H]``.
      kernel: ``[H, V]``, as in Flax. For tied embeddings, pass ``embedding.T``.
      labels: integers ``[...]``.
      bias: ``[V]``.
      chunk_size: tokens per chunk on each device. The default suits the shapes.

    The other options are those of `cross_entropy`.

    >>> loss = linear_cross_entropy([[1.0], [5.0]], [[2.0, 0.0]], [0, -100])
    >>> print(f"{loss.compute():.5f}", loss.count)
    0.12693 1
    """
    head, plan = _prepare(hidden, kernel, bias, chunk_size, ignore_index, vocab_axis_name)
    labels, weights = as_targets(labels, weights, head.hidden.shape[:-1], plan.vocab_size, plan.ignore_index)
    options = as_options(label_smoothing, z_loss, softcap)
    return _linear_cross_entropy(plan, head, labels, weights, options).replicated_over(plan.vocab_axes)


def token_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    softcap: ArrayLike | None = None,
    vocab_axis_name: AxisName = None,
) -> jax.Array:
    """``log_softmax(hidden @ kernel + bias)[label]`` for each token, and 0 where it is ignored: for DPO and RL losses.

    The arguments are those of `linear_cross_entropy`; the result has the shape of `labels`, in float32 or wider. The
    backward pass computes each chunk of logits again, and skips tokens whose cotangent is 0.

    >>> print(token_log_probs([[1.0], [5.0]], [[2.0, 0.0]], [0, -100]).round(3))
    [-0.127  0.   ]
    """
    head, plan = _prepare(hidden, kernel, bias, chunk_size, ignore_index, vocab_axis_name)
    labels, _ = as_targets(labels, None, head.hidden.shape[:-1], plan.vocab_size, plan.ignore_index)
    return _token_log_probs(plan, head, labels, as_options(0.0, 0.0, softcap))


class _Plan(NamedTuple):
    """The static arguments."""

    vocab_size: int
    vocab_axes: Axes
    ignore_index: int
    chunk_size: int | None


def _prepare(
    hidden: Any, kernel: Any, bias: Any, chunk_size: int | None, ignore_index: int, vocab_axis_name: AxisName
) -> tuple[Head, _Plan]:
    hidden, kernel = as_array("hidden", hidden, "floating-point"), as_array("kernel", kernel, "floating-point")
    check_rank("hidden", hidden, 1, "[..., width]")
    if kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
        raise ValueError(
            f"kernel has shape {kernel.shape}, but must be [{hidden.shape[-1]}, vocabulary] to match hidden. For tied "
            "embeddings, pass embedding.T."
        )
    if bias is not None:
        bias = as_array("bias", bias, "floating-point")
        check_shape("bias", bias, kernel.shape[1:], "one entry per column of kernel")
    axes = mesh.named_axes(vocab_axis_name, "vocab_axis_name")
    chunk_size = None if chunk_size is None else as_int("chunk_size", chunk_size, minimum=1)
    plan = _Plan(kernel.shape[1] * lax.axis_size(axes), axes, as_int("ignore_index", ignore_index), chunk_size)
    return Head(hidden, kernel, bias), plan


@functools.partial(jax.jit, static_argnums=0)
def _linear_cross_entropy(
    plan: _Plan, head: Head, labels: jax.Array, weights: jax.Array | None, options: Options
) -> Mean:
    counted, inputs = _inputs(plan, head, labels, weights, options)
    return Mean.of(total=mesh.psum(_summed_loss(plan, *inputs), plan.vocab_axes), weight=total_weight(counted))


@functools.partial(jax.jit, static_argnums=0)
def _token_log_probs(plan: _Plan, head: Head, labels: jax.Array, options: Options) -> jax.Array:
    _, inputs = _inputs(plan, head, labels, None, options)
    return 0 - mesh.psum(_token_losses(plan, *inputs), plan.vocab_axes)  # negation would make -0 of ignored tokens


def _inputs(
    plan: _Plan, head: Head, labels: jax.Array, weights: jax.Array | None, options: Options
) -> tuple[jax.Array, tuple]:
    """Each token's weight in the denominator, and the inputs of the two differentiation rules."""
    dtype = accumulation_dtype(compute_dtype(head))
    labels, counted, scale = token_weights(labels, weights, plan.vocab_size, plan.ignore_index, dtype)
    return counted, mesh.vary_alike((head, labels, scale, options), plan.vocab_axes)


def _run(
    plan: _Plan, head: Head, labels: jax.Array, scale: jax.Array, options: Options, *, wanted: Head | None = None
) -> tuple[jax.Array, Head]:
    """`losses_and_gradients` on each device's own tokens and share of the vocabulary."""
    wanted = wanted or Head(False, False, False)

    def local(split: Split, *shards: Any) -> tuple:
        losses, grads = losses_and_gradients(
            Head(*shards[:3]), *shards[3:], wanted=wanted, chunk_size=plan.chunk_size, vocab_axes=split["vocab"]
        )
        return losses, *itertools.compress(grads, wanted)

    tokens = token_dims(labels.ndim)
    head_dims = [(*tokens, None), (None, "vocab"), ("vocab",)]
    losses, *grads = on_shards(
        local,
        [*head, labels, scale, options],
        in_dims=[*head_dims, tokens, tokens, ()],
        out_dims=[tokens, *itertools.compress(head_dims, wanted)],
        manual={"vocab": plan.vocab_axes},
    )
    return losses, Head(
        *(sharded_like(grads.pop(0), x) if flag else None for x, flag in zip(head, wanted, strict=True))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed_loss(plan: _Plan, head: Head, labels: jax.Array, scale: jax.Array, options: Options) -> jax.Array:
    return _run(plan, head, labels, scale, options)[0].sum()


@functools.partial(_summed_loss.defjvp, symbolic_zeros=True)
def _summed_loss_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A scalar's gradient is known up to a factor in the forward pass, which spares computing the logits twice."""
    wanted, *_, options = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)
    refuse_option_gradients(options)
    losses, grads = _run(plan, *primals, wanted=wanted)
    products = [(g * t.astype(g.dtype)).sum() for g, t in zip(grads, tangents[0], strict=True) if g is not None]
    return losses.sum(), functools.reduce(jnp.add, products)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _token_losses(plan: _Plan, head: Head, labels: jax.Array, scale: jax.Array, options: Options) -> jax.Array:
    return _run(plan, head, labels, scale, options)[0]


def _token_losses_forward(plan: _Plan, *inputs: Any) -> tuple[jax.Array, tuple]:
    wanted, *_, options = jax.tree.map(lambda primal: primal.perturbed, inputs)
    refuse_option_gradients(options)
    inputs = custom_vjp_primal_tree_values(inputs)
    # Residuals hold arrays and structure alone, so the flags travel as the keys of a dict.
    return _run(plan, *inputs)[0], (inputs, {name: None for name, flag in wanted._asdict().items() if flag})


def _token_losses_backward(plan: _Plan, residuals: tuple, cotangent: Any) -> tuple:
    (head, labels, scale, options), wanted = residuals
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    scale = jnp.where(scale == 0, 0, scale * cotangent)
    _, grads = _run(plan, head, labels, scale, options, wanted=Head(*(name in wanted for name in Head._fields)))
    return Head(*(None if g is None else g.astype(x.dtype) for g, x in zip(grads, head, strict=True))), None, None, None


_token_losses.defvjp(_token_losses_forward, _token_losses_backward, symbolic_zeros=True)
