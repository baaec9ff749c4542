"""The three matmuls of one chunk, as XLA runs them. A kernel is a subclass that runs them in its own way."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxloss.ops.head import formulas
from jaxloss.ops.head.contract import HeadProjection, HeadRequest, OperandForm, TokenInputs
from jaxloss.ops.head.formulas import GradientTerms, Sums
from jaxloss.ops.head.vocabulary import Vocabulary
from jaxloss.ops.op import Site

FULL_CHUNK = 4096
"""Every chunk rewrites the kernel's float32 gradient. From this many tokens, an accelerator's matmul hides that."""
HEADROOM = 40.0
"""The nats by which a score may exceed the shift. Odds of e⁴⁰, summed over any vocabulary, fit float32 and bfloat16."""
UNCOUNTED_SHIFT = 1e30  # makes all of a row's odds 0


class Summary(NamedTuple):
    """What is left of a chunk's logits, without each token's own label. Rows beyond the count may hold garbage."""

    odds: jax.Array | None  # [tokens, classes], times the soft cap's derivative
    sums: Sums
    top: jax.Array  # the largest raw logit
    own: jax.Array | None = None  # the label's raw logit, where the matmul may round it unlike `Logits.pick`


def aligned(size: int) -> int:
    """A vocabulary or width whose rows a GPU's matmuls can load at full speed."""
    return size if size % 64 == 0 else 128 * math.ceil(size / 128)


