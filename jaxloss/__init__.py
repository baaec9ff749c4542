"""Losses and gradients that do not depend on how the batch was cut."""

# ruff: noqa: F403
from jaxloss import core, lm, mfu, moe, step
from jaxloss.core import *
from jaxloss.lm import *
from jaxloss.mfu import *
from jaxloss.moe import *
from jaxloss.step import *

__all__ = [*core.__all__, *lm.__all__, *mfu.__all__, *moe.__all__, *step.__all__]
