"""Names that have moved to `mosaic`."""

from jaxloss.ops.mosaic import COMPILES_FOR_AMPERE, INTERPRETER_HAS_PIPELINES, Layout, Mosaic, tiled_layout

__all__ = ["COMPILES_FOR_AMPERE", "INTERPRETER_HAS_PIPELINES", "Layout", "store", "tiled_layout"]
store = Mosaic(0).store
