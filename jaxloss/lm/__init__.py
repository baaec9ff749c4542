"""Cross-entropy, from logits or fused with the output head."""

from jaxloss.lm.cross_entropy import cross_entropy
from jaxloss.lm.linear import linear_cross_entropy, token_log_probs
from jaxloss.lm.sequences import sequence_mean, shift_labels

__all__ = ["cross_entropy", "linear_cross_entropy", "sequence_mean", "shift_labels", "token_log_probs"]
