import types

import jax
import jax.numpy as jnp
import pytest

from jaxloss.mfu import compute_mfu, peak_flops
from jaxloss.mfu.peaks import _PEAKS

H100 = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    {
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA A100 80GB PCIe": 312,
        H100: 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H100 NVL": 835,
        "NVIDIA H200": 989,
        "NVIDIA H200 NVL": 835,
        "NVIDIA GH200 480GB": 989,
        "NVIDIA B200": 2250,
        "NVIDIA GB200": 2500,
        "NVIDIA L4": 121,
        "NVIDIA L40S": 362,
        "AMD Instinct MI300X": 1300,
        "TPU v3": 61.5,
        "TPU v4": 275,
        "TPU v5 lite": 197,
        "TPU v5": 459,
        "TPU v6 lite": 918,
        "TPU7x": 1153.5,
    }.items(),
)
def test_device_kinds(kind, teraflops):
    assert peak_flops(kind) == peak_flops(types.SimpleNamespace(device_kind=kind), jnp.bfloat16) == teraflops * 1e12


def test_the_names_that_the_error_offers_are_understood():
    assert [peak_flops(name) for name in _PEAKS] == [peaks.bfloat16 * 1e12 for peaks in _PEAKS.values()]


@pytest.mark.parametrize("kind", ["cpu", "H100", "TPU v4 lite", "NVIDIA A1000", f"{H100} MIG 3g.40gb", ""])
def test_similar_and_partial_devices_are_not_guessed(kind):
    with pytest.raises(ValueError, match="is unknown"):
        peak_flops(kind)


def test_dtypes():
    assert [peak_flops(H100, dtype) / 1e12 for dtype in (jnp.float16, "float8_e5m2", "tf32")] == [989, 1979, 494.5]
    assert peak_flops("TPU v5 lite", jnp.int8) == 394e12
    for device, dtype in ("A100", jnp.float8_e4m3fn), (H100, jnp.float32), (H100, "fp4"):
        with pytest.raises(ValueError, match="dtype"):
            peak_flops(device, dtype)
    with pytest.raises(TypeError, match="device must be one"):
        peak_flops(jax.devices())


@pytest.mark.parametrize("devices", [1, 16])
def test_325_teraflops_on_an_h100(devices, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(device_kind=H100)])
    assert round(compute_mfu(325 * 10**9, jnp.int32(1000 * devices), devices), 1) == 32.9


def test_an_unknown_device_is_an_error(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices("cpu"))
    with pytest.raises(ValueError, match="'cpu' is unknown"):
        compute_mfu(1e9, 1000, 1)


def test_above_100_percent_warns_and_is_not_clipped():
    with pytest.warns(UserWarning, match="above 100%"):
        assert compute_mfu(3, 100, 2, 100) == 150


@pytest.mark.parametrize("name", ["flops_per_token", "tokens_per_second", "world_size", "peak_flops_per_device"])
@pytest.mark.parametrize("bad", [-1, float("inf"), "1", [1]])
def test_bad_arguments_are_named(name, bad):
    good = {"flops_per_token": 1, "tokens_per_second": 1, "world_size": 1, "peak_flops_per_device": 10}
    with pytest.raises((TypeError, ValueError), match=name):
        compute_mfu(**good | {name: bad})
