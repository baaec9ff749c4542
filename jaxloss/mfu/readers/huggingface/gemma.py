"""Builders of Gemma 3n's and Gemma 4's layers, the last of which take their keys and values from earlier ones."""

from jaxloss.mfu import layers
from jaxloss.mfu.layers import Layer
from jaxloss.mfu.readers.fields import Fields, uncountable
from jaxloss.mfu.readers.huggingface import patterns
from jaxloss.mfu.readers.huggingface.sublayers import attention, routed


def _shares_kv(fields: Fields, layer: int) -> bool:
    return layer >= patterns.depth(fields) - (fields.optional("num_kv_shared_layers") or 0)


def gemma4_attention(fields: Fields, layer: int, *, is_global: bool) -> Layer:
    keys_are_values = is_global and fields.flag("attention_k_eq_v")
    sizes = {"kv_projections": 0 if _shares_kv(fields, layer) else 1 if keys_are_values else 2}
    if not is_global:
        sizes["window"] = fields.size("sliding_window")
    if "per_layer_config" in fields:  # As transformers saves it. The published files have the fields below.
        sizes |= _own_heads(fields, layer)
    elif is_global:
        sizes["head_dim"] = fields.size("global_head_dim")
        if keys_are_values and (kv_heads := fields.optional("num_global_key_value_heads")):
            sizes["num_kv_heads"] = kv_heads
    return attention(fields, layer, **sizes)


def _own_heads(fields: Fields, layer: int) -> dict[str, int]:
    """What `per_layer_config` changes in this layer. Its keys are layer indices, padded with zeros in a file."""
    by_layer = fields.nested("per_layer_config")
    own = by_layer.nested(next((index for index in by_layer.config if int(index) == layer), ""))
    known = {"head_dim": "head_dim", "num_key_value_heads": "num_kv_heads"}
    if unknown := own.names() - known.keys():
        raise uncountable(f"there is no formula for a model with {', '.join(sorted(unknown))} in per_layer_config")
    return {known[name]: own.size(name) for name in own.names()}


def gemma4_rest(fields: Fields, layer: int) -> Layer:
    """With experts, its dense MLP is their shared one."""
    is_wide = _shares_kv(fields, layer) and fields.flag("use_double_wide_mlp")
    dim = fields.size("intermediate_size") * (2 if is_wide else 1)
    feed_forward: layers.Sublayer = layers.MLP(dim=dim, gated=True)
    if fields.flag("enable_moe_block"):
        feed_forward = routed(fields, expert_dim=fields.size("moe_intermediate_size"), shared_expert_dim=dim)
    embedding = fields.optional("hidden_size_per_layer_input")
    return (feed_forward, layers.PerLayerEmbedding(dim=embedding)) if embedding else (feed_forward,)


def gemma3n_attention(fields: Fields, layer: int) -> Layer:
    return attention(fields, layer, kv_projections=0 if _shares_kv(fields, layer) else 2)


def gemma3n_rest(fields: Fields, layer: int) -> Layer:
    width, streams, dim = fields.size("hidden_size"), fields.size("altup_num_inputs"), fields.get("intermediate_size")
    if isinstance(dim, list | tuple):
        dim = patterns.per_layer(fields, "intermediate_size", dim)[layer]
    # One matrix makes each further stream before the first layer, and one takes it back after the last.
    ends = (layer == 0) + (layer + 1 == patterns.depth(fields))
    return (
        layers.MLP(dim=dim, gated=True),
        layers.MLP(dim=fields.size("laurel_rank"), gated=False),
        layers.AltUp(num_streams=streams),
        layers.PerLayerEmbedding(dim=fields.size("hidden_size_per_layer_input")),
        *[layers.Projection(inputs=width, outputs=(streams - 1) * width) for _ in range(ends if streams > 1 else 0)],
    )
