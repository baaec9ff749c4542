"""What the fused heads hold and send on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from lm import textbook
from lm.test_heads import inputs
from routes import lowered_as
from support import assert_close, in_float64, instructions, make_mesh, place, slow

import jaxloss

LOSSES = {
    "loss": lambda head, y, **options: jaxloss.linear_cross_entropy(*head[:2], y, bias=head[2], **options).compute(),
    "log-probabilities": lambda head, y, **options: (
        -jaxloss.token_log_probs(*head[:2], y, bias=head[2], **options).sum() / (y >= 0).sum(dtype=float)
    ),
}
exact = jax.value_and_grad(lambda head, labels: textbook.cross_entropy(head, labels, 1.0)[0])


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("tokens", "classes", "reduced"),
    [
        (P("data"), "model", {"data"}),
        slow(P("data", "model"), None, {"data"}),
        slow(P("data"), None, {"data", "model"}),
        slow(P(), None, {"data"}),
    ],
    ids=["the batch's axis", "one of two", "one too many", "whole tokens"],
)
def test_reduced_parameters(name, tokens, classes, reduced):
    mesh = make_mesh(AxisType.Explicit, data=2, model=2)
    head, labels, _ = inputs(tokens=(4, 6))
    specs = tokens, P(None, classes), P(classes)

    def twice(head, labels):
        typed = (
            head[0],
            *(jax.reshard(x, spec.update(reduced=reduced)) for x, spec in zip(head[1:], specs[1:], strict=True)),
        )

        def add(total, _):
            return jax.tree.map(jnp.add, total, jax.value_and_grad(LOSSES[name])(typed, labels)), None

        value, gradients = jax.lax.scan(add, jax.value_and_grad(LOSSES[name])(typed, labels), length=3)[0]
        assert jax.typeof(gradients[1]).sharding.spec.unreduced == reduced
        return value / 4, tuple(jax.reshard(x, spec) / 4 for x, spec in zip(gradients, specs, strict=True))

    with jax.set_mesh(mesh):
        args = place((head, labels), mesh, (specs, tokens))
        compiled = jax.jit(twice).lower(*args).compile()
    assert_close(compiled(*args), in_float64(exact, head, labels))
    if classes:  # the matrix's gradient is reduced once, after the loop
        assert [looped for size, looped in instructions(compiled, "all-reduce") if size >= head[1].size // 2] == [False]


def of(mesh, shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize(("data", "labels_per_token"), [slow(2, 1), (2, 64), slow(1, 1)])
def test_the_block_route_saves_as_much_memory_by_a_split_vocabulary(data, labels_per_token):
    mesh, options = make_mesh(data=data, model=4), {"vocab_axis_name": "model"} if data == 1 else {}
    batch = of(mesh, (16, 1024, 1024), jnp.bfloat16, "data"), of(mesh, (16, 1024, labels_per_token), jnp.int32, "data")
    types = of(mesh, (1024, 2**18), jnp.bfloat16, None, "model"), batch

    @jaxloss.value_and_grad
    def step(kernel, batch):
        return jaxloss.masked_mean(jaxloss.token_log_probs(batch[0], kernel, batch[1], **options))

    def memory(function):
        return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes

    partly_manual = jax.shard_map(step, axis_names={"data"}, in_specs=(P(), P("data")), out_specs=P())
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(step))(*types)
        routes = [exported.call, partly_manual] if data > 1 else [exported.call]
        assert max(map(memory, routes)) <= 1.5 * memory(step)


@pytest.mark.slow
@pytest.mark.parametrize("manual", [{"data"}, None], ids=["partly manual", "tpu"])
def test_several_labels_and_top_classes_on_the_block_route(manual):
    mesh, (head, labels, _) = make_mesh(data=2, model=4), inputs(tokens=(8, 4), vocab=2048)
    labels = np.stack([labels, np.where(labels < 0, labels, 2047 - labels)], -1)

    def run(head, labels):
        found = jaxloss.token_statistics(*head[:2], labels, bias=head[2], top_k=2, chunk_size=2)
        return jaxloss.masked_sum(found.log_probs).compute(), found.top_ids

    if manual:
        rows = ((P("data"), P(), P()), P("data"))
        run = jax.shard_map(run, axis_names=manual, in_specs=rows, out_specs=(P(), P("data")))
    args = place((head, labels), mesh, ((P("data"), P(None, "model"), P("model")), P("data")))
    with jax.set_mesh(mesh), lowered_as("other"):
        (value, ids), gradients = jax.jit(jax.value_and_grad(run, has_aux=True))(*args)
    reference = jax.value_and_grad(lambda *args: textbook.statistics(*args)[0].sum())
    assert_close((value, gradients), in_float64(reference, head, labels))
    likeliest = np.argsort(-(head[0].astype(float) @ head[1] + head[2]))[..., :2]
    np.testing.assert_array_equal(ids, np.where(labels < 0, -100, likeliest))
