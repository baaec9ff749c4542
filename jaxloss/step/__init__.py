"""A step's loss and gradient, over micro-batches and devices."""

from jaxloss.step.cut import per_row
from jaxloss.step.value_and_grad import value_and_grad
from jaxloss.step.whole_batch import whole_batch

__all__ = ["per_row", "value_and_grad", "whole_batch"]
