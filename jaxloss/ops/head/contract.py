"""What every implementation of the head is asked for, and what it answers.

A tree of one of these types may also hold something about each array in its place, such as its tangent or its shape.
"""

from typing import Generic, Literal, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxloss.core.checks import accumulation_dtype

T = TypeVar("T")


@jax.tree_util.register_static
class OperandForm(NamedTuple):
    """How the matmuls read a head."""

    dtype: np.dtype
    """The dtype of the logits' operands, whatever they are stored in."""
    transposed: bool = False
    """Whether the kernel, and so its gradient, is ``[V, H]``."""

    @property
    def sums(self) -> np.dtype:
        return accumulation_dtype(self.dtype)

    @property
    def backward(self) -> np.dtype:
        """The dtype in which the gradients' matmuls read their operands.

        In float16 most probabilities would underflow, and a loss scale only arrives after the gradients are formed.
        """
        return self.dtype if self.dtype == jnp.bfloat16 else self.sums

    @property
    def class_axis(self) -> int:
        return 0 if self.transposed else 1

    def oriented(self, of_width: T, of_classes: T) -> tuple[T, T]:
        """The two in the order of the kernel's axes."""
        return (of_classes, of_width) if self.transposed else (of_width, of_classes)


class Options(NamedTuple):
    """Scalars that may be traced. One that is off is ``None``, and costs nothing."""

    label_smoothing: jax.Array | None = None
    z_loss: jax.Array | None = None
    softcap: jax.Array | None = None
    temperature: jax.Array | None = None
    """What `for_tokens` returns may have one for each token."""

    @property
    def of_a_pass(self) -> "Options":
        """What a pass over the logits must know. Label smoothing needs none, unless there is a soft cap."""
        return self._replace(label_smoothing=None if self.softcap is None else self.label_smoothing, z_loss=None)

    def for_tokens(self, tokens: "TokenInputs", dtype: np.dtype) -> "Options":
        """These in `dtype`, with the `tokens`' own temperatures: 1 for those that do not count."""
        if tokens.temperatures is not None:
            self = self._replace(temperature=jnp.where(tokens.weights != 0, tokens.temperatures, 1))
        return jax.tree.map(lambda option: jnp.asarray(option, dtype), self)


class HeadProjection(NamedTuple):
    """What turns hidden states into scores."""

    kernel: jax.Array  # [H, V], or as `OperandForm.transposed` says
    bias: jax.Array | None  # [V]
    form: OperandForm
    options: Options = Options()

    @property
    def classes(self) -> int:
        return self.kernel.shape[self.form.class_axis]


class ForOperands(NamedTuple, Generic[T]):
    """Something for each operand of ``hidden @ kernel + bias``."""

    hidden: T
    kernel: T
    bias: T


class SoftmaxStatistics(NamedTuple):
    """One entry per token, or ``None`` where it was not requested."""

    log_probs: jax.Array  # [*tokens, k]
    log_normalizer: jax.Array
    log_total: jax.Array
    """The log of the sum of the token's odds, which are its probabilities up to a factor."""
    entropy: jax.Array | None = None
    correct: jax.Array | None = None
    """1 where the label's logit is above every other."""
    mean_log_prob: jax.Array | None = None
    """Over the classes that exist, for label smoothing."""


class Derivatives(NamedTuple):
    """A tangent or a cotangent for each of the `SoftmaxStatistics` of the same name, or ``None`` for zeros."""

    log_probs: jax.Array | None = None
    log_normalizer: jax.Array | None = None
    entropy: jax.Array | None = None
    mean_log_prob: jax.Array | None = None


