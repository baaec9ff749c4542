"""Losses and gradients that do not depend on how the batch was cut."""

import importlib
from typing import TYPE_CHECKING

from jaxloss import core, lm, moe, step
from jaxloss.core import *  # noqa: F403
from jaxloss.lm import *  # noqa: F403
from jaxloss.moe import *  # noqa: F403
from jaxloss.step import *  # noqa: F403

if TYPE_CHECKING:
    from jaxloss.mfu import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The FLOPs readers are a quarter of the library, and a step needs none of them, so they load on first use."""
        if name == "__all__" or not name.startswith("_"):
            mfu = importlib.import_module("jaxloss.mfu")
            names = [public for part in (core, lm, moe, step, mfu) for public in part.__all__]
            globals().update({public: getattr(mfu, public) for public in mfu.__all__}, __all__=names)
        if name not in globals():
            raise AttributeError(f"module 'jaxloss' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
