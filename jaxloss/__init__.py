"""Losses and gradients that do not depend on how the batch was cut."""
