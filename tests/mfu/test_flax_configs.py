import dataclasses
import enum
import types

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import ml_collections
import pytest

from jaxloss.mfu import ModelSpec, compute_flops_per_token, count_flops

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_layers": 6, "num_heads": 4, "mlp_dim": 72}
DENSE = SIZES | {"gated_mlp": True}
MOE = DENSE | {"num_experts": 8, "num_experts_per_tok": 2}
LOCAL, GLOBAL = enum.Enum("AttentionType", "LOCAL_SLIDING GLOBAL")
HEADS = {"num_kv_heads": 2, "head_dim": 16}
GEMMA = {"num_embed": 50, "embed_dim": 32, "hidden_dim": 72, "num_heads": 4, **HEADS}
TUNIX = {
    "vocab_size": 50,
    "embed_dim": 32,
    "hidden_dim": 72,
    "num_heads": 4,
    "num_layers": 6,
    "shd_config": None,
    **HEADS,
}
LM1B = {"vocab_size": 7, "output_vocab_size": 50, "emb_dim": 32, "num_heads": 4, "num_layers": 6, "mlp_dim": 72}
LEVANTER = {"hidden_dim": 32, "intermediate_dim": 72, "num_layers": 6, "num_heads": 4, "attn_backend": None}


def levanter(model, **fields):
    derived = {"model_type": type(f"{model}LMHeadModel", (), {}), "head_dim": None, "actual_head_size": 8}
    return types.SimpleNamespace(**LEVANTER, **derived, **fields, vocab_size=50)


class Transformer(nn.Module):
    vocab_size: int
    d_model: int
    n_layers: int
    n_heads: int
    d_ff: int
    gated_mlp: bool
    n_kv_heads: int = 2
    head_dim: int = 12
    num_experts: int = 0
    top_k: int = 2
    num_shared_experts: int = 0

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocab_size, self.d_model)
        x = embed(tokens)
        for layer in range(self.n_layers):
            q, k, v = (nn.DenseGeneral((n, self.head_dim))(x) for n in (self.n_heads, self.n_kv_heads, self.n_kv_heads))
            x += nn.DenseGeneral(self.d_model, axis=(-2, -1))(jax.nn.dot_product_attention(q, k, v, is_causal=True))
            if self.num_experts:
                x += self.experts(x, layer)
            for _ in range(self.num_shared_experts if self.num_experts else 1):
                x += self.mlp(x, lambda name, x, features: nn.Dense(features)(x))
        return embed.attend(x)

    def mlp(self, x, dense):
        hidden = nn.gelu(dense("in", x, self.d_ff))
        return dense("out", hidden * dense("gate", x, self.d_ff) if self.gated_mlp else hidden, self.d_model)

    def experts(self, x, layer):
        weights, chosen = jax.lax.top_k(nn.softmax(nn.Dense(self.num_experts)(x)), self.top_k)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=self.num_experts)

        def dense(name, rows, features):
            shape = self.num_experts, rows.shape[-1], features
            return jax.lax.ragged_dot(rows, self.param(f"{name}{layer}", nn.initializers.zeros, shape), sizes)

        rows = order // self.top_k
        return jnp.zeros_like(x).at[rows].add(self.mlp(x[rows], dense) * weights.ravel()[order, None])


@pytest.mark.parametrize(
    "model",
    [
        Transformer(50, 32, 2, 4, 72, gated_mlp=False),
        Transformer(50, 32, 2, 4, 72, gated_mlp=True, num_experts=5, num_shared_experts=2),
    ],
)
def test_formula_equals_the_gradient_of_a_real_model(model):
    tokens = jax.ShapeDtypeStruct((11,), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    gradient = jax.grad(lambda params, tokens: nn.logsumexp(model.apply(params, tokens)))
    assert count_flops(gradient, params, tokens) == 11 * compute_flops_per_token(model, 11)


def as_dataclass(fields):
    return dataclasses.make_dataclass("Config", fields, frozen=True)(**fields)


def as_struct(fields):
    return flax.struct.dataclass(type("Config", (), {"__annotations__": dict.fromkeys(fields, int)}))(**fields)


def in_linen_module(fields):
    class Model(nn.Module):
        config: object
        vocab_size: int

    return Model(as_dataclass({k: v for k, v in fields.items() if k != "vocab_size"}), fields["vocab_size"])


def in_nnx_module(fields):
    return types.SimpleNamespace(config=as_dataclass(fields), num_embed=32)  # As Tunix's Llama has: it is the width.


@pytest.mark.parametrize(
    "container",
    [dict, flax.core.FrozenDict, ml_collections.ConfigDict, as_dataclass, as_struct, in_linen_module, in_nnx_module],
)
def test_containers(container):
    incidental = {
        "dropout_rate": 0.1,
        "moe_aux_weight": 0.01,
        "expert_axis": "x",
        "tie_head": True,
        "attention": "flash",
    }
    assert ModelSpec.from_config(container(MOE | incidental)) == ModelSpec(**MOE)
    with pytest.raises(ValueError, match="moe_every=2"):
        ModelSpec.from_config(container(MOE | {"moe_every": 2}))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LM1B | {"qkv_dim": 64}, SIZES | {"gated_mlp": False, "head_dim": 16}),
        (TUNIX | {"num_experts": None, "num_experts_per_tok": None}, DENSE | HEADS),
        (TUNIX | {"num_experts": 8, "num_experts_per_tok": 2}, MOE | HEADS),
        (
            GEMMA | {"attention_types": (LOCAL, GLOBAL) * 3, "sliding_window_size": 8},
            DENSE | HEADS | {"window": 8, "num_local_layers": 3},
        ),
        (
            GEMMA | {"num_layers": 6, "sliding_window_size": 8, "local_base_frequency": 10_000},
            DENSE | HEADS | {"window": 8, "num_local_layers": 5},
        ),
        (
            GEMMA | {"num_layers": 6, "sliding_window_size": 8, "attention_pattern": (LOCAL, LOCAL, GLOBAL)},
            DENSE | HEADS | {"window": 8, "num_local_layers": 4},
        ),
        (GEMMA | {"num_layers": 6, "enable_moe": False, "num_experts": 0, "top_k_experts": 8}, DENSE | HEADS),
        (
            GEMMA
            | {"num_layers": 6, "enable_moe": True, "num_experts": 8, "top_k_experts": 2, "expert_dim": 9}
            | {"moe_dense_hidden_dim": 20, "global_key_size": 32, "k_eq_v_global": True},
            MOE
            | HEADS
            | {"expert_dim": 9, "shared_expert_dim": 20, "global_head_dim": 32, "global_keys_are_values": True},
        ),
        (LEVANTER | {"vocab_size": 50, "gated_mlp": True, "model_type": Transformer}, DENSE),
        (levanter("Llama"), DENSE | {"head_dim": 8}),
        (levanter("Qwen", use_sliding_window=False, sliding_window=8, max_window_layers=4), DENSE | {"head_dim": 8}),
        (levanter("Mistral", sliding_window=8), DENSE | {"head_dim": 8, "window": 8, "num_local_layers": 0}),
        (levanter("Mixtral", n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=0), MOE | {"head_dim": 8}),
        (SIZES | {"activation": "swiglu"}, DENSE),
        (SIZES | {"mlp_activations": ("relu",)}, SIZES | {"gated_mlp": False}),
        (DENSE | {"sliding_window": 8}, DENSE | {"window": 8}),
        (DENSE | {"sliding_window": 8, "use_sliding_window": False}, DENSE),
        (MOE | {"first_k_dense_replace": 2, "top_k": 40}, MOE | {"num_moe_layers": 4}),
        (MOE | {"n_shared_experts": 0, "shared_expert_dim": 9, "shared_expert_gate": True}, MOE),
        (MOE | {"n_shared_experts": 1, "shared_expert_dim": 9}, MOE | {"shared_expert_dim": 9}),
        (MOE | {"n_shared_experts": 2}, MOE | {"shared_expert_dim": 144}),
    ],
)
def test_projects_and_conventions(config, expected):
    assert ModelSpec.from_config(config) == ModelSpec(**expected)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4_text", "qwen2_moe", "gemma3_text", "opt"])
