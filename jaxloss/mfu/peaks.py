"""Dense matmul peaks of accelerators."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class _Peaks(NamedTuple):
    """TFLOP/s of one JAX device, without sparsity. None: no such matrix unit, or no confirmed figure."""

    kinds: str  # A pattern for the whole of `device_kind`, as `_plain` spells it.
    bfloat16: float | None
    float16: float | None
    float8: float | None
    int8: float | None
    tf32: float | None


# The vendors' figures, as collected in the following. One marked * is derived from the others of its row by the
# ratios between dtypes that its architecture has.
#   [1] github.com/stas00/ml-engineering, compute/accelerator/README.md
#   [2] github.com/pytorch/torchtitan, torchtitan/tools/utils.py
#   [3] github.com/Lightning-AI/pytorch-lightning, src/lightning/fabric/utilities/throughput.py
#   [4] github.com/jax-ml/jax, jax/_src/tpu_info.py, which also gives the TPUs' spellings and cores per chip
#   [5] github.com/marin-community/levanter, src/levanter/utils/flop_utils.py
#   [6] github.com/karpathy/nanochat, nanochat/common.py
#   [7] github.com/karpathy/llm.c, llmc/mfu.h
#   [8] github.com/NVIDIA-NeMo/Automodel, nemo_automodel/_transformers/mfu.py
#   [9] github.com/autonomi-ai/nos, docs/benchmarks/index.md
# GeForce cards are twice as fast when they accumulate in 16 bits. Their figures are for float32, which training uses.
_PEAKS = {
    "V100 SXM": _Peaks(r"v100 sxm2?( \d+gb)?", None, 125, None, None, None),  # [3, 5]
    "V100 PCIe": _Peaks(r"v100 pcie( \d+gb)?", None, 112, None, None, None),  # [3, 5]
    "V100S": _Peaks(r"v100s( pcie)?( \d+gb)?", None, 130, None, None, None),  # [3, 5]
    "T4": _Peaks(r"t4", None, 65, None, 130, None),  # [3, 5]
    "A10": _Peaks(r"a10", 125, 125, None, 250, 62.5),  # [5], int8*
    "A10G": _Peaks(r"a10g", 70, 70, None, 140, 35),  # [9], bfloat16*, int8*
    "A40": _Peaks(r"a40", 149.7, 149.7, None, 299.3, 74.8),  # [3, 5]
    "A100": _Peaks(r"a100( (sxm4?|pcie|\d+gb))*", 312, 312, None, 624, 156),  # [1]
    "A800": _Peaks(r"a800( (sxm4?|pcie|\d+gb))*", 312, 312, None, 624, 156),  # [6, 8], int8*, tf32*
    "RTX 3090": _Peaks(r"rtx 3090", 71, 71, None, 284, 35.6),  # [3, 6]
    "RTX 4090": _Peaks(r"rtx 4090", 165.2, 165.2, 330.3, 660.6, 82.6),  # [3, 7]
    "RTX 5090": _Peaks(r"rtx 5090", 209.5, 209.5, 419, 838, 104.8),  # [6], 8-bit*, tf32*
    "RTX PRO 6000 Workstation": _Peaks(  # [8], 8-bit*, tf32*
        r"rtx pro 6000( blackwell)? workstation( edition)?", 503.8, 503.8, 1007.6, 1007.6, 251.9
    ),
    "RTX PRO 6000 Max-Q": _Peaks(  # [8], 8-bit*, tf32*
        r"rtx pro 6000( blackwell)? max q( workstation edition)?", 438.9, 438.9, 877.8, 877.8, 219.5
    ),
    "RTX A6000": _Peaks(r"rtx a6000", 154.85, 154.85, None, 309.7, 77.4),  # [2, 3]
    "L4": _Peaks(r"l4", 121, 121, 242, 242, 60),  # [3], float8*
    "L40": _Peaks(r"l40", 181, 181, 362, 362, 90.5),  # [3], float8*
    "L40S": _Peaks(r"l40s", 362, 362, 733, 733, 183),  # [1]
    "H20": _Peaks(r"h20", 148, 148, None, None, None),  # [2]
    "H100 SXM": _Peaks(r"h100 (80gb hbm3|sxm5?( 80gb)?)", 989, 989, 1979, 1979, 494.5),  # [1]
    "H100 PCIe": _Peaks(r"h100 pcie( 80gb)?", 756, 756, 1513, 1513, 378),  # [1]
    "H100 NVL": _Peaks(r"h100 nvl", 835, 835, 1670, 1670, 417.5),  # [2], 8-bit*, tf32*
    "H800": _Peaks(r"h800( sxm5?)?( 80gb)?( hbm3)?", 989, 989, 1979, 1979, 494.5),  # [8], 8-bit*, tf32*
    "H800 PCIe": _Peaks(r"h800 pcie( 80gb)?", 756, 756, 1513, 1513, 378),  # [6], 8-bit*, tf32*
    "H200": _Peaks(r"h200( sxm5?)?( 141gb)?( hbm3e)?", 989, 989, 1979, 1979, 494.5),  # [1]
    "H200 NVL": _Peaks(r"h200 nvl", 835, 835, 1670, 1670, 417.5),  # as the H100 NVL
    "GH200": _Peaks(r"gh200( \d+gb?)?( hbm3e?)?", 989, 989, 1979, 1979, 494.5),  # [1]
    "B200": _Peaks(r"b200", 2250, 2250, 4500, 4500, 1125),  # [1]
    "B300": _Peaks(r"b300( sxm6( ac)?)?", 2250, 2250, 4500, None, 1125),  # [1]
    "GB200": _Peaks(r"gb200", 2500, 2500, 5000, 5000, 1250),  # [1]
    "GB300": _Peaks(r"gb300", 2500, 2500, 5000, None, 1250),  # [1]
    # A device is one of the two dies of an MI250 or MI250X. Some drivers give both cards one name.
    "MI250": _Peaks(r"mi250", 181, 181, None, 181, None),  # [1]
    "MI250X": _Peaks(r"mi250x( ?/ ?mi250)?", 191.5, 191.5, None, 191.5, None),  # [1]
    "MI300A": _Peaks(r"mi300a", 980.6, 980.6, 1961.2, 1961.2, 490.3),  # [6], 8-bit*, tf32*
    "MI300X": _Peaks(r"mi300x( vf| oam)?", 1300, 1300, 2610, 2600, 653.7),  # [1]
    "MI325X": _Peaks(r"mi325x( vf| oam)?", 1300, 1300, 2610, 2600, 653.7),  # [1]
    "MI350X": _Peaks(r"mi350x( vf| oam)?", 2300, 2300, 4600, 4600, None),  # [2], 8-bit*
    "MI355X": _Peaks(r"mi355x( vf| oam)?", 2500, 2500, 5000, 5000, None),  # [1]
    "TPU v2": _Peaks(r"tpu v2", 23, None, None, None, None),  # [4]; a device is half a chip
    "TPU v3": _Peaks(r"tpu v3", 61.5, None, None, None, None),  # [3]; a device is half a chip
    "TPU v4": _Peaks(r"tpu v4", 275, None, None, 275, None),  # [1]
    "TPU v4i": _Peaks(r"tpu v4(i| lite)", 137, None, None, None, None),  # [4]
    "TPU v5e": _Peaks(r"tpu v5(e| lite)", 197, None, None, 394, None),  # [1]
    "TPU v5p": _Peaks(r"tpu v5p?", 459, None, None, 918, None),  # [1]
    "TPU v6e": _Peaks(r"tpu v6(e| lite)", 918, None, 918, 1836, None),  # [1]
    "TPU7x": _Peaks(r"tpu( v)?7x?", 1153.5, None, 2307, None, None),  # [1, 4]; a device is half a chip
    "TPU8i": _Peaks(r"tpu( v)?8i", 550.5, None, 4404, None, None),  # [4]; a device is half a chip
    "TPU8t": _Peaks(r"tpu( v)?8t", 996.1, None, 5976.9, 996.1, None),  # [4]
}


class UnknownPeakError(ValueError):
    """The table has no figure for this device and dtype."""


def peak_flops(device: Any = None, dtype: Any = "bfloat16") -> float:
    """The dense matmul peak of one JAX device, in FLOP/s. An unknown device is an error, never a guess.

    Args:
        device: a `jax.Device`, a `device_kind`, or a short name such as "H100 SXM". `None` is this process's first.
        dtype: of the matmuls' operands: bfloat16, float16, any float8, int8 or "tf32".

    Raises:
        ValueError: if no figure is known for this device and dtype.

    Examples:
        >>> peak_flops("TPU v6 lite") / 1e12, peak_flops("NVIDIA H100 80GB HBM3", jnp.float8_e4m3fn) / 1e12
        (918.0, 1979.0)
    """
    column = _column(dtype)
    device = jax.local_devices()[0] if device is None else device
    kind = getattr(device, "device_kind", device)
    if not isinstance(kind, str):
        raise TypeError(f"device must be one jax.Device or a device_kind string, got {device!r}")
    peaks = next((peaks for peaks in _PEAKS.values() if re.fullmatch(peaks.kinds, _plain(kind))), None)
    if peaks is None:
        raise UnknownPeakError(
            f"the peak of device {kind!r} is unknown: give the peak yourself, or name one of {', '.join(_PEAKS)}"
        )
    if (teraflops := getattr(peaks, column)) is None:
        known = ", ".join(name for name in _Peaks._fields[1:] if getattr(peaks, name))
        raise UnknownPeakError(f"device {kind!r} has no known peak for dtype {column}, only for {known}")
    return teraflops * 1e12


def _plain(kind: str) -> str:
    words = re.findall(r"[^\s_-]+", kind.lower())
    return " ".join(word for word in words if word not in ("nvidia", "tesla", "geforce", "amd", "instinct"))


def _column(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = "float8" if name.startswith("float8") else name
    if name == "float32":
        raise ValueError(
            "dtype float32 has no single peak: at JAX's default precision its matmuls run as 'tf32' on a GPU and as "
            "'bfloat16' on a TPU, so name one of those"
        )
    if name not in _Peaks._fields[1:]:
        raise ValueError(f"dtype must be one of {', '.join(_Peaks._fields[1:])}, got {name!r}")
    return name
