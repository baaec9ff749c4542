"""Losses and gradients that do not depend on how the batch was cut."""

from jaxloss.core.means import masked_mean, mean_global_loss, regularizer, sequence_mean
from jaxloss.core.partial_loss import PartialLoss, compute, merge
from jaxloss.core.tokens import count_global_tokens, count_loss_token, shift_labels
from jaxloss.step.value_and_grad import value_and_grad
from jaxloss.lm.cross_entropy import cross_entropy
from jaxloss.lm.linear import linear_cross_entropy, token_log_probs