def test_a_saved_spec_reads_back(model_type):
    spec = ModelSpec.from_config({"model_type": model_type})
    assert ModelSpec.from_config(dataclasses.asdict(spec)) == spec


@pytest.mark.parametrize(
    ("config", "message", "stated"),
    [
        (SIZES, "whether the MLP is gated", {"gated_mlp": True}),
        (SIZES | {"activation": nn.silu}, "whether the MLP is gated", {"gated_mlp": True}),
        (DENSE | {"vocab_size": None}, "no vocab_size", {"vocab_size": 50}),
        (DENSE | {"embed_dim": 16}, "hidden_size=32 and embed_dim=16", {"hidden_size": 32}),
        (DENSE | {"hidden_dim": 16}, "hidden_dim=16 could be", {"hidden_size": 32}),
        (DENSE | {"hidden_size": None, "mlp_dim": None, "hidden_dim": 32}, "hidden_dim=32 could be", {"mlp_dim": 72}),
        (DENSE | {"mlp_dim": None, "hidden_dim": 32}, "hidden_dim=32 could be", {"mlp_dim": 72}),
        (DENSE | {"num_experts": 8}, "no num_experts_per_tok", {"num_experts_per_tok": 2}),
        (DENSE | {"attention_types": [LOCAL] * 6}, "no window", {"window": 8}),
        (DENSE | {"qkv_dim": 30}, "qkv_dim=30", {"head_dim": 8}),
        (GEMMA | {"num_layers": 6, "sliding_window_size": 8}, "which layers", {"num_local_layers": 3}),
        (MOE | {"n_shared_experts": 2, "shared_expert_intermediate_size": 9}, "each shared", {"shared_expert_dim": 18}),
        (MOE | {"n_shared_experts": 1, "shared_expert_dim": 0}, "width 0", {"shared_expert_dim": 72}),
    ],
)
def test_an_unsettled_field_shows_how_to_state_it(config, message, stated):
    ((name, value),) = stated.items()
    with pytest.raises(ValueError, match=rf"{message}.*ModelSpec.from_config\(config, {name}=\.\.\.\)"):
        ModelSpec.from_config(config)
    assert getattr(ModelSpec.from_config(config, **stated), name) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_encoder_layers", 6),
        ("mamba_d_state", 16),
        ("kv_groups", 2),
        ("moe_layers", (1, 3)),
        ("moe_fraction", 0.5),
        ("attention_type", "linear"),
        ("use_sliding_attention", False),
        ("per_layer_input_dim", 256),
    ],
)
def test_a_field_that_may_shape_the_model_is_never_passed_over(name, value):
    known = MOE | {"window": 8}
    with pytest.raises(ValueError, match=rf"{name}=.*count_flops"):
        ModelSpec.from_config(known | {name: value})
    assert ModelSpec.from_config(known | {name: value}, **{name: None}) == ModelSpec(**known)


def test_flax_translation_example_is_refused():
    with pytest.raises(ValueError, match="encoder-decoder"):
        ModelSpec.from_config(LM1B | {"qkv_dim": 32, "reverse_translation": False})


def test_a_misspelt_statement_is_an_error():
    with pytest.raises(ValueError, match="stating num_layer would change nothing"):
        ModelSpec.from_config(DENSE, num_layer=2)
