"""What every loss is built from: sums and counts, and their reduction over a mesh."""

from jaxloss.core.means import masked_mean, mean_global_loss, regularizer
from jaxloss.core.partial_loss import PartialLoss, compute, merge
from jaxloss.core.reductions import masked_max, masked_min, masked_sum
from jaxloss.core.tokens import count_global_tokens, count_loss_token

__all__ = [
    "PartialLoss",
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
