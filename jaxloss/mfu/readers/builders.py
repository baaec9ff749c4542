"""The builders of sublayers that many models share. Each takes a config and a layer's index.

They ask for a field by Llama's or DeepSeek's key. An option is a number, a flag, or the key that holds it.
"""

import math
from typing import Literal

from jaxloss.mfu import layers
from jaxloss.mfu.layers import Layer
from jaxloss.mfu.readers import rules
from jaxloss.mfu.readers.fields import Fields, uncountable
from jaxloss.mfu.readers.sections import entries
from jaxloss.mfu.scalars import as_count

Option = str | int | None
Gate = Literal["head", "channel", None]
_PER_LAYER = {"head_dim": "head_dim", "num_key_value_heads": "num_kv_heads", "num_attention_heads": "num_heads"}


def resolve(fields: Fields, layer: int, option: Option) -> int | None:
    """The value of an option, which a config may give for each layer in a list."""
    if not isinstance(option, str):
        return option
    if not isinstance(value := fields.get(option), list | tuple):
        return value if isinstance(value, bool) else fields.optional(option) or None
    return None if (size := rules.entry(fields, option, layer)) is None else as_count(option, size, minimum=0)


def resolved(fields: Fields, layer: int, options: dict[str, Option]) -> dict[str, int]:
    return {name: size for name, option in options.items() if (size := resolve(fields, layer, option)) is not None}


def head_dim(fields: Fields, key: str = "head_dim") -> int:
    return fields.optional(key) or fields.size("hidden_size") // fields.size("num_attention_heads")


def attention(fields: Fields, layer: int, gate: Gate = None, **options: Option) -> Layer:
    """`gate` says what has an output gate of its own. `options` replace the sizes of `Attention` that they name."""
    sizes = {"num_heads": fields.size("num_attention_heads"), "head_dim": head_dim(fields)}
    sizes |= resolved(fields, layer, options) | _changed_heads(fields, layer)
    gates = {None: 0, "head": sizes["num_heads"], "channel": sizes["num_heads"] * sizes["head_dim"]}
    others = {"num_kv_heads": fields.optional("num_key_value_heads"), "gate_dim": gates[gate]}
    return (layers.Attention.of(others | sizes),)


def _changed_heads(fields: Fields, layer: int) -> dict[str, int]:
    """What `per_layer_config` changes in this layer. Its keys are layer indices, padded with zeros in a file."""
    by_layer = entries(fields.section("per_layer_config"))
    own = entries(next((each for index, each in by_layer.items() if int(index) == layer), {}))
    if unknown := own.keys() - _PER_LAYER.keys():
        raise uncountable(f"there is no formula for a model with {', '.join(sorted(unknown))} in per_layer_config")
    return {_PER_LAYER[name]: as_count(name, size) for name, size in own.items()}


def latent_sizes(fields: Fields, derives_v_head_dim: bool = False) -> dict[str, int]:
    sizes = {name: fields.size(name, minimum=0) for name in ("qk_nope_head_dim", "qk_rope_head_dim")}
    sizes["v_head_dim"] = head_dim(fields, "v_head_dim") if derives_v_head_dim else fields.size("v_head_dim")
    return sizes | {"kv_lora_rank": fields.size("kv_lora_rank"), "q_lora_rank": fields.optional("q_lora_rank") or 0}


def latent_attention(
    fields: Fields, layer: int, gated: rules.Rule = False, window: int | None = None, derives_v_head_dim: bool = False
) -> Layer:
    heads, sizes = fields.size("num_attention_heads"), latent_sizes(fields, derives_v_head_dim)
    gate_dim = heads * sizes["v_head_dim"] if rules.holds(gated, fields, layer) else 0
    return (layers.LatentAttention.of(sizes | {"num_heads": heads, "window": window, "gate_dim": gate_dim}),)


def indexer(fields: Fields, layer: int, query_dim: str = "q_lora_rank", **options: Option) -> Layer:
    sizes = {"num_heads": fields.size("index_n_heads"), "head_dim": fields.size("index_head_dim")}
    return (layers.Indexer.of(sizes | {"q_lora_rank": fields.size(query_dim)} | resolved(fields, layer, options)),)


