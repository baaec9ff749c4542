"""What is worked out for a chunk of tokens: a class for each thing that a request can ask for."""

import jax
import jax.numpy as jnp

from jaxloss.core import mesh
from jaxloss.ops.head import formulas, reference
from jaxloss.ops.head.contract import HeadResults, TokenInputs, TokenResults
from jaxloss.ops.head.matmuls import UNCOUNTED_SHIFT, Logits, Matmuls, padded
from jaxloss.ops.head.softmax import LogitGradients, Softmax


class Task:
    """The work on a device's `tokens`, of which the `active` ones get a row in a chunk."""

    def __init__(self, matmuls: Matmuls, tokens: TokenInputs) -> None:
        self.matmuls, self.request, self.tokens, self.active = matmuls, matmuls.request, tokens, tokens.weights != 0

    def outcome(self, logits: Logits) -> tuple[HeadResults, LogitGradients | None]:
        """A chunk's results, and any gradient by its `logits`. A kernel may leave garbage in rows beyond the count."""
        raise NotImplementedError

    def finished(self, results: HeadResults) -> HeadResults:
        """The `results` of all chunks, with whatever needs no logits."""
        return results


class CrossEntropyTask(Task):
    """The loss, and its gradient in the same pass.

    Label smoothing needs no pass over the logits: their mean is linear in the head, and its gradient has rank one. Only
    under a soft cap is that not so.
    """

    def __init__(self, matmuls: Matmuls, tokens: TokenInputs) -> None:
        super().__init__(matmuls, tokens)
        self.factors = formulas.with_coefficients(tokens.weights, tokens.coefficients)
        if not self.request.every_token:
            self.active = self.factors != 0
        (kernel, bias, form, options), self.classes = matmuls.projection, None
        if options.label_smoothing is not None:
            bias = jnp.zeros(matmuls.vocabulary.width, form.sums) if bias is None else bias.astype(form.sums)
            self.exists = bias != -jnp.inf
            kernel = jnp.where(jnp.expand_dims(self.exists, 1 - form.class_axis), kernel.astype(form.dtype), 0)
            self.own_column_sum = kernel.sum(form.class_axis, form.sums)  # [H], over this device's classes
            own = self.own_column_sum, jnp.where(self.exists, bias, 0).sum(), self.exists.sum(dtype=form.sums)
            self.column_sum, self.bias_sum, self.classes = matmuls.vocabulary.sum(own)

    def outcome(self, logits: Logits) -> tuple[HeadResults, LogitGradients | None]:
        chunk, options = logits.chunk, logits.options
        uses_odds = any(self.request.gradients) and options.of_a_pass.label_smoothing is None
        softmax = Softmax.of(logits, uses_odds, self.classes)
        found = softmax.statistics
        if self.classes is not None and options.softcap is None:
            total = (chunk.hidden.astype(self.matmuls.sums) * self.column_sum[None]).sum(-1) + self.bias_sum
            mean_score = formulas.scores_of(total / self.classes, options)[0]
            found = found._replace(mean_log_prob=mean_score - found.log_normalizer)
        losses = formulas.cross_entropy(found, chunk.weights, options)
        results = HeadResults(TokenResults(losses, found._replace(mean_log_prob=None)))
        if not any(self.request.gradients):
            return results, None
        return results, softmax.gradients(formulas.cross_entropy_cotangent(found, chunk, options))

    def finished(self, results: HeadResults) -> HeadResults:
        """Adds the `floor` that label smoothing gives a token's gradient by every logit."""
        options = self.matmuls.projection.options.for_tokens(self.tokens, self.factors.dtype)
        if self.classes is None or options.label_smoothing is None or options.softcap is not None:
            return results
        floor = formulas.through_temperature(-options.label_smoothing * self.factors / self.classes, options)
        hidden, axis = formulas.only_where(self.active, self.tokens.hidden), self.matmuls.form.class_axis
        sharing = self.matmuls.site.split.get("sharing", ())  # the vmap axis of groups that have one kernel gradient
        rows = mesh.psum((floor[..., None] * hidden.astype(floor.dtype)).sum((0, 1)), sharing)
        d_hidden, d_kernel, d_bias = results.gradients
        if d_hidden is not None:
            d_hidden += floor[..., None] * self.own_column_sum[None, None]
        if d_kernel is not None:
            d_kernel += jnp.where(jnp.expand_dims(self.exists, 1 - axis), jnp.expand_dims(rows, axis), 0)
        if d_bias is not None:
            d_bias += jnp.where(self.exists, floor.sum(), 0)
        return results._replace(tokens=results.tokens._replace(d_hidden=d_hidden), d_kernel=d_kernel, d_bias=d_bias)


