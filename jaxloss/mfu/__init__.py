"""FLOPs per token, device peaks and model FLOPs utilisation (MFU)."""

from jaxloss.mfu.counter import count_flops
from jaxloss.mfu.formulas import FlopsBreakdown, compute_flops_per_token, flops_breakdown
from jaxloss.mfu.meter import Throughput, ThroughputMeter
from jaxloss.mfu.packing import batch_flops
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.utilization import adjusted_mfu, compute_mfu, peak_flops

__all__ = [
    "FlopsBreakdown",
    "ModelSpec",
    "Throughput",
    "ThroughputMeter",
    "adjusted_mfu",
    "batch_flops",
    "compute_flops_per_token",
    "compute_mfu",
    "count_flops",
    "flops_breakdown",
    "peak_flops",
]
