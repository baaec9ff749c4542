"""What every loss is built from: sums and counts, and their reduction over a mesh."""

from jaxloss.core.means import Mean, Regularizer, masked_mean, regularizer
from jaxloss.core.partial_loss import PartialLoss
from jaxloss.core.reductions import Maximum, Minimum, Sum, masked_max, masked_min, masked_sum
from jaxloss.core.term_trees import compute, merge
from jaxloss.core.tokens import count_global_tokens, count_loss_token, mean_global_loss

__all__ = [
    "Maximum",
    "Mean",
    "Minimum",
    "PartialLoss",
    "Regularizer",
    "Sum",
    "compute",
    "count_global_tokens",
    "count_loss_token",
    "masked_max",
    "masked_mean",
    "masked_min",
    "masked_sum",
    "mean_global_loss",
    "merge",
    "regularizer",
]
