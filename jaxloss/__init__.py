"""Losses and gradients that do not depend on how the batch was cut."""

from jaxloss.core.means import masked_mean, mean_global_loss, regularizer, sequence_mean
from jaxloss.core.partial_loss import PartialLoss, compute, merge
from jaxloss.core.tokens import count_global_tokens, count_loss_token, shift_labels
from jaxloss.lm.cross_entropy import cross_entropy
from jaxloss.lm.linear import linear_cross_entropy, token_log_probs
from jaxloss.mfu import (
    FlopsBreakdown,
    ModelSpec,
    Throughput,
    ThroughputMeter,
    adjusted_mfu,
    compute_flops_per_token,
    compute_mfu,
    count_flops,
    flops_breakdown,
    peak_flops,
)
from jaxloss.moe import cal_aux_loss, load_balancing_loss, router_z_loss, update_expert_bias
from jaxloss.step.value_and_grad import value_and_grad

__all__ = [
    "FlopsBreakdown",
    "ModelSpec",
    "PartialLoss",
    "Throughput",
    "ThroughputMeter",
    "adjusted_mfu",
    "cal_aux_loss",
    "compute",
    "compute_flops_per_token",
    "compute_mfu",
    "count_flops",
    "count_global_tokens",
    "count_loss_token",
    "cross_entropy",
    "flops_breakdown",
    "linear_cross_entropy",
    "load_balancing_loss",
    "masked_mean",
    "mean_global_loss",
    "merge",
    "peak_flops",
    "regularizer",
    "router_z_loss",
    "sequence_mean",
    "shift_labels",
    "token_log_probs",
    "update_expert_bias",
    "value_and_grad",
]