class HeadRequest(NamedTuple):
    """What to compute in one pass over the tokens."""

    task: Literal["cross_entropy", "divergence", "statistics", "backward"]
    """The weighted sum of a loss; each token's statistics; or the gradient of those, for a cotangent."""
    gradients: ForOperands[bool] = ForOperands(False, False, False)
    gradient_parts: tuple[int, ...] = ()
    """Leading axes for the projection's gradients, which then have a part for each shard of the tokens."""
    vocab_size: int | None = None
    """The number of real classes, if the kernel is padded."""
    names_vocab_axis: bool = False
    """Whether the caller says that the vocabulary is split, which types do not show on an Auto axis."""
    chunk_size: int | None = None
    precision: str | None = None
    # For a cross-entropy:
    metrics: bool = False
    every_token: bool = False
    """Whether a token whose coefficient is 0 must have its results all the same."""
    # For a divergence:
    beta: float = 0.0
    # For statistics:
    entropy: bool = False
    top_k: int | None = None
    kept_shape: tuple[int, ...] | None = None
    """Room for the odds, in which a forward pass may keep them to spare the backward pass a matmul."""


class TokenInputs(NamedTuple):
    """The inputs that have an entry for each token."""

    hidden: jax.Array  # [*tokens, H]
    weights: jax.Array  # 0 where a token is ignored, and NaN where its arguments are bad
    labels: jax.Array  # [*tokens, k], int32: -1 where one is ignored. A divergence reads none.
    temperatures: jax.Array | None = None
    coefficients: jax.Array | None = None
    teacher_hidden: jax.Array | None = None
    # A backward pass is also given what the forward pass found, and its cotangent.
    statistics: SoftmaxStatistics | None = None
    cotangent: Derivatives = Derivatives()


class HeadInputs(NamedTuple):
    tokens: TokenInputs
    projection: HeadProjection
    teacher: HeadProjection | None = None
    odds: jax.Array | None = None

    @property
    def operands(self) -> ForOperands[jax.Array | None]:
        return ForOperands(self.tokens.hidden, self.projection.kernel, self.projection.bias)


class TokenResults(NamedTuple):
    """The results that have an entry for each token, which is 0 if the token is ignored."""

    losses: jax.Array | None = None
    """Times the token's weight, but not its coefficient."""
    statistics: SoftmaxStatistics | None = None
    top_ids: jax.Array | None = None  # [*tokens, top_k], the likeliest first
    top_log_probs: jax.Array | None = None
    d_hidden: jax.Array | None = None


class HeadResults(NamedTuple):
    """Under a split vocabulary these are parts that add up: the first shard has the values, and the others zeros."""

    tokens: TokenResults = TokenResults()
    loss: jax.Array | None = None
    d_kernel: jax.Array | None = None
    d_bias: jax.Array | None = None
    odds: jax.Array | None = None

    @property
    def gradients(self) -> ForOperands[jax.Array | None]:
        return ForOperands(self.tokens.d_hidden, self.d_kernel, self.d_bias)


def result_types(request: HeadRequest, inputs: HeadInputs) -> HeadResults:
    """The shape and dtype of each result that `request` asks for."""
    tokens, (kernel, bias, form, _) = inputs.tokens, inputs.projection
    each, k, parts = tokens.weights.shape, request.top_k or 0, request.gradient_parts
    is_loss = request.task in ("cross_entropy", "divergence")

    def of(shape: tuple[int, ...], wanted: bool = True, dtype: DTypeLike = form.sums) -> jax.Array:
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype) if wanted else None)

    found = of(tokens.labels.shape), of(each), of(each), of(each, request.entropy), of(each, request.metrics)
    statistics = SoftmaxStatistics(*found) if request.task in ("cross_entropy", "statistics") else None
    top = of((*each, k), k > 0, jnp.int32), of((*each, k), k > 0)
    return HeadResults(
        TokenResults(of(each, is_loss), statistics, *top, of(tokens.hidden.shape, request.gradients.hidden)),
        of((), is_loss),
        of((*parts, *kernel.shape), request.gradients.kernel),
        None if bias is None else of((*parts, *bias.shape), request.gradients.bias),
        of(request.kept_shape, request.task == "statistics", form.backward) if request.kept_shape else None,
    )
