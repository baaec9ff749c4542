"""Builders of attention, MLPs and experts. Each takes a Hugging Face config and a layer's index."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxloss.mfu import layers
from jaxloss.mfu.layers import Layer
from jaxloss.mfu.readers import attention as common
from jaxloss.mfu.readers.fields import Fields
from jaxloss.mfu.readers.huggingface import patterns

Builder = Callable[[Fields, int], Layer]


def nothing(fields: Fields, layer: int) -> Layer:
    return ()


def together(*builders: Builder) -> Builder:
    return lambda fields, layer: [sublayer for build in builders for sublayer in build(fields, layer)]


def head_dim(fields: Fields) -> int:
    return fields.optional("head_dim") or fields.size("hidden_size") // fields.size("num_attention_heads")


def attention(fields: Fields, layer: int, **sizes: Any) -> Layer:
    heads = {"num_heads": fields.size("num_attention_heads"), "num_kv_heads": fields.optional("num_key_value_heads")}
    sizes = heads | {"head_dim": head_dim(fields)} | sizes
    return (layers.Attention(**sizes),)


def windowed(build: Builder, key: str = "sliding_window", *, chunked: bool = False) -> Builder:
    def build_local(fields: Fields, layer: int) -> Layer:
        window: dict[str, Any] = {"window": fields.size(key), "chunked": chunked}
        return [dataclasses.replace(sublayer, **window) for sublayer in build(fields, layer)]

    return build_local


def optionally_windowed_attention(fields: Fields, layer: int) -> Layer:
    return attention(fields, layer, window=fields.optional("sliding_window") or None)


def gated_attention(fields: Fields, layer: int) -> Layer:
    return attention(fields, layer, gate_dim=fields.size("num_attention_heads") * head_dim(fields))


def multi_query_attention(fields: Fields, layer: int) -> Layer:
    return attention(fields, layer, num_kv_heads=1 if fields.flag("multi_query") else None)


def falcon_attention(fields: Fields, layer: int) -> Layer:
    """Only its newer architecture reads `num_kv_heads`."""
    return (attention if fields.flag("new_decoder_architecture") else multi_query_attention)(fields, layer)


def laguna_attention(fields: Fields, layer: int) -> Layer:
    listed = fields.items("num_attention_heads_per_layer")
    heads = fields.size("num_attention_heads")
    if listed is not None:
        heads = patterns.per_layer(fields, "num_attention_heads_per_layer", listed)[layer]
    gate_dim = heads if fields.get("gating") in (True, "per-head") else heads * head_dim(fields)
    return attention(fields, layer, num_heads=heads, gate_dim=gate_dim)


def mimo_attention(fields: Fields, layer: int) -> Layer:
    return attention(fields, layer, v_head_dim=fields.size("v_head_dim"))


def mimo_local_attention(fields: Fields, layer: int) -> Layer:
    earlier_keys = fields.optional("sliding_window_size")
    window = fields.size("sliding_window") if earlier_keys is None else earlier_keys + 1
    kv_heads = 2 * fields.size("num_key_value_heads")
    return attention(fields, layer, v_head_dim=fields.size("v_head_dim"), num_kv_heads=kv_heads, window=window)


def latent_attention(fields: Fields, layer: int, v_head_dim: int | None = None, **sizes: Any) -> Layer:
    heads = fields.size("num_attention_heads")
    return (layers.LatentAttention(num_heads=heads, **common.latent_attention(fields, v_head_dim), **sizes),)


def minicpm3_attention(fields: Fields, layer: int) -> Layer:
    derived = fields.size("hidden_size") // fields.size("num_attention_heads")
    return latent_attention(fields, layer, fields.optional("v_head_dim") or derived)


def gated_mlp(fields: Fields, layer: int, key: str = "intermediate_size") -> Layer:
    return (layers.MLP(dim=fields.size(key), gated=True),)


def ungated_mlp(fields: Fields, layer: int) -> Layer:
    if fields.defaults["intermediate_size"] is None:
        return (layers.MLP(dim=fields.optional("intermediate_size") or 4 * fields.size("hidden_size"), gated=False),)
    return (layers.MLP(dim=fields.size("intermediate_size"), gated=False),)


def lfm2_mlp(fields: Fields, layer: int) -> Layer:
    dim = fields.optional("block_ff_dim") or fields.size("intermediate_size")
    if fields.flag("block_auto_adjust_ff_dim"):
        dim = 2 * dim // 3
        if fields.get("block_ffn_dim_multiplier") is not None:
            dim = int(fields.factor("block_ffn_dim_multiplier") * dim)
            dim += -dim % fields.size("block_multiple_of")
    return (layers.MLP(dim=dim, gated=True),)


def experts(
    fields: Fields,
    layer: int,
    *,
    dim: str = "intermediate_size",
    is_sparse: patterns.LayerTest = patterns.always,
    shared_count: Sequence[str] = (),
    shared_dim: Sequence[str] = (),
    always_shared: int = 0,
    shared_gate: bool = False,
    dense: Builder = gated_mlp,
) -> Layer:
    """Experts in a sparse layer, and `dense` in any other.

    `dim` is the key for a routed expert's width. `shared_count` has the key for the number of shared experts, each as
    wide as a routed one, or `shared_dim` has the key for their summed width.
    """
    if not (is_sparse(fields, layer) and fields.size("num_local_experts", minimum=0)):
        return dense(fields, layer)
    width, count = fields.size(dim), always_shared + (fields.optional(*shared_count) or 0)
    shared = fields.optional(*shared_dim) or count * width
    return (routed(fields, expert_dim=width, shared_expert_dim=shared, shared_expert_gate=shared_gate),)


def routed(fields: Fields, *, gated: bool = True, **sizes: Any) -> layers.Experts:
    count, active = fields.size("num_local_experts"), fields.size("num_experts_per_tok")
    return layers.Experts(num_experts=count, num_experts_per_tok=active, gated=gated, **sizes)


def hunyuan_experts(fields: Fields, layer: int) -> Layer:
    """Its number of active experts may be a list, with an entry for each layer."""
    active, dim = fields.get("num_experts_per_tok"), fields.size("intermediate_size")
    if isinstance(active, list | tuple):
        active = patterns.per_layer(fields, "moe_topk", active)[layer]
    count = fields.size("num_local_experts")
    return (
        layers.Experts(
            num_experts=count, num_experts_per_tok=active, expert_dim=dim, gated=True, shared_expert_dim=dim
        ),
    )


def cohere2_moe_mlp(fields: Fields, layer: int) -> Layer:
    own = "prefix_dense_intermediate_size"
    return gated_mlp(fields, layer, own if fields.optional(own) else "intermediate_size")


def nemotron_h_experts(fields: Fields, layer: int) -> Layer:
    """The routed experts may work on a narrow latent. The router and the shared expert do not."""
    width, latent = fields.size("hidden_size"), fields.optional("moe_latent_size")
    dim, shared = fields.size("moe_intermediate_size"), fields.size("moe_shared_expert_intermediate_size")
    mixture = routed(fields, gated=False, expert_dim=dim, shared_expert_dim=shared, expert_input_dim=latent)
    if latent is None:
        return (mixture,)
    return layers.Projection(inputs=width, outputs=latent), mixture, layers.Projection(inputs=latent, outputs=width)
