"""The sublayers that MaxText's blocks share, from its config's fields."""

from typing import Any

from jaxloss.mfu import layers
from jaxloss.mfu.readers.attention import latent_attention
from jaxloss.mfu.readers.fields import Fields, uncountable, unsettled

# Of three doublings of global_parameter_scale, the first goes to the heads and MLP and the second to the width.
_DOUBLING_OFFSET = {"num_decoder_layers": 0, "emb_dim": 1}


def resolved_size(fields: Fields, name: str) -> int:
    """A size as MaxText resolves it: `base_<name>`, doubled in turn with the others by `global_parameter_scale`."""
    if name in fields or "emb_dim" in fields:
        return fields.size(name)
    scale = fields.optional("global_parameter_scale") or 1
    if scale.bit_count() != 1:
        raise ValueError(f"global_parameter_scale must be a power of two, got {scale}")
    return fields.size(f"base_{name}") << (scale.bit_length() - 1 + _DOUBLING_OFFSET.get(name, 2)) // 3


def is_gated(fields: Fields) -> bool:
    activations = fields.items("mlp_activations")
    if not activations or len(activations) > 2:
        raise unsettled(
            f"mlp_activations must name one activation, or two for a gate, got {activations}", "mlp_activations=..."
        )
    return len(activations) == 2


def attention(fields: Fields, **sizes: Any) -> layers.Attention:
    heads = {
        "num_heads": resolved_size(fields, "num_query_heads"),
        "num_kv_heads": resolved_size(fields, "num_kv_heads"),
    }
    sizes = heads | {"head_dim": fields.size("head_dim")} | sizes
    return layers.Attention(**sizes)


def sparse_latent_attention(
    fields: Fields, *, has_indexer: bool, trained: bool = True, gate_dim: int = 0
) -> tuple[layers.Sublayer, ...]:
    """With `use_indexer`, a layer that has no indexer takes the keys that an earlier layer's selected."""
    top_k = fields.size("indexer_topk") if fields.flag("use_indexer") else None
    heads = resolved_size(fields, "num_query_heads")
    latent = layers.LatentAttention(num_heads=heads, **latent_attention(fields), window=top_k, gate_dim=gate_dim)
    return (indexer(fields, skipped_up_to=top_k, trained=trained), latent) if top_k and has_indexer else (latent,)


def indexer(fields: Fields, **sizes: Any) -> layers.Indexer:
    heads, head_dim = fields.size("indexer_n_heads"), fields.size("indexer_head_dim")
    return layers.Indexer(num_heads=heads, head_dim=head_dim, q_lora_rank=fields.size("q_lora_rank"), **sizes)


def gated_delta_net(fields: Fields) -> layers.GatedDeltaNet:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    sizes = {name: fields.size(f"gdn_{name}") for name in names}
    return layers.GatedDeltaNet(**sizes, kernel_size=fields.size("gdn_conv_kernel_dim"))


def mlp(fields: Fields, times: int = 1) -> layers.MLP:
    return layers.MLP(dim=times * resolved_size(fields, "mlp_dim"), gated=is_gated(fields))


def experts_or_mlp(
    fields: Fields, is_sparse: bool = True, *, dim: str = "moe_mlp_dim", shared_dim: str | None = None, **sizes: Any
) -> layers.Sublayer:
    """`dim` and `shared_dim` name the sizes that routed and shared experts take."""
    num_experts = fields.optional("num_experts") or 1
    if num_experts == 1 or not is_sparse:
        return mlp(fields)
    if not is_gated(fields):
        raise uncountable("MaxText's experts are always gated, but mlp_activations names one activation")
    shared = (fields.optional("shared_experts") or 0) * resolved_size(fields, shared_dim) if shared_dim else 0
    return layers.Experts(
        num_experts=num_experts,
        num_experts_per_tok=fields.size("num_experts_per_tok"),
        expert_dim=resolved_size(fields, dim),
        gated=True,
        shared_expert_dim=shared,
        **sizes,
    )


def num_streams(fields: Fields) -> int:
    return fields.optional("mhc_expansion_rate") or 1


def hyper_connections(fields: Fields, *, mixes_streams: bool = True) -> tuple[layers.Sublayer, ...]:
    """One around the attention, and one around the MLP."""
    streams = num_streams(fields)
    return (layers.HyperConnection(num_streams=streams, mixes_streams=mixes_streams),) * 2 if streams > 1 else ()


def hyper_head(fields: Fields) -> tuple[layers.Sublayer, ...]:
    return (layers.HyperHead(num_streams=streams),) if (streams := num_streams(fields)) > 1 else ()


def engram(fields: Fields) -> layers.Engram:
    orders = fields.size("engram_max_ngram_size", minimum=2) - 1
    dim = orders * fields.size("engram_num_heads") * fields.size("engram_head_dim")
    return layers.Engram(dim=dim, num_streams=num_streams(fields), kernel_size=fields.size("engram_kernel_size"))
