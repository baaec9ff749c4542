"""Model FLOPs utilisation: the share of the devices' peak that goes into the model's own matmuls."""

import re
import warnings

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxloss.mfu.formulas import compute_flops_per_token
from jaxloss.mfu.scalars import as_amount, as_count
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.tables import table

_DTYPES = ("bfloat16", "float16", "float8", "int8", "tf32")


def compute_mfu(
    flops_per_token: float, tokens_per_second: float, world_size: int, peak_flops_per_device: float | None = None
) -> float:
    """MFU in percent: `100 · flops_per_token · tokens_per_second / (world_size · peak_flops_per_device)`.

    A result above 100 is returned as it is, with a warning.

    Args:
        flops_per_token: training FLOPs, as from `compute_flops_per_token`.
        tokens_per_second: of the whole job, each token counted once however many devices worked on it.
        world_size: JAX devices in the whole job.
        peak_flops_per_device: in FLOP/s. `None` is `peak_flops()`: this device's in bfloat16, or an error.

    >>> round(compute_mfu(50e9, 104_000, 16, peak_flops("NVIDIA H100 80GB HBM3")), 1)
    32.9
    """
    achieved = as_amount("flops_per_token", flops_per_token)
    achieved *= as_amount("tokens_per_second", tokens_per_second, allow_zero=True)
    devices = as_count("world_size", world_size)
    peak = peak_flops() if peak_flops_per_device is None else as_amount("peak_flops_per_device", peak_flops_per_device)
    mfu = 100 * achieved / (devices * peak)
    if mfu > 100:
        warnings.warn(
            "MFU is above 100%. Check that the clock waited for the devices, that each token was counted once, that "
            "world_size is the whole job's and that the peak is in FLOP/s for the dtype in use. On long sequences, "
            "a kernel that skips masked keys needs causal=True.",
            stacklevel=2,
        )
    return mfu


def adjusted_mfu(mfu: float, config: object, seq_len: int, *, frozen: bool = False, backward: bool = True) -> float:
    """A non-causal MFU in the causal convention: `mfu · causal FLOPs / non-causal FLOPs`.

    The other arguments are those that its FLOPs were counted with.

    >>> round(adjusted_mfu(50.0, {"model_type": "gpt2"}, 1024), 2)
    46.69
    """
    spec, passes = ModelSpec.from_config(config), {"frozen": frozen, "backward": backward}
    causal, full = (compute_flops_per_token(spec, seq_len, causal=each, **passes) for each in (True, False))
    return as_amount("mfu", mfu, allow_zero=True) * (causal / full)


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
    words = re.findall(r"[^\s_-]+", kind.lower())  # The table's patterns match these, without the maker or brand.
    plain = " ".join(word for word in words if word not in ("nvidia", "tesla", "geforce", "amd", "instinct"))
    devices = table("peaks")["devices"]
    found = (each["teraflops"] for each in devices.values() if re.fullmatch(each["device_kind"], plain))
    if (peaks := next(found, None)) is None:
        raise ValueError(
            f"the peak of device {kind!r} is unknown: give the peak yourself, or name one of {', '.join(devices)}"
        )
    if column not in peaks:
        raise ValueError(f"device {kind!r} has no known peak for dtype {column}, only for {', '.join(peaks)}")
    return peaks[column] * 1e12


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
