import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxloss.mfu import ModelSpec, adjusted_mfu, compute_flops_per_token, count_flops, flops_breakdown

SIZES = {"vocab_size": 10, "hidden_size": 8, "num_layers": 1, "num_heads": 2, "mlp_dim": 12, "gated_mlp": True}
SPEC = ModelSpec(**SIZES)
LATENT = {"kv_lora_rank": 3, "qk_nope_head_dim": 5, "qk_rope_head_dim": 2, "v_head_dim": 4}


def area(visible):
    """Keys per query under a causal mask, whose edges are diagonals that cut their cells in half."""
    return np.trapezoid(np.concatenate([[0], np.tril(visible).sum(axis=1)])) / len(visible)


@pytest.mark.parametrize(("latent", "per_key"), [({}, 2 * (4 + 4)), (LATENT, 2 * (7 + 4))])
@pytest.mark.parametrize("window", [None, 1, 5, 12, 100])
def test_causal_scores_are_the_area_under_the_mask(window, latent, per_key):
    query, key = np.indices((12, 12))
    spec = ModelSpec(**SIZES, **latent, window=window)
    causal, full = flops_breakdown(spec, 12, causal=True), flops_breakdown(spec, 12)
    assert causal.attention_scores == round(6 * per_key * area(query - key < (window or 12)))
    assert full.attention_scores == 6 * per_key * min(window or 12, 12)
    assert dataclasses.replace(causal, attention_scores=full.attention_scores) == full
    assert adjusted_mfu(40, spec, 12) == pytest.approx(40 * causal.total / full.total, rel=1e-12)


@pytest.mark.parametrize("chunk", [4, 5, 100])
def test_chunks_are_blocks_on_the_diagonal(chunk):
    query, key = np.indices((12, 12))
    keys = (query // chunk == key // chunk).sum() / 12
    spec = ModelSpec(**SIZES, window=chunk, chunked=True)
    assert flops_breakdown(spec, 12).attention_scores == round(6 * 16 * keys)
    assert flops_breakdown(spec, 12, causal=True).attention_scores == round(3 * 16 * keys)


def test_global_layers_with_their_own_heads_equal_a_real_layer():
    def layer(x):
        q, kv = (x @ jnp.ones((8, 2 * 6))).reshape(-1, 2, 6), (x @ jnp.ones((8, 6)))[:, None]
        return jax.nn.dot_product_attention(q, kv, kv).reshape(-1, 12) @ jnp.ones((12, 8))

    parts = flops_breakdown(
        ModelSpec(**SIZES, global_head_dim=6, global_num_kv_heads=1, global_keys_are_values=True), 7
    )
    assert 7 * (parts.attention_projections + parts.attention_scores) == 3 * count_flops(layer, jnp.ones((7, 8)))


def test_breakdown_of_mixtral_matches_its_weights():
    parts = flops_breakdown({"model_type": "mixtral"}, 4096)
    assert parts.attention_projections == 6 * 32 * 4096 * (4096 + 1024 + 1024 + 4096)
    assert parts.experts == 6 * 32 * (4096 * 8 + 2 * 3 * 4096 * 14336)
    assert (parts.mlp, parts.head, parts.total) == (0, 6 * 4096 * 32000, 82_933_972_992)


def test_narrow_integers_do_not_overflow():
    sizes = SIZES | {"hidden_size": 16384, "mlp_dim": 53248, "num_layers": 126}
    narrow = {name: np.int32(size) for name, size in sizes.items()}
    flops = compute_flops_per_token(ModelSpec(**narrow), jnp.int32(131072), causal=True)
    assert type(flops) is int
    assert flops == compute_flops_per_token(ModelSpec(**sizes), 131072, causal=True) > 2**32


@pytest.mark.parametrize("seq_len", [0, -1, 2.5, True, "8", None, [8], np.ones(2), float("nan")])
def test_bad_seq_len(seq_len):
    with pytest.raises((TypeError, ValueError), match="seq_len"):
        compute_flops_per_token(SPEC, seq_len)


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="seq_len is traced"):
        jax.jit(lambda seq_len: compute_flops_per_token(SPEC, seq_len))(8)
    with pytest.raises(TypeError, match="config must be"):
        compute_flops_per_token(8, SPEC)
    with pytest.raises(TypeError, match="causal"):
        compute_flops_per_token(SPEC, 8, causal="false")
    with pytest.raises(ValueError, match="mfu"):
        adjusted_mfu(-1, SPEC, 8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be"),
        ({"vocab_size": None}, "vocab_size must be"),
        ({"gated_mlp": "no"}, "gated_mlp must be"),
        ({"num_heads": 3}, "give head_dim"),
        ({"num_experts": 4}, "needs num_experts_per_tok"),
        ({"num_experts_per_tok": 2}, "needs num_experts"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "exceeds num_experts"),
        ({"num_local_layers": 1}, "needs window"),
        ({"window": 4, "num_local_layers": 2}, "exceeds num_layers"),
        ({"kv_lora_rank": 4}, "needs qk_nope_head_dim"),
    ],
)
def test_inconsistent_specs(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ModelSpec(**SIZES | fields)