class StatisticsTask(Task):
    """Each token's statistics. To keep the odds of a lone chunk spares the backward pass a matmul."""

    def __init__(self, matmuls: Matmuls, tokens: TokenInputs, keeps_odds: bool) -> None:
        if keeps_odds:
            is_bad = (tokens.weights != 0) & ~jnp.isfinite(tokens.hidden).all(-1)
            tokens = _with_finite_hidden(tokens)._replace(weights=jnp.where(is_bad, jnp.nan, tokens.weights))
        super().__init__(matmuls, tokens)
        self.keeps_odds = keeps_odds

    def outcome(self, logits: Logits) -> tuple[HeadResults, None]:
        softmax = Softmax.of(logits, self.keeps_odds)
        top = softmax.top_classes(self.request.top_k) if self.request.top_k else (None, None)
        return HeadResults(TokenResults(None, softmax.statistics, *top), odds=softmax.odds), None

    def finished(self, results: HeadResults) -> HeadResults:
        if (shape := self.request.kept_shape) is None:
            return results
        # If nothing is kept, this device's part of the room holds only zeros, which the compiler removes.
        odds = jnp.zeros((0, 0), self.matmuls.backward) if results.odds is None else results.odds
        return results._replace(odds=jnp.expand_dims(padded(odds, shape[-2:]), range(len(shape) - 2)))


class BackwardTask(Task):
    """The statistics' gradient, from the `kept` odds or else from new logits, which skip a cotangent of 0."""

    def __init__(self, matmuls: Matmuls, tokens: TokenInputs, kept: jax.Array | None) -> None:
        self.kept, counted, dtype = kept, tokens.weights != 0, tokens.weights.dtype
        cotangent = reference.masked(tokens.cotangent, tokens.labels, counted.astype(dtype))
        asked = jnp.stack([(d != 0).any(range(2, d.ndim)) for d in jax.tree.leaves(cotangent)]).any(0)
        super().__init__(matmuls, tokens._replace(cotangent=cotangent, weights=asked.astype(dtype)))
        if kept is not None:
            self.tokens, self.active = _with_finite_hidden(self.tokens), counted  # the rows of the forward pass

    def outcome(self, logits: Logits) -> tuple[HeadResults, LogitGradients]:
        found, odds = logits.chunk.statistics, None
        assert found is not None
        shift = jnp.where(logits.chunk.weights != 0, found.log_normalizer, UNCOUNTED_SHIFT)
        if self.kept is None:  # with the log-normaliser as their shift, new odds are the probabilities
            found = found._replace(log_total=0 * found.log_normalizer)
        else:
            odds = self.kept.reshape(self.kept.shape[-2:])[: len(shift), : self.matmuls.columns]
        return HeadResults(), Softmax(logits, found, shift, odds).gradients(logits.chunk.cotangent)


def _with_finite_hidden(tokens: TokenInputs) -> TokenInputs:
    """Kept odds have a row for each counted token. One that proves to have no cotangent must not leave NaN in them."""
    return tokens._replace(hidden=formulas.only_where(jnp.isfinite(tokens.hidden).all(-1), tokens.hidden))
