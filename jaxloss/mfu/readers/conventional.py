"""Flax's examples, DeepMind's gemma, Tunix, and any config or module with conventional field names."""

import itertools
import re

from jaxloss.mfu.readers.builders import latent_sizes
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.readers.sections import CONVENTIONS, NAMES_OF, entries, is_section
from jaxloss.mfu.readers.unread import refuse_unread
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.tables import Table

_GLOBAL = ("global", "full", "full_attention")
_LOCAL = ("local", "sliding", "local_sliding", "sliding_attention")


def read(fields: Fields) -> ModelSpec:
    fields.spellings, project = NAMES_OF, _project(fields)
    # Gemma 3n and the small Gemma 4s, encoder-decoders, and a Levanter router that runs every expert.
    fields.refuse(dict.fromkeys(CONVENTIONS["uncountable"]))
    # Flax's wmt example has the model config of lm1b. Only its module and its training config give it away.
    if "encode" in fields or "reverse_translation" in fields:
        raise uncountable("there is no formula for an encoder-decoder model")

    hidden_size, mlp_dim = _widths(fields, project)
    num_layers, num_heads = _num_layers(fields), fields.size("num_heads")
    optional = "num_kv_heads", "global_num_kv_heads", "global_head_dim", "projected_embedding_dim"
    sizes: Table = {
        "vocab_size": _vocab_size(fields),
        "head_dim": _head_dim(fields, num_heads),
        **_window(fields, project, num_layers),
        **_experts(fields, num_layers, mlp_dim),
        **(latent_sizes(fields) if fields.optional("kv_lora_rank") else {}),
        **{name: fields.optional(name) or None for name in optional},
        "global_keys_are_values": bool(fields.flag("global_keys_are_values")),
        "gated_mlp": _gated_mlp(fields, project),
    }
    spec = ModelSpec(hidden_size=hidden_size, num_layers=num_layers, num_heads=num_heads, mlp_dim=mlp_dim, **sizes)
    refuse_unread(fields, spec, strict=True)
    return spec


def _project(fields: Fields) -> Table:
    """What a known project's code settles: `gated_mlp`, and the `global_period` of layers that ignore the window."""
    for name, project in CONVENTIONS["projects"].items():
        if all(field in fields for field in project["fields"]):
            # A Levanter config names its model's class, or in YAML its type.
            model = label(fields.get("model_type") or fields.get("type")) if name.startswith("Levanter") else None
            return CONVENTIONS["levanter_models"].get(model, project)
    return {}


def _widths(fields: Fields, project: Table) -> tuple[int, int]:
    """`hidden_dim` is the model's width in Levanter and the MLP's in Gemma: it is whichever has no other name."""
    width, mlp_dim, either = fields.optional("hidden_size"), fields.optional("mlp_dim"), fields.optional("hidden_dim")
    if not either:
        return fields.size("hidden_size"), fields.size("mlp_dim")
    if width and mlp_dim:
        is_settled = either in (width, mlp_dim) or bool(fields.stated.keys() & {"hidden_size", "mlp_dim"})
    else:
        # If it equals the one other size, it may be only a second name for that.
        is_settled = bool(width or mlp_dim) and (bool(project) or either not in (width, mlp_dim))
    if not is_settled:
        reason = f"hidden_dim={either} could be the model's width (hidden_size) or the MLP's (mlp_dim)"
        raise unsettled(reason, "hidden_size=..." if mlp_dim else "mlp_dim=...")
    return width or either, mlp_dim or either


def _vocab_size(fields: Fields) -> int:
    if "vocab_size" not in fields.stated and (outputs := fields.optional("output_vocab_size")):
        fields.consulted.add("vocab_size")  # Which is then that of the inputs.
        return outputs
    return fields.size("vocab_size")


def _num_layers(fields: Fields) -> int:
    # In gemma it is a property, which dataclasses.asdict leaves out.
    if fields.get("num_layers") is None and (kinds := fields.items("attention_types")):
        return len(kinds)
    return fields.depth("num_layers")


