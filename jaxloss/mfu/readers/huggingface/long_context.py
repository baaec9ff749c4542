"""Builders of what replaces full attention: recurrent layers and sparse attention, and the latter's wide residuals."""

import math
from typing import Any

from jaxloss.mfu import layers
from jaxloss.mfu.layers import Layer
from jaxloss.mfu.readers.fields import Fields
from jaxloss.mfu.readers.huggingface import patterns
from jaxloss.mfu.readers.huggingface.sublayers import head_dim, latent_attention

_GLM_HAS_INDEXER = patterns.listed_indexer_or(patterns.glm_has_indexer)
_HY4_HAS_INDEXER = patterns.listed_indexer_or(lambda fields, layer: layer == 0 or layer % 4 == 1)


def gated_delta_net(fields: Fields, layer: int) -> Layer:
    """Only OLMo leaves its sizes to be derived."""
    heads = fields.size("num_attention_heads")
    key_heads = fields.optional("linear_num_key_heads") or heads
    key_dim = fields.optional("linear_key_head_dim") or 3 * fields.size("hidden_size") // (4 * key_heads)
    mixer = layers.GatedDeltaNet(
        num_key_heads=key_heads,
        num_value_heads=fields.optional("linear_num_value_heads") or heads,
        key_head_dim=key_dim,
        value_head_dim=fields.optional("linear_value_head_dim") or 2 * key_dim,
        kernel_size=fields.size("linear_conv_kernel_dim"),
    )
    return (mixer,)


def kimi_delta_attention(fields: Fields, layer: int) -> Layer:
    nested = fields.nested("linear_attn_config")  # The published files' spelling, which takes precedence.
    mixer = layers.KimiDeltaAttention(
        num_heads=nested.optional("num_heads") or fields.size("linear_num_heads"),
        head_dim=nested.optional("head_dim") or fields.size("linear_head_dim"),
        kernel_size=nested.optional("short_conv_kernel_size") or fields.size("linear_conv_kernel_dim"),
    )
    return (mixer,)


def lightning_attention(fields: Fields, layer: int) -> Layer:
    return (layers.LightningAttention(num_heads=fields.size("num_attention_heads"), head_dim=head_dim(fields)),)


def short_conv(fields: Fields, layer: int) -> Layer:
    return (layers.ShortConv(kernel_size=fields.size("conv_L_cache")),)


def _expanded(fields: Fields) -> int:
    return int(fields.factor("mamba_expand") * fields.size("hidden_size"))


def _state(fields: Fields) -> dict[str, int]:
    return {"state_dim": fields.size("mamba_d_state"), "kernel_size": fields.size("mamba_d_conv")}


def mamba(fields: Fields, layer: int) -> Layer:
    is_derived = fields.get("mamba_dt_rank") == "auto"
    rank = math.ceil(fields.size("hidden_size") / 16) if is_derived else fields.size("mamba_dt_rank")
    return (
        layers.Mamba(inner_dim=fields.optional("mamba_d_ssm") or _expanded(fields), dt_rank=rank, **_state(fields)),
    )


def mamba2(fields: Fields, layer: int, inner_dim: int | None = None) -> Layer:
    heads, groups = fields.size("mamba_n_heads"), fields.size("mamba_n_groups")
    inner_dim = inner_dim or fields.optional("mamba_d_ssm") or _expanded(fields)
    return (layers.Mamba2(inner_dim=inner_dim, num_heads=heads, num_groups=groups, **_state(fields)),)


def nemotron_h_mamba(fields: Fields, layer: int) -> Layer:
    return mamba2(fields, layer, fields.size("mamba_n_heads") * fields.size("mamba_head_dim"))


def _indexer(fields: Fields, **sizes: Any) -> layers.Indexer:
    heads, size = fields.size("index_n_heads"), fields.size("index_head_dim")
    return layers.Indexer(num_heads=heads, head_dim=size, q_lora_rank=fields.size("q_lora_rank"), **sizes)


def indexed_attention(fields: Fields, layer: int, has_indexer: bool = True, gate_dim: int = 0, **indexer: Any) -> Layer:
    """A layer without an indexer takes the keys that an earlier layer's selected."""
    top_k = fields.size("index_topk")
    attention = latent_attention(fields, layer, window=top_k, gate_dim=gate_dim)
    return (_indexer(fields, **{"skipped_up_to": top_k} | indexer), *attention) if has_indexer else attention


def glm_indexed_attention(fields: Fields, layer: int) -> Layer:
    return indexed_attention(fields, layer, _GLM_HAS_INDEXER(fields, layer))


def glm_pooled_attention(fields: Fields, layer: int) -> Layer:
    pool, has_indexer = fields.size("index_kpool"), _GLM_HAS_INDEXER(fields, layer)
    sizes = {"tokens_per_key": pool, "key_projections": 2}
    if not fields.flag("index_kpool_always_select_tail"):  # Then even a short document loses keys to the selection.
        sizes["skipped_up_to"] = 0
    return indexed_attention(fields, layer, has_indexer, trained=False, **sizes)


def hy4_attention(fields: Fields, layer: int) -> Layer:
    gate_dim = fields.size("num_attention_heads") * fields.size("v_head_dim")
    return indexed_attention(fields, layer, _HY4_HAS_INDEXER(fields, layer), gate_dim, trained=False)


def compressed_attention(fields: Fields, layer: int, **sizes: Any) -> Layer:
    own = {name: fields.size(name) for name in ("head_dim", "q_lora_rank", "o_groups", "o_lora_rank")}
    heads, window = fields.size("num_attention_heads"), fields.size("sliding_window")
    return (layers.CompressedAttention(num_heads=heads, window=window, **own, **sizes),)


def _compress_rate(fields: Fields, old_key: str, kind: str, default: int) -> int:
    return fields.optional(old_key) or fields.nested("compress_rates").optional(kind) or default


def heavily_compressed_attention(fields: Fields, layer: int) -> Layer:
    rate = _compress_rate(fields, "compress_rate_hca", "heavily_compressed_attention", 128)
    return compressed_attention(fields, layer, tokens_per_key=rate)


def compressed_sparse_attention(fields: Fields, layer: int) -> Layer:
    rate = _compress_rate(fields, "compress_rate_csa", "compressed_sparse_attention", 4)
    attention = compressed_attention(fields, layer, tokens_per_key=rate, top_k=fields.size("index_topk"))
    return _indexer(fields, tokens_per_key=rate, key_projections=4), *attention


def hyper_connections(fields: Fields, layer: int, *, mixes_streams: bool = True) -> Layer:
    """One around the attention, and one around the MLP."""
    return (layers.HyperConnection(num_streams=fields.size("hc_mult"), mixes_streams=mixes_streams),) * 2


def hyper_head(fields: Fields, layer: int) -> Layer:
    return (layers.HyperHead(num_streams=fields.size("hc_mult")),) if layer + 1 == patterns.depth(fields) else ()
