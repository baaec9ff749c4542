"""Dense matmul peaks of accelerators, from `data/peaks.json`."""

import re

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxloss.mfu.tables import table

_DTYPES = ("bfloat16", "float16", "float8", "int8", "tf32")


def peak_flops(device: jax.Device | str | None = None, dtype: DTypeLike = "bfloat16") -> float:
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
    devices = table("peaks")["devices"]
    found = (each["teraflops"] for each in devices.values() if re.fullmatch(each["device_kind"], _plain(kind)))
    if (peaks := next(found, None)) is None:
        raise ValueError(
            f"the peak of device {kind!r} is unknown: give the peak yourself, or name one of {', '.join(devices)}"
        )
    if column not in peaks:
        raise ValueError(f"device {kind!r} has no known peak for dtype {column}, only for {', '.join(peaks)}")
    return peaks[column] * 1e12


def _plain(kind: str) -> str:
    """The spelling that the table's patterns match."""
    words = re.findall(r"[^\s_-]+", kind.lower())
    return " ".join(word for word in words if word not in ("nvidia", "tesla", "geforce", "amd", "instinct"))


def _column(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    name = "float8" if name.startswith("float8") else name
    if name == "float32":
        raise ValueError(
            "dtype float32 has no single peak: at JAX's default precision its matmuls run as 'tf32' on a GPU and as "
            "'bfloat16' on a TPU, so name one of those"
        )
    if name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {name!r}")
    return name
