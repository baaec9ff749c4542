"""Stacks of unlike layers. torch and MaxText check the sublayers' forward counts; these check the rest."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from jaxloss.mfu import ModelSpec, compute_flops_per_token, count_flops, flops_breakdown
from jaxloss.mfu.layers import MLP, Attention, Experts, GatedDeltaNet, HyperConnection, Indexer, Projection

PLAIN = ModelSpec(vocab_size=10, hidden_size=8, num_layers=2, num_heads=2, mlp_dim=12, gated_mlp=True)
LAYER = Attention(num_heads=2, head_dim=4), MLP(dim=12, gated=True)


def stack(*layers, **fields):
    return ModelSpec(vocab_size=10, hidden_size=8, layers=layers, **fields)


def in_layers(spec, seq_len, **options):
    parts = flops_breakdown(spec, seq_len, **options)
    return parts.total - parts.head


def test_listed_layers_count_like_the_plain_fields():
    spec = stack(LAYER, list(LAYER))
    assert (spec.num_layers, hash(spec)) == (2, hash(stack(LAYER, LAYER)))
    assert flops_breakdown(spec, 7, causal=True) == flops_breakdown(PLAIN, 7, causal=True)


def test_a_prediction_layer_adds_a_projection_and_the_head():
    spec, deeper = dataclasses.replace(PLAIN, mtp_layers=[LAYER]), dataclasses.replace(PLAIN, num_layers=3)
    assert compute_flops_per_token(spec, 7) == compute_flops_per_token(deeper, 7) + 6 * (16 * 8 + 8 * 10)
    assert ModelSpec.from_config(dataclasses.asdict(spec)) == spec


def test_a_plain_decoder_of_any_depth_is_counted_at_once():
    deep = dataclasses.replace(PLAIN, num_layers=2 * 10**9)
    assert in_layers(deep, 7) == 10**9 * in_layers(PLAIN, 7)


@pytest.mark.parametrize("frozen", [False, True])
def test_hyper_connection_equals_the_gradient_of_a_real_one(frozen):
    def connect(weights, streams):
        read, write, mix = jnp.split(streams.reshape(7, 24) @ weights, [3, 6], axis=-1)
        branch = jnp.tanh(jnp.einsum("tk,tkd->td", read, streams))
        mixed = jnp.einsum("tkm,tkd->tmd", mix.reshape(7, 3, 3), streams)
        return jnp.tanh(write[..., None] * branch[:, None] + mixed).sum()

    gradient = jax.grad(connect, argnums=1 if frozen else (0, 1))
    measured = count_flops(gradient, jnp.ones((24, 15)), jnp.ones((7, 3, 8)))
    assert 7 * in_layers(stack([HyperConnection(num_streams=3)]), 7, frozen=frozen) == measured


def test_a_recurrence_costs_the_same_at_any_length_and_with_frozen_weights():
    spec = stack([GatedDeltaNet(num_key_heads=1, num_value_heads=2, key_head_dim=3, value_head_dim=5, kernel_size=4)])
    for seq_len, options in (1, {}), (999, {"causal": True}), (7, {"frozen": True}):
        assert flops_breakdown(spec, seq_len, **options).attention_scores == 6 * 4 * (2 * 3 * 5)


def test_an_indexer_runs_only_on_long_documents_and_only_forward_unless_trained():
    indexer = Indexer(num_heads=2, head_dim=3, q_lora_rank=5, skipped_up_to=6)
    forward = 2 * (5 * 2 * 3 + 8 * (3 + 2) + 7 * (2 * 3 + 2))
    assert (in_layers(stack([indexer]), 6), in_layers(stack([indexer]), 7)) == (0, 3 * forward)
    assert in_layers(stack([indexer]), 7, frozen=True) == forward
    assert in_layers(stack([dataclasses.replace(indexer, trained=False)]), 7) == forward


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stack(LAYER, num_heads=2), "num_heads=2 would be ignored"),
        (lambda: stack(LAYER, num_layers=3), "there are 1 layers"),
        (lambda: stack(*LAYER), "each a list or tuple"),
        (lambda: stack([{"kind": "Hyena"}]), "kind must be one of"),
        (lambda: ModelSpec(vocab_size=10, hidden_size=8, num_layers=1, num_heads=2), "mlp_dim and gated_mlp must be"),
        (lambda: Projection(inputs=0, outputs=1), "inputs must be"),
        (lambda: Attention(num_heads=4, head_dim=2, num_kv_heads=3), "does not divide"),
        (lambda: Attention(num_heads=4, head_dim=2, kv_projections=3), "kv_projections must be"),
        (lambda: Attention(num_heads=4, head_dim=2, chunked=True), "needs window"),
        (lambda: Experts(num_experts=2, num_experts_per_tok=3, expert_dim=4, gated=True), "exceeds num_experts"),
    ],
)
def test_inconsistent_stacks(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
