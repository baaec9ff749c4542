"""What every kind of config says in the same way about its attention layers."""

from collections.abc import Sequence
from typing import Any

from jaxloss.mfu.readers.fields import Fields, label, uncountable

_GLOBAL = ("global", "full", "full_attention")
_LOCAL = ("local", "sliding", "local_sliding", "sliding_attention")


def count_local(name: str, kinds: Sequence[Any], num_layers: int) -> int:
    """The local layers in `kinds`, the field `name`, which has one kind of attention for each layer."""
    if len(kinds) != num_layers:
        raise ValueError(f"{name} has {len(kinds)} entries for {num_layers} layers")
    labels = [label(kind) for kind in kinds]
    if unknown := set(labels) - {*_GLOBAL, *_LOCAL}:
        raise uncountable(f"there is no formula for this model's {', '.join(sorted(unknown))} layers in {name}")
    return sum(kind in _LOCAL for kind in labels)


def latent_attention(fields: Fields, v_head_dim: int | None = None) -> dict[str, Any]:
    sizes = {name: fields.size(name, minimum=0) for name in ("qk_nope_head_dim", "qk_rope_head_dim")}
    sizes["v_head_dim"] = v_head_dim or fields.size("v_head_dim")
    return sizes | {"kv_lora_rank": fields.size("kv_lora_rank"), "q_lora_rank": fields.optional("q_lora_rank") or 0}


def all_but_every(period: int, num_layers: int) -> int:
    """The layers left when the last of each `period` is taken out."""
    return num_layers - num_layers // period


def is_last_of(period: int, layer: int) -> bool:
    return (layer + 1) % period == 0
