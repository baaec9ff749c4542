"""What the library assumes of JAX's internals. A failure here names the assumption that a new JAX has broken."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.extend.core import Primitive
from jax.sharding import AxisType
from support import make_mesh, place

import jaxloss
from jaxloss.ops.fusion import fusion_boundary
from jaxloss.ops.target import Target, _UntilCompiled, pretend, register_lowering

SEEN = []


def _lower(target, x, *, factor):
    SEEN.append((target, jax.typeof(x)))
    return [factor * x]


_scale_p = Primitive("scale")
_scale_p.multiple_results = True
_scale_p.def_abstract_eval(lambda x, factor: [x])
register_lowering(_scale_p, _lower)


def triple(x):
    return _scale_p.bind(x, factor=3)[0]


@pytest.mark.parametrize(
    ("kind", "manual", "auto_axes", "calls_back"),
    [
        (AxisType.Auto, set(), (4, 2), True),
        (AxisType.Explicit, set(), (), False),
        (AxisType.Auto, {"data"}, (2,), False),
        (AxisType.Auto, {"data", "model"}, (), False),
    ],
)
def test_lowering_sees_the_mesh_and_no_varying_axes(kind, manual, auto_axes, calls_back):
    mesh = make_mesh(kind, data=4, model=2)
    function = jax.shard_map(triple, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names=manual)
    jax.jit(function if manual else lambda x: triple(x)).lower(place(np.ones(8), mesh, P("data")))
    target, type_ = SEEN.pop()
    assert target == Target("cpu", devices=8, auto_axes=auto_axes, has_custom_partitioning=calls_back)
    assert not type_.manual_axis_type.varying


def test_lowering_knows_an_export_and_a_tpu():
    x = place(np.ones(8), make_mesh(data=8), P("data"))
    jax.export.export(jax.jit(lambda x: triple(x)), platforms=["cuda"])(x)
    assert SEEN.pop()[0] == Target("cuda", devices=8, auto_axes=(8,))
    jax.jit(lambda x: triple(x)).trace(x).lower(lowering_platforms=("tpu",))
    assert SEEN.pop()[0] == Target("other", devices=8, auto_axes=(8,))


def test_callbacks_are_left_out_of_a_pickle():
    assert pickle.loads(pickle.dumps(_UntilCompiled(lambda: None))) == ()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is for CPUs")
def test_a_fusion_boundary_reaches_the_gradient():
    def transposed(x):
        return jax.linear_transpose(fusion_boundary, x)(jnp.sin(x))[0]

    text = jax.jit(lambda x: jnp.cos(transposed(x))).lower(jnp.ones((64, 64))).compile().as_text()
    assert not any("sine(" in part and " cosine(" in part and " sine(" in part for part in text.split("\n\n")[1:-2])


def test_a_pretended_device_keeps_the_mesh_and_is_not_cached_away():
    a100, function = Target("cuda", "NVIDIA A100", 8, 108), jax.jit(lambda x: triple(x))
    x = place(np.ones(8), make_mesh(data=8), P("data"))
    for device, calls_back in [(None, True), (a100, True), (Target("other"), False)]:
        SEEN.clear()
        with pretend(device):
            function(x)
        here = Target(jax.default_backend())
        assert SEEN[0][0] == (device or here)._replace(devices=8, auto_axes=(8,), has_custom_partitioning=calls_back)


def test_few_files_reach_into_jax():
    private = re.compile(r"jax\._src|jax\.interpreters|__version")
    sources = Path(jaxloss.__file__).parent.rglob("*.py")
    found = {path.stem for path in sources if private.search(path.read_text("utf-8"))}
    assert found <= {"primitive", "target", "fusion", "mosaic", "jaxprs"}