def padded(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.pad(x, [(0, whole - size) for whole, size in zip(shape, x.shape, strict=True)])


def multiply(hidden: jax.Array, kernel: jax.Array, form: OperandForm, precision: str | None) -> jax.Array:
    """The logits without a bias."""
    axes = ((hidden.ndim - 1,), (1 - form.class_axis,)), ((), ())
    return lax.dot_general(hidden.astype(form.dtype), kernel.astype(form.dtype), axes, precision, form.sums)


def without_padding(projection: HeadProjection, vocab_size: int | None, vocabulary: Vocabulary) -> HeadProjection:
    """`projection`, in which the classes from `vocab_size` on are absent, whatever their columns held."""
    if vocab_size is None:
        return projection
    real, (kernel, bias, form, _) = vocabulary.is_real(vocab_size), projection
    kernel = jnp.where(jnp.expand_dims(real, 1 - form.class_axis), kernel, 0)
    bias = jnp.where(real, jnp.zeros((), form.sums) if bias is None else bias, -jnp.inf)
    return projection._replace(kernel=kernel, bias=bias)


def lone_chunk(width: int) -> int:
    """The rows of a chunk that has no others, so that its odds can take the room of the kernel's float32 gradient."""
    return FULL_CHUNK + 2 * width


def equal_chunks(tokens: int, limit: int, multiple: int) -> int:
    """The size, a `multiple`, of the fewest equal chunks that hold `tokens` and are about `limit` at most."""
    return multiple * math.ceil(tokens / max(math.ceil(tokens / limit), 1) / multiple)


class Matmuls:
    """One device's share of a projection, ready to meet chunks of hidden states."""

    skips_rows = False
    """Whether the rows of a chunk beyond its count cost nothing."""

    def __init__(self, projection: HeadProjection, request: HeadRequest, site: Site) -> None:
        self.request, self.site, platform = request, site, site.target.platform
        self.on_cpu, self.on_gpu = platform == "cpu", platform in ("cuda", "rocm")
        indexable = site.target.reaches_shards and platform != "other"
        self.vocabulary = Vocabulary(projection.classes, site.split["vocab"], indexable)
        self.projection = without_padding(projection, request.vocab_size, self.vocabulary)
        kernel, bias, form, _ = self.projection
        self.form, self.backward, self.sums, self.shape = form, form.backward, form.sums, form.oriented(*kernel.shape)
        # A lone chunk's matmul may round the kernel's gradient only as the caller would anyway.
        self.lone_gradient = self.backward if kernel.dtype == self.backward else self.sums
        self.width, self.columns = self.padded_sizes(*self.shape)
        self.kernel = padded(kernel.astype(form.dtype), form.oriented(self.width, self.columns))
        self.bias = None if bias is None else padded(bias.astype(self.sums), (self.columns,))

    def padded_sizes(self, width: int, classes: int) -> tuple[int, int]:
        """``H`` and ``V`` as the matmuls see them. An odd vocabulary sends XLA to GPU matmuls a third as fast."""
        return width, aligned(classes) if self.on_gpu and self.vocabulary.indexable else classes

    def chunk_size(self, tokens: int) -> int:
        """The rows of a chunk, for a device's `tokens`."""
        vocab_size, known = self.vocabulary.width, not jax.export.is_symbolic_dim(tokens)
        if self.request.chunk_size:
            return min(self.request.chunk_size, tokens) if known else self.request.chunk_size
        if self.on_cpu:
            # Every chunk reads the kernel and rewrites its gradient, while the last one is half wasted on average: the
            # square root balances the two. A 24th keeps the chunk's buffers below a tenth of the full logits'.
            limit = max(min(max(6 * math.isqrt(tokens), tokens // 24) if known else 512, 2**28 // vocab_size), 256)
            if known and tokens <= self.width and (self.request.gradients.kernel or self.request.kept_shape):
                limit = max(limit, tokens)  # its logits take less room than a sum of the kernel's gradients would
        elif self.request.task == "divergence":
            # A logit takes 10 bytes here, so this gives a chunk about the room of the kernel's gradient. The wider the
            # kernel, the more of the time goes into rewriting that, until the matmul hides it at 1,024 rows.
            limit = min(max(3 * self.width // 8, 384), 1024)
        else:  # a TPU may have only 16 GiB
            limit = max(min(FULL_CHUNK, 2 ** (30 if self.on_gpu else 29) // vocab_size), 512)
        return min(equal_chunks(tokens, limit, 16 if self.on_cpu else 128), tokens) if known else limit

    def logits(self, chunk: TokenInputs, count: jax.Array) -> "Logits":
        """The first matmul. Only the first `count` rows matter."""
        return Logits(self, chunk, count)

    def hidden_gradient(self, d_logits: jax.Array, count: jax.Array) -> jax.Array:
        """The second: ``d_logits @ kernel.T``."""
        axes = ((1,), (self.form.class_axis,)), ((), ())
        return lax.dot_general(d_logits, self.kernel.astype(self.backward), axes, self.request.precision, self.sums)

    def kernel_gradient(
        self, hidden: jax.Array, d_logits: jax.Array, count: jax.Array, total: jax.Array | None, index: ArrayLike
    ) -> jax.Array:
        """The third: ``hidden.T @ d_logits``, oriented as the kernel is, plus the `total` of `index` chunks before."""
        left, right = self.form.oriented(hidden, d_logits)
        left = left.T
        if self.on_cpu and self.vocabulary.indexable:
            # Left to transpose this operand itself, XLA on a CPU takes a slower matmul, and for bfloat16 a float32 one.
            left = lax.optimization_barrier(left.ravel()).reshape(left.shape)
        dtype = self.lone_gradient if total is None else self.sums
        product = jnp.dot(left, right, precision=self.request.precision, preferred_element_type=dtype)
        return product if total is None else total + product

    def bias_gradient(self, scale: jax.Array, d_logits: jax.Array, count: jax.Array) -> jax.Array:
        return (scale[:, None] * d_logits.astype(self.sums)).sum(0)


class Logits:
    """The logits of one chunk. XLA writes them to memory, where a kernel only lets them pass through its registers."""

    def __init__(self, matmuls: Matmuls, chunk: TokenInputs, count: jax.Array) -> None:
        self.matmuls, self.chunk, self.count = matmuls, chunk, count
        self.hidden = padded(chunk.hidden, (chunk.hidden.shape[0], matmuls.width))
        self.options = matmuls.projection.options.for_tokens(chunk, matmuls.sums)

    @functools.cached_property
    def product(self) -> jax.Array:
        return multiply(self.hidden, self.matmuls.kernel, self.matmuls.form, self.matmuls.request.precision)

    @property
    def raw(self) -> jax.Array:
        """The bias and the padding's mask are applied anew by each reader, so that they fuse into its pass."""
        bias, width = self.matmuls.bias, self.matmuls.vocabulary.width
        raw = self.product if bias is None else self.product + bias[None]
        if raw.shape[1] == width:
            return raw
        return jnp.where(lax.broadcasted_iota(jnp.int32, raw.shape, 1) < width, raw, -jnp.inf)

    def pick(self, columns: jax.Array) -> jax.Array:
        """The raw logits at `columns`, ``[tokens, k]``, and 0 for those that this device does not hold."""
        return self.matmuls.vocabulary.pick(self.raw, columns)

    def shift_for(self, top: jax.Array, guess: jax.Array, headroom: float = HEADROOM) -> jax.Array:
        """Each token's `guess`, or the score of its `top` raw logit where that exceeds it by more than `headroom`."""
        top = self.matmuls.vocabulary.max(jnp.where(guess == UNCOUNTED_SHIFT, -jnp.inf, top))
        highest = formulas.scores_of(top, self.options)[0]
        return jnp.where(highest > guess + headroom, highest, guess)

    def summarise(self, column: jax.Array, guess: jax.Array, keep: bool) -> tuple[Summary, jax.Array]:
        """The summary of all but each token's `column`, and its shift. That is `guess` unless it is far too low."""
        matmuls = self.matmuls
        vocabulary = matmuls.vocabulary._replace(indexable=matmuls.vocabulary.indexable and matmuls.on_cpu)
        column, shape = column[:, None], self.product.shape

        def others() -> jax.Array:
            # A CPU scatters, in place if it has to wait for the labels' logits. Elsewhere a select fuses into the pass.
            return vocabulary.put(self.raw, column, jnp.minimum(guess, -jnp.inf)[:, None])

        def summary(raw: jax.Array, shift: jax.Array) -> Summary:
            odds, sums = formulas.odds_and_sums(raw, shift, matmuls.request, self.options.of_a_pass)
            return Summary(odds.astype(matmuls.backward) if keep else None, sums, raw.max(-1))

        def summary_in_runs(shift: jax.Array) -> Summary:
            # XLA would split so long a sum in two by itself, and then write the odds in a pass of their own.
            run = math.gcd(shape[1], 512) if matmuls.vocabulary.indexable else shape[1]
            odds, sums, top, _ = summary(others().reshape(len(shift), -1, run), shift)
            odds, (sums, top) = None if odds is None else odds.reshape(shape), lax.optimization_barrier((sums, top))
            return Summary(odds, jax.tree.map(lambda x: x.sum(1), sums), top.max(1))

        if not matmuls.on_gpu:  # a CPU makes a pass for each sum anyway, and a TPU takes the maximum in the matmul
            shift = self.shift_for((raw := others()).max(-1), guess, headroom=0.0)
            return summary(raw, shift), shift
        # With the shift known in advance, a GPU reads the logits once. The loop runs once or not at all, in place.
        first = summary_in_runs(guess)
        shift = self.shift_for(first.top, guess)
        again = lambda carry: (jnp.bool_(False), summary_in_runs(shift))  # noqa: E731
        return lax.while_loop(lambda carry: carry[0], again, ((shift > guess).any(), first))[1], shift

    def gradients(self, shift: jax.Array, terms: GradientTerms, columns: jax.Array, own: jax.Array) -> jax.Array:
        """`formulas.logit_gradients`, with the labels' `own` at their `columns`, as the other two matmuls read them."""
        gradients = formulas.logit_gradients(self.raw, shift, terms, self.options)
        vocabulary = self.matmuls.vocabulary._replace(indexable=False)  # a select fuses into the pass
        return vocabulary.put(gradients, columns, own).astype(self.matmuls.backward)
