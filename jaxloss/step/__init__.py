"""A step's loss and gradient, over micro-batches and devices."""

from jaxloss.step.rows import per_row
from jaxloss.step.value_and_grad import value_and_grad

__all__ = ["per_row", "value_and_grad"]