def indexed_attention(
    fields: Fields, layer: int, indexer_layers: rules.Rule = True, gated: bool = False, **options: Option
) -> Layer:
    """A layer without an indexer takes the keys that an earlier layer's selected. `options` are the indexer's."""
    top_k = fields.size("index_topk")
    listed = rules.meaning(fields, "indexer_types", layer, {"full": True, "shared": False})
    has_indexer = rules.holds(indexer_layers, fields, layer) if listed is None else listed
    # If the last pool may be left out, even a short document loses keys to the selection.
    options["skipped_up_to"] = 0 if fields.flag("index_kpool_always_select_tail") is False else top_k
    selection = indexer(fields, layer, "q_lora_rank", **options) if has_indexer else ()
    return (*selection, *latent_attention(fields, layer, gated, top_k))


def compressed_attention(fields: Fields, layer: int, **options: Option) -> Layer:
    sizes = {name: fields.size(name) for name in ("head_dim", "q_lora_rank", "o_groups", "o_lora_rank")}
    sizes |= {"num_heads": fields.size("num_attention_heads"), "window": fields.size("sliding_window")}
    return (layers.CompressedAttention.of(sizes | resolved(fields, layer, options)),)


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


def lightning_attention(fields: Fields, layer: int) -> Layer:
    return (layers.LightningAttention(num_heads=fields.size("num_attention_heads"), head_dim=head_dim(fields)),)


def _state_space(fields: Fields, inner: int | None = None) -> dict[str, int]:
    inner = inner or fields.optional("mamba_d_ssm") or int(fields.factor("mamba_expand") * fields.size("hidden_size"))
    return {"inner_dim": inner, "state_dim": fields.size("mamba_d_state"), "kernel_size": fields.size("mamba_d_conv")}


def mamba(fields: Fields, layer: int) -> Layer:
    is_derived = fields.get("mamba_dt_rank") == "auto"
    rank = math.ceil(fields.size("hidden_size") / 16) if is_derived else fields.size("mamba_dt_rank")
    return (layers.Mamba(dt_rank=rank, **_state_space(fields)),)


def mamba2(fields: Fields, layer: int, head_dim: str | None = None) -> Layer:
    heads = fields.size("mamba_n_heads")
    sizes = _state_space(fields, heads * fields.size(head_dim) if head_dim else None)
    return (layers.Mamba2(num_heads=heads, num_groups=fields.size("mamba_n_groups"), **sizes),)


def gated_mlp(fields: Fields, layer: int, dim: str = "intermediate_size") -> Layer:
    return (layers.MLP(dim=resolve(fields, layer, dim) or fields.size(dim), gated=True),)


def ungated_mlp(fields: Fields, layer: int) -> Layer:
    """In a type that has no default for its width, that is four times the model's."""
    is_derived = "intermediate_size" not in fields.defaults and not fields.optional("intermediate_size")
    dim = 4 * fields.size("hidden_size") if is_derived else fields.size("intermediate_size")
    return (layers.MLP(dim=dim, gated=False),)


def experts(
    fields: Fields,
    layer: int,
    dim: str = "moe_intermediate_size",
    shared_count: Option = None,
    shared_dim: Option = None,
    shared_gate: bool = False,
    latent_dim: Option = None,
    gated: bool = True,
    **options: Option,
) -> Layer:
    """A router and its experts, which may work on a latent of `latent_dim`. The router and shared experts do not.

    There are `shared_count` shared experts, or one if only `shared_dim` is given. Each is `shared_dim` wide, or as wide
    as a routed one.
    """
    width, expert_dim = fields.size("hidden_size"), fields.size(dim)
    given = resolved(fields, layer, {"count": shared_count, "dim": shared_dim, "latent": latent_dim})
    shared = given.get("count", 0) if shared_count else int(bool(shared_dim))
    sizes = {
        "num_experts": fields.size("num_local_experts"),
        "num_experts_per_tok": resolve(fields, layer, "num_experts_per_tok") or fields.size("num_experts_per_tok"),
        "expert_dim": expert_dim,
        "gated": gated,
        "shared_expert_dim": shared * (given.get("dim", 0) if shared_dim else expert_dim),
        "shared_expert_gate": shared_gate and shared > 0,
        "expert_input_dim": (latent := given.get("latent")),
    }
    mixture = layers.Experts.of(sizes | resolved(fields, layer, options))
    if latent is None:
        return (mixture,)
    return layers.Projection(inputs=width, outputs=latent), mixture, layers.Projection(inputs=latent, outputs=width)