def _head_dim(fields: Fields, num_heads: int) -> int | None:
    head_dim, all_heads = fields.optional("head_dim"), fields.optional("qkv_dim", "qkv_features")
    if not all_heads or "head_dim" in fields.stated:
        return head_dim or None
    if (head_dim or all_heads // num_heads) * num_heads != all_heads:
        raise unsettled(f"qkv_dim={all_heads} is not num_heads={num_heads} times the head size", "head_dim=...")
    return all_heads // num_heads


def _gated_mlp(fields: Fields, project: Table) -> bool:
    gated, activations = fields.flag("gated_mlp"), fields.items("mlp_activations")
    if gated is not None:
        return gated
    if activations and len(activations) <= 2:
        return len(activations) == 2
    # "swiglu" settles it. "gelu" and "silu" do not: both are used with a gate and without.
    names = "activation", "mlp_activation", "hidden_act", "mlp_type"
    if any(label(fields.get(name)).endswith("glu") for name in names):
        return True
    if "gated_mlp" not in project or activations:
        raise unsettled(
            "the config does not say whether the MLP is gated: gated_mlp is True for three matrices (SwiGLU, GeGLU) "
            "and False for two",
            "gated_mlp=...",
        )
    return project["gated_mlp"]


def _window(fields: Fields, project: Table, num_layers: int) -> dict[str, int | None]:
    window = fields.optional("window")
    if fields.flag("use_sliding_window") is False:
        window = None
        fields.consulted.add("max_window_layers")
    local, listed = fields.optional("num_local_layers"), _listed_local_layers(fields, num_layers)
    local = listed if local is None else local
    if local and not window:
        raise unsettled(f"{local} layers are local, but the config gives no window", "window=...")
    if window and local is None and project:
        if "global_period" not in project:
            raise unsettled(f"the config does not say which layers have the window of {window}", "num_local_layers=...")
        local = num_layers - num_layers // project["global_period"]
    chunked = bool(fields.flag("chunked"))
    return {"window": window, "num_local_layers": local, "chunked": chunked} if window else {}


def _listed_local_layers(fields: Fields, num_layers: int) -> int | None:
    kinds, pattern = fields.items("attention_types", "layer_types"), fields.items("attention_pattern")
    if not (kinds or pattern):
        return None
    labels = [label(kind) for kind in kinds or itertools.islice(itertools.cycle(pattern or ()), num_layers)]
    if len(labels) != num_layers:
        raise ValueError(f"attention_types or layer_types has {len(labels)} entries for {num_layers} layers")
    if unknown := set(labels) - {*_GLOBAL, *_LOCAL}:
        raise uncountable(f"there is no formula for this model's {', '.join(sorted(unknown))} layers")
    return sum(kind in _LOCAL for kind in labels)


def _experts(fields: Fields, num_layers: int, mlp_dim: int) -> dict[str, int | None]:
    num_experts = fields.optional("num_experts")
    enabled = fields.flag("enable_moe", "use_moe", "moe_enabled")
    if enabled is None and not any(name in fields for name in NAMES_OF["num_experts"]):
        return {}
    if not ((num_experts or 0) > 1 if enabled is None else enabled):
        # A dense model's config often keeps its settings for experts.
        for name, value in (each for section in fields.sections for each in entries(section.fields).items()):
            if re.search("expert|moe|dense", name) and (enabled is False or not is_section(value)):
                fields.consulted.add(name)
        return {}
    # Samplers have a `top_k` too, so that is the last resort.
    fallback = ["top_k"] if fields.get("num_experts_per_tok") is None else []
    expert_dim = fields.optional("expert_dim") or None
    shared_dim = _shared_expert_dim(fields, expert_dim or mlp_dim)
    moe_layers, dense_layers = fields.optional("num_moe_layers"), fields.optional("num_dense_layers")
    return {
        "num_experts": fields.size("num_experts"),
        "num_experts_per_tok": fields.size("num_experts_per_tok", *fallback),
        "num_moe_layers": max(num_layers - dense_layers, 0) if moe_layers is None and dense_layers else moe_layers,
        "expert_dim": expert_dim,
        "shared_expert_dim": shared_dim,
        "shared_expert_gate": bool(fields.flag("shared_expert_gate") and shared_dim),
    }


def _shared_expert_dim(fields: Fields, expert_dim: int) -> int:
    """A config whose count of shared experts is 0 often keeps a width for them."""
    dim, count = fields.optional("shared_expert_dim"), fields.optional("num_shared_experts")
    if dim is None:
        return (count or 0) * expert_dim
    if count is None or "shared_expert_dim" in fields.stated:
        return dim
    if count > 1 or (count and not dim):
        reason = f"{dim} could be the width of each shared expert or of all" if dim else "shared experts have width 0"
        raise unsettled(reason, "shared_expert_dim=...")
    return count * dim
