"""Losses and per-token statistics of ``hidden @ kernel``, without the full logits."""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxloss.core import mesh
from jaxloss.core.checks import as_array, as_int, as_weights, check_shape, known_to_count
from jaxloss.core.means import Mean
from jaxloss.core.partial_loss import replicated_over
from jaxloss.core.types import AxisName
from jaxloss.lm import arguments
from jaxloss.lm.arguments import Classes, Head, Targets, as_classes, as_head, as_options, as_targets, head_op, weighed
from jaxloss.lm.cross_entropy import cross_entropy_term, mean_totals, typed_by_metrics
from jaxloss.ops.head.contract import HeadInputs, HeadProjection, HeadRequest
from jaxloss.ops.head.op import HeadOp
from jaxloss.ops.op import ImplementationName
from jaxloss.ops.primitive import apply


@typed_by_metrics
def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    transposed: bool = False,
    chunk_size: int | None = None,
    weights: ArrayLike | None = None,
    coefficients: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    metrics: bool = False,
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
    vocab_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> Mean:
    """``cross_entropy(hidden @ kernel + bias, labels, ...)``, holding only one chunk of the logits at a time.

    Ignored tokens are skipped. Gradients are formed in the same pass, and only for the inputs that are differentiated:
    value and gradient take three matmuls, two with a frozen head, and the value alone one. The arguments that are not
    described here are those of `cross_entropy`.

    Args:
      hidden: ``[..., H]``.
      kernel: ``[H, V]``, as in Flax.
      bias: ``[V]``.
      dtype: the dtype in which the matmuls read `hidden` and `kernel`, as in Flax. By default it is theirs, or
        float32 if they differ. Pass bfloat16 for a float32 kernel in mixed precision: its gradient stays in float32.
      transposed: whether `kernel` is ``[V, H]``, as a tied embedding is. It is read in place.
      chunk_size: tokens per chunk on each device. The default suits the shapes and the device.
      implementation: ``"pallas"``, ``"xla"`` or ``"interpret"``. The default is the Pallas kernel for a `dtype` of
        bfloat16 on a Hopper GPU, and XLA otherwise.

    >>> loss = linear_cross_entropy([[1.0], [5.0]], [[2.0, 0.0]], [0, -100])
    >>> print(f"{loss.compute():.5f}", loss.count)
    0.12693 1
    """
    hidden, head = as_head(hidden, kernel, bias, dtype, transposed)
    classes = as_classes(head.classes, vocab_size, vocab_axis_name, ignore_index)
    request = HeadRequest("cross_entropy", metrics=bool(metrics), every_token=bool(metrics) or groups is not None)
    op = head_op(request, head, classes, chunk_size, implementation)
    tokens = hidden.shape[:-1]
    targets, scalar = as_targets(tokens, classes, labels, weights, temperature, coefficients, groups, num_groups)
    options = as_options(label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, temperature=scalar)
    term = _linear_cross_entropy(op, classes, hidden, head._replace(options=options), targets)
    return replicated_over(term, classes.axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_cross_entropy(
    op: HeadOp, classes: Classes, hidden: jax.Array, head: HeadProjection, targets: Targets
) -> Mean:
    tokens, counted = weighed(hidden, targets, classes, head.form.sums)
    results = apply(op, HeadInputs(tokens, head))
    found = results.tokens.statistics
    return cross_entropy_term(results.loss, found, tokens.weights, counted, targets.groups, classes.axes)


class TokenStatistics(NamedTuple):
    """Statistics of each token's distribution, in float32 or wider. They are 0 where it is ignored."""

    log_probs: jax.Array
    """The log-probability of each label, in the shape of the labels."""
    log_normalizer: jax.Array
    """The ``logsumexp`` of the logits, after the soft cap and the temperature."""
    entropy: jax.Array | None = None
    """In nats, or ``None`` if it was not asked for."""
    top_ids: jax.Array | None = None
    """``[..., top_k]``: the likeliest classes in descending order, or ``ignore_index`` where the token is ignored."""
    top_log_probs: jax.Array | None = None
    """Their log-probabilities, which have no gradient."""


def token_statistics(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    entropy: bool = False,
    top_k: int | None = None,
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    transposed: bool = False,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    vocab_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> TokenStatistics:
    """Each token's log-probability, log-normaliser and entropy under ``softmax(hidden @ kernel + bias)``.

    They come from one pass, without the full logits. The arguments that are not described here are those of
    `linear_cross_entropy`.

    Args:
      labels: integers ``[...]``, or ``[..., k]`` for several classes per token, such as a teacher's top k. Each may be
        `ignore_index`, and a token is ignored if all of its labels are.
      entropy: whether to compute the entropy.
      top_k: how many of each token's likeliest classes to report, if any.

    >>> found = token_statistics([[1.0]], [[0.0, 0.0]], [[0, 1]], entropy=True)
    >>> print(found.log_probs.round(3), found.entropy.round(3))
    [[-0.693 -0.693]] [0.693]
    """
    (hidden, head), labels = as_head(hidden, kernel, bias, dtype, transposed), as_array("labels", labels, "integer")
    classes = as_classes(head.classes, vocab_size, vocab_axis_name, ignore_index)
    if top_k is not None and (top_k := as_int("top_k", top_k, minimum=1)) > classes.size:
        raise ValueError(f"top_k is {top_k}, but must be at most the {classes.size} classes.")
    request = HeadRequest("statistics", entropy=bool(entropy), top_k=top_k)
    op = head_op(request, head, classes, chunk_size, implementation)
    several = labels.shape[-1:] if labels.ndim == hidden.ndim else ()
    if several == (0,):
        raise ValueError(f"labels has shape {labels.shape}, but must have at least one class per token.")
    targets, scalar = as_targets(hidden.shape[:-1], classes, labels, None, temperature, several=several)
    head = head._replace(options=as_options(softcap=softcap, temperature=scalar))
    return _token_statistics(op, classes, hidden, head, targets)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _token_statistics(
    op: HeadOp, classes: Classes, hidden: jax.Array, head: HeadProjection, targets: Targets
) -> TokenStatistics:
    tokens, counted = weighed(hidden, targets, classes, head.form.sums)
    results = apply(op, HeadInputs(tokens, head)).tokens
    log_probs, log_normalizer, _, entropy, *_ = results.statistics
    log_probs = log_probs if targets.labels.ndim == hidden.ndim else log_probs[..., 0]
    found = TokenStatistics(log_probs, log_normalizer, entropy, results.top_ids, results.top_log_probs)
    found = mesh.psum(found, classes.axes)
    if found.top_ids is None:
        return found
    counted = mesh.one_copy(counted, like=found.top_ids)
    return found._replace(top_ids=jnp.where(counted[..., None], found.top_ids, classes.ignore_index))


def token_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    transposed: bool = False,
    chunk_size: int | None = None,
    ignore_index: int = -100,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    vocab_size: int | None = None,
    vocab_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> jax.Array:
    """``log_softmax(hidden @ kernel + bias)[label]`` for each token, and 0 where it is ignored: for DPO and RL losses.

    This is the first field of `token_statistics`, and takes its arguments.

    >>> print(token_log_probs([[1.0], [5.0]], [[2.0, 0.0]], [0, -100]).round(3))
    [-0.127  0.   ]
    """
    return token_statistics(**locals()).log_probs


def linear_divergence(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    beta: float = 0.0,
    temperature: ArrayLike = 1.0,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    transposed: bool = False,
    teacher_transposed: bool | None = None,
    softcap: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    vocab_size: int | None = None,
    chunk_size: int | None = None,
    vocab_axis_name: AxisName = None,
    implementation: ImplementationName = None,
) -> Mean:
    """The mean over tokens of a divergence between a teacher ``p`` and a student ``q``, for distillation.

    Masked tokens are skipped, and the teacher gets no gradient. An infinite divergence, which needs a class that only
    one of the two lacks, gives NaN. The arguments that are not described here are those of `linear_cross_entropy`.
    `hidden`, `kernel`, `bias` and `softcap` are the student's, and each has a ``teacher_`` counterpart.

    Args:
      teacher_hidden: ``[..., T]``. The two widths may differ.
      teacher_kernel: ``[T, V]``.
      mask: booleans or non-negative weights ``[...]``.
      beta: 0 gives KL(p‖q), and 1 gives KL(q‖p). Between them it is ``β·KL(p‖m) + (1 − β)·KL(q‖m)``, where
        ``m = β·p + (1 − β)·q`` (Agarwal et al., 2023, arXiv:2306.13649).
      temperature: divides the logits of both. The loss is not multiplied by its square.
      dtype: the dtype in which the matmuls of both read their operands.
      transposed: whether the two matrices have the classes first, as tied embeddings do.
      teacher_transposed: the same for the teacher's alone, if it differs.
      implementation: ``None`` or ``"xla"``: a divergence has no kernel.

    >>> loss = linear_divergence([[1.0]], [[0.0, 0.0]], [[1.0]], [[2.0, 0.0]])
    >>> print(f"{loss.compute():.4f}")
    0.3278
    """
    hidden, head = as_head(hidden, kernel, bias, dtype, transposed)
    transposed = transposed if teacher_transposed is None else teacher_transposed
    teacher_hidden, teacher = as_head(teacher_hidden, teacher_kernel, teacher_bias, dtype, transposed, "teacher_")
    tokens = hidden.shape[:-1]
    check_shape("teacher_hidden", teacher_hidden, (*tokens, teacher_hidden.shape[-1]), "the same tokens as hidden")
    if teacher.classes != head.classes:
        raise ValueError(
            f"teacher_kernel has {teacher.classes} columns, but must have the {head.classes} of kernel. If the two "
            "only pad one vocabulary differently, slice the wider one and pass vocab_size."
        )
    if not isinstance(beta, numbers.Real):
        raise TypeError(f"beta is {beta!r}, but must be a Python number (static under jit).")
    if not 0 <= float(beta) <= 1:
        raise ValueError(f"beta is {beta}, but must be between 0 and 1.")
    classes = as_classes(head.classes, vocab_size, vocab_axis_name)
    op = head_op(HeadRequest("divergence", beta=float(beta)), head, classes, chunk_size, implementation)
    weights = None if mask is None else as_weights("mask", mask, tokens)
    temperatures, scalar = arguments.as_temperatures(temperature, tokens, known_to_count(weights))
    options = as_options(softcap=softcap, temperature=scalar)
    teacher_options = as_options("teacher_", softcap=teacher_softcap)._replace(temperature=options.temperature)
    student_side = hidden, head._replace(options=options)
    teacher_side = teacher_hidden, teacher._replace(options=teacher_options)
    term = _linear_divergence(op, classes, student_side, teacher_side, weights, temperatures)
    return replicated_over(term, classes.axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear_divergence(
    op: HeadOp, classes: Classes, student: Head, teacher: Head, mask: jax.Array | None, temperatures: jax.Array | None
) -> Mean:
    (hidden, projection), dtype = student, student[1].form.sums
    targets = Targets(jnp.zeros_like(hidden[..., 0], jnp.int32), mask, temperatures)
    tokens, counted = weighed(hidden, targets, classes, dtype)
    # There are no labels to compare, so the signs of the first hidden values stand for the tokens.
    signs = jnp.where((tokens.weights != 0)[..., None], lax.stop_gradient(hidden[..., :4]) > 0, False)
    scale = tokens.weights * arguments.nan_unless_same_tokens(signs, classes.axes, dtype)
    teacher_hidden, kernel, bias = lax.stop_gradient((teacher[0], teacher[1].kernel, teacher[1].bias))
    tokens = tokens._replace(weights=scale, teacher_hidden=teacher_hidden)
    results = apply(op, HeadInputs(tokens, projection, teacher[1]._replace(kernel=kernel, bias=bias)))
    return Mean.of(**mean_totals(results.loss, counted, classes.axes))
