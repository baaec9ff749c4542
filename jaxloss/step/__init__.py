"""A step's loss and gradient, over micro-batches and devices."""
