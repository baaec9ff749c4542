"""The router's losses over eight devices."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from moe import reference
from moe.reference import assert_close, coin, normal

import jaxloss
from jaxloss.moe import cal_aux_loss, load_balancing_loss, router_z_loss

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# Large enough for each device to take its shard in chunks. The first pair of devices has no real token.
LOGITS, MASK = normal(2, 8, 128, 40), coin(8, 128) & (np.arange(8) >= 2)[:, None]
SPECS = P(None, "data", "context"), P("data", "context")


def make_mesh(*types, shape=(4, 2)):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, ("data", "context"), axis_types=types)


def loss(logits, mask, axis_name=None, **options):
    return load_balancing_loss(logits, top_k=3, mask=mask, layer_axis=0, **options).compute(axis_name)


def check(function, mesh, specs=SPECS, scope="batch", gathers=False, logits=LOGITS, mask=MASK):
    args = jax.device_put((logits, mask), tuple(NamedSharding(mesh, spec) for spec in specs))
    compiled = jax.jit(jax.value_and_grad(function)).lower(*args).compile()
    assert gathers or not any(op in compiled.as_text() for op in ("all-gather", "all-to-all"))
    balance = reference.sequence_balance if scope == "sequence" else reference.balance
    for found, expected in zip(compiled(*args), reference.layered(balance, logits, 3, mask), strict=False):
        assert_close(found, expected)
    return compiled


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)])
@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_plain_jit_gathers_nothing(types, scope):
    with jax.set_mesh(mesh := make_mesh(*types)):
        check(functools.partial(loss, scope=scope), mesh, scope=scope)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_mesh_of_six_that_only_the_arguments_name(kind):
    check(loss, make_mesh(kind, kind, shape=(3, 2)), logits=LOGITS[:, :6], mask=MASK[:6])


def test_sharding_that_only_a_constraint_names():
    sharding = NamedSharding(make_mesh(AUTO, AUTO), SPECS[0])
    function = jax.jit(lambda x: loss(jax.lax.with_sharding_constraint(x, sharding), MASK))
    assert "all-gather" not in function.lower(LOGITS).compile().as_text()
    assert_close(function(LOGITS), reference.layered(reference.balance, LOGITS, 3, MASK)[0])


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.parametrize("specs", [(P("context", None, None, "data"), P()), (P(), SPECS[1]), (P(), P())])
def test_awkward_shardings(kind, specs):
    with jax.set_mesh(mesh := make_mesh(kind, kind)):
        check(loss, mesh, specs, gathers=True)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_vmap_over_a_split_axis(kind):
    def mean_over_rows(logits, mask):
        return jax.vmap(loss, (1, 0))(logits, mask).sum() / 6  # six rows have real tokens

    with jax.set_mesh(mesh := make_mesh(kind, kind)):
        check(mean_over_rows, mesh, scope="sequence")


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_shard_map_with_a_split_sequence(check_vma, scope):
    mesh, axes = make_mesh(AUTO, AUTO), None if check_vma else ("data", "context")
    local = functools.partial(loss, axis_name=axes, scope=scope, sequence_axis_name="context")
    check(jax.shard_map(local, mesh=mesh, in_specs=SPECS, out_specs=P(), check_vma=check_vma), mesh, scope=scope)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_partly_manual_shard_map(kind):
    with jax.set_mesh(mesh := make_mesh(kind, kind)):
        function = jax.shard_map(loss, in_specs=(P(None, "data"), P("data")), out_specs=P(), axis_names={"data"})
        # On JAX 0.10, any such shard_map gathers its arguments over the Explicit axes.
        check(function, mesh, gathers=kind == EXPLICIT and jax.__version_info__ < (0, 11))


def test_pmap():
    per_device = LOGITS.reshape(2, 4, 2, 128, 40).swapaxes(0, 1), MASK.reshape(4, 2, 128)
    values = jax.pmap(functools.partial(loss, axis_name="data"), "data", devices=jax.devices("cpu")[:4])(*per_device)
    assert_close(values, [reference.layered(reference.balance, LOGITS, 3, MASK)[0]] * 4)


@pytest.mark.kernel
@pytest.mark.parametrize("mode", ["shard_map", "explicit", "auto"])
def test_the_interpreted_kernel_on_shards(mode):
    function = functools.partial(loss, implementation="interpret")
    with jax.set_mesh(mesh := make_mesh(*[AUTO if mode == "auto" else EXPLICIT] * 2, shape=(2, 2))):
        function = jax.shard_map(function, in_specs=SPECS, out_specs=P()) if mode == "shard_map" else function
        check(function, mesh, gathers=mode == "auto", logits=LOGITS[:, :4, :8], mask=MASK[:4, :8])


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 4), (4, 2), (8, 1)])
def test_a_step_does_not_depend_on_the_cut(devices, microbatches):
    x, w, mask = LOGITS[0, :, :8], normal(40, 6, seed=7) / 4, MASK[:, :8]

    def loss_fn(w, batch):
        logits, mask = batch[0] @ w, batch[1]
        terms = [load_balancing_loss(logits, top_k=2, mask=mask, scope=scope) for scope in ("batch", "sequence")]
        return [*terms, 0.1 * router_z_loss(logits, mask=mask)], terms

    step = jaxloss.value_and_grad(loss_fn, microbatches=microbatches, has_aux=True)
    mesh = make_mesh(AUTO, AUTO, shape=(devices, 1))
    (value, terms), grads = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()))(
        w, (x, mask)
    )

    logits = x.astype(np.float64) @ w
    batch, rows = reference.balance(logits, 2, mask), reference.sequence_balance(logits, 2, mask)
    z = reference.z_loss(logits, mask)
    assert_close(value, batch[0] + rows[0] + 0.1 * z[0])
    assert_close(grads, np.einsum("bth,bte->he", x, batch[1] + rows[1] + 0.1 * z[1]))
    for term in terms:
        np.testing.assert_array_equal(term.expert_counts, [batch[2]])


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_cal_aux_loss_on_split_rows(kind):
    probabilities, assignments = np.abs(LOGITS[0, 0]), (LOGITS[1, 0] > 1).astype(np.int32)
    function = jax.value_and_grad(lambda p, a: cal_aux_loss(p, a, None, None, 40, False, 1)[0])
    with jax.set_mesh(make_mesh(kind, kind)):
        value, gradient = jax.jit(function)(*jax.device_put((probabilities, assignments), P("data")))
    assert_close(value, 40 * probabilities.mean(0, np.float64) @ assignments.mean(0))
    assert_close(gradient, np.tile(40 * assignments.mean(0) / 128, (128, 1)))
