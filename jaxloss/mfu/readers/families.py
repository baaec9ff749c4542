"""The builders of sublayers that only one family of models has. They are called like those of `builders.py`."""

import math

from jaxloss.mfu import layers
from jaxloss.mfu.layers import Layer
from jaxloss.mfu.readers import builders
from jaxloss.mfu.readers.fields import Fields


def falcon_attention(fields: Fields, layer: int) -> Layer:
    """Only the newer architecture reads `num_kv_heads`."""
    kv_heads = 1 if fields.flag("multi_query") else "num_attention_heads"
    return builders.attention(fields, layer, num_kv_heads=None if fields.flag("new_decoder_architecture") else kv_heads)


def laguna_attention(fields: Fields, layer: int) -> Layer:
    gate: builders.Gate = "head" if fields.get("gating") in (True, "per-head") else "channel"
    return builders.attention(fields, layer, gate, num_heads="num_attention_heads_per_layer")


def mimo_local_attention(fields: Fields, layer: int) -> Layer:
    earlier_keys = fields.optional("sliding_window_size")
    return builders.attention(
        fields,
        layer,
        num_heads="swa_num_attention_heads",
        num_kv_heads=fields.optional("swa_num_key_value_heads") or 2 * fields.size("num_key_value_heads"),
        head_dim="swa_head_dim",
        v_head_dim=fields.optional("swa_v_head_dim") or fields.size("v_head_dim"),
        window=fields.size("sliding_window") if earlier_keys is None else earlier_keys + 1,
    )


def minimax_sparse_attention(fields: Fields, layer: int) -> Layer:
    keys = fields.size("index_topk_blocks") * fields.size("index_block_size")
    selection = builders.indexer(fields, layer, "hidden_size", skipped_up_to=keys, weighs_heads=False)
    return (*selection, *builders.attention(fields, layer, window=keys))


def kimi_attention_residuals(fields: Fields, layer: int) -> Layer:
    """Before the attention, before the MLP and before the head. The first layer of each block keeps one more state."""
    block = fields.size("attn_res_block_size")
    kept = [math.ceil(layer / block), *[layer // block + 1] * (2 if layer + 1 == fields.depth() else 1)]
    return [layers.AttentionResidual(num_states=states + 1) for states in kept if states]


def _shares_kv(fields: Fields, layer: int) -> bool:
    return layer >= fields.depth() - (fields.optional("num_kv_shared_layers") or 0)


def gemma_attention(fields: Fields, layer: int, **options: builders.Option) -> Layer:
    """The last layers take their keys and values from earlier ones."""
    shared = {"kv_projections": 0} if _shares_kv(fields, layer) else {}
    return builders.attention(fields, layer, None, **options | shared)


def gemma4_global_attention(fields: Fields, layer: int, always_own_kv_heads: bool = False) -> Layer:
    keys_are_values = fields.flag("attention_k_eq_v")
    sizes: dict[str, builders.Option] = {"kv_projections": 1 if keys_are_values else 2}
    if "per_layer_config" not in fields:  # Which is how transformers saves the two fields that published files have.
        sizes["head_dim"] = "global_head_dim"
        sizes["num_kv_heads"] = "num_global_key_value_heads" if keys_are_values or always_own_kv_heads else None
    return gemma_attention(fields, layer, **sizes)


def gemma4_mlp(fields: Fields, layer: int) -> Layer:
    """With experts, the dense MLP is their shared one."""
    is_wide = _shares_kv(fields, layer) and fields.flag("use_double_wide_mlp")
    dim = fields.size("intermediate_size") * (2 if is_wide else 1)
    if fields.flag("enable_moe_block"):
        return builders.experts(fields, layer, shared_dim=dim)
    return (layers.MLP(dim=dim, gated=True),)


def gemma3n_streams(fields: Fields, layer: int) -> Layer:
    """One matrix makes each further stream before the first layer, and one takes it back after the last."""
    width, streams = fields.size("hidden_size"), fields.size("altup_num_inputs")
    ends = (layer == 0) + (layer + 1 == fields.depth()) if streams > 1 else 0
    ends_matrices = [layers.Projection(inputs=width, outputs=(streams - 1) * width) for _ in range(ends)]
    return (layers.AltUp(num_streams=streams), *ends_matrices)


def lfm2_mlp(fields: Fields, layer: int) -> Layer:
    dim = fields.size("intermediate_size")
    if fields.flag("block_auto_adjust_ff_dim"):
        dim = 2 * dim // 3
        if fields.get("block_ffn_dim_multiplier") is not None:
            dim = int(fields.factor("block_ffn_dim_multiplier") * dim)
            dim += -dim % fields.size("block_multiple_of")
    return (layers.MLP(dim=dim, gated=True),)


def qwen3_custom_layer(fields: Fields, layer: int) -> Layer:
    """Attention writes a narrow latent, the experts work on that, and a last matrix widens it again."""
    latent, width = fields.size("attention_output_dim", "moe_expert_input_dim"), fields.size("hidden_size")
    fields.size("num_local_experts", minimum=2)
    return (
        *builders.attention(fields, layer, output_dim=latent),
        *builders.experts(fields, layer, expert_input_dim=latent, router_input_dim=latent),
        *([layers.Projection(inputs=latent, outputs=width)] if latent != width else []),
    )


def engram(fields: Fields, layer: int) -> Layer:
    orders = fields.size("engram_max_ngram_size", minimum=2) - 1
    dim, streams = orders * fields.size("engram_num_heads") * fields.size("engram_head_dim"), fields.optional("hc_mult")
    return (layers.Engram(dim=dim, num_streams=streams or 1, kernel_size=fields.size("engram_kernel_size")),)
