"""A step's loss and gradient, over micro-batches and devices."""

from jaxloss.step.value_and_grad import value_and_grad

__all__ = ["value_and_grad"]
