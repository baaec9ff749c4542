"""Between `ModelSpec`'s two forms: the fields of a plain decoder, and sublayers."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxloss.mfu.layers import MLP, Attention, Experts, LatentAttention, Layer, Sublayer

_LATENT_SIZES = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_EXPERT_SIZES = ("num_experts", "num_experts_per_tok", "expert_dim", "shared_expert_dim", "shared_expert_gate")


def count_sublayers(layers: Sequence[Layer]) -> collections.Counter[Sublayer]:
    return collections.Counter(itertools.chain.from_iterable(layers))


def plain_sublayers(fields: Mapping[str, Any]) -> collections.Counter[Sublayer]:
    """How many of each sublayer a plain decoder has. `fields` are `ModelSpec`'s."""
    layers, counts = fields["num_layers"], collections.Counter[Sublayer]()
    local = _layers_with(fields, "window", "num_local_layers")
    sparse = _layers_with(fields, "num_experts", "num_moe_layers")
    if local:
        counts[_attention(fields, is_local=True)] = local
    if layers > local:
        counts[_attention(fields, is_local=False)] = layers - local
    if sparse:
        sizes = {name: fields[name] for name in _EXPERT_SIZES if fields[name]}
        counts[Experts(**{"expert_dim": fields["mlp_dim"]} | sizes, gated=fields["gated_mlp"])] = sparse
    if layers > sparse:
        counts[MLP(dim=fields["mlp_dim"], gated=fields["gated_mlp"])] = layers - sparse
    return counts


def plainest_fields(layers: Sequence[Layer], hidden_size: int, nominal: Mapping[str, Any]) -> dict[str, Any]:
    """`ModelSpec`'s fields for `layers`: those of a plain decoder, if they can say the same.

    `nominal` has the config's own `num_heads`, `mlp_dim` and `gated_mlp`, which a plain decoder needs even if no layer
    uses them.
    """
    counts = count_sublayers(layers)
    fields = {"hidden_size": hidden_size, "num_layers": len(layers), **nominal}
    # Local attention comes first, so that global attention states only how it differs.
    for sublayer, count in sorted(counts.items(), key=lambda item: not getattr(item[0], "window", None)):
        fields |= _own_fields(sublayer, count, fields)
    is_complete = all(fields.get(name) is not None for name in ("num_heads", "mlp_dim", "gated_mlp"))
    is_plain = all(isinstance(sublayer, Attention | LatentAttention | MLP | Experts) for sublayer in counts)
    if is_complete and is_plain and plain_sublayers(collections.defaultdict(lambda: None, fields)) == counts:
        return fields
    return {"hidden_size": hidden_size, "layers": layers}


def _layers_with(fields: Mapping[str, Any], feature: str, count: str) -> int:
    if not fields[feature]:
        return 0
    return fields["num_layers"] if fields[count] is None else fields[count]


def _attention(fields: Mapping[str, Any], is_local: bool) -> Sublayer:
    sizes = {"num_heads": fields["num_heads"]}
    if is_local:
        sizes |= {"window": fields["window"], "chunked": fields["chunked"]}
    if fields["kv_lora_rank"]:
        return LatentAttention(**sizes, **{name: fields[name] for name in _LATENT_SIZES})
    head_dim, kv_heads = fields["head_dim"] or fields["hidden_size"] // fields["num_heads"], fields["num_kv_heads"]
    if is_local:
        return Attention(**sizes, head_dim=head_dim, num_kv_heads=kv_heads)
    return Attention(
        **sizes,
        head_dim=fields["global_head_dim"] or head_dim,
        num_kv_heads=fields["global_num_kv_heads"] or kv_heads,
        kv_projections=1 if fields["global_keys_are_values"] else 2,
    )


def _own_fields(sublayer: Sublayer, count: int, known: Mapping[str, Any]) -> dict[str, Any]:
    """The plain fields that come nearest to `count` of this sublayer."""
    sizes = vars(sublayer)
    window = {}
    if sizes.get("window"):
        window = {"window": sizes["window"], "chunked": sizes.get("chunked"), "num_local_layers": count}
    match sublayer:
        case MLP():
            return {"mlp_dim": sublayer.dim, "gated_mlp": sublayer.gated}
        case Experts():
            needed = {"mlp_dim": known.get("mlp_dim") or sublayer.expert_dim, "gated_mlp": sublayer.gated}
            return {name: sizes[name] for name in _EXPERT_SIZES} | needed | {"num_moe_layers": count}
        case LatentAttention():
            return {name: sizes[name] for name in ("num_heads", *_LATENT_SIZES)} | window
        case Attention():
            heads = {name: sizes[name] for name in ("head_dim", "num_kv_heads")}
            if window:
                return heads | window
            if "head_dim" in known:
                heads = {f"global_{name}": size for name, size in heads.items() if size != known[name]}
            return heads | {"global_keys_are_values": sublayer.kv_projections == 1}
    return {}
