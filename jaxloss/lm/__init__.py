"""Losses and statistics of a language model's output, from logits or fused with the head."""

from jaxloss.lm.cross_entropy import CrossEntropy, cross_entropy
from jaxloss.lm.linear import (
    TokenStatistics,
    linear_cross_entropy,
    linear_divergence,
    token_log_probs,
    token_statistics,
)
from jaxloss.lm.sequences import sequence_mean, sequence_sums, shift_labels

__all__ = [
    "CrossEntropy",
    "TokenStatistics",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_divergence",
    "sequence_mean",
    "sequence_sums",
    "shift_labels",
    "token_log_probs",
    "token_statistics",
]
