"""Which layers of a Hugging Face model are of which kind."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxloss.mfu.readers.attention import is_last_of
from jaxloss.mfu.readers.fields import Fields, checked_depth, label, unsettled

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, INDEXED = "linear_attention", "indexed_attention"
_OLD_NAMES = {"mamba": LINEAR, "attention": FULL, "deepseek_sparse_attention": INDEXED}

LayerTest = Callable[[Fields, int], bool]
# From the config and its `layer_types`, if it has them.
Kinds = Callable[[Fields, Sequence[str] | None], Sequence[str]]


def depth(fields: Fields) -> int:
    return fields.layer_count("num_hidden_layers")


def listed_kinds(fields: Fields) -> list[str] | None:
    listed = fields.items("layer_types")
    return None if listed is None else [_OLD_NAMES.get(label(kind), label(kind)) for kind in listed]


def per_layer(fields: Fields, name: str, values: Sequence[Any]) -> Sequence[Any]:
    if len(values) != depth(fields):
        raise ValueError(f"{name} has {len(values)} entries for {depth(fields)} layers")
    return values


def entry(fields: Fields, name: str, layer: int, allowed: Sequence[str]) -> str | None:
    """This layer's entry in the list `name`, if the config has that list."""
    if (listed := fields.items(name)) is None:
        return None
    if layer >= len(listed):
        raise ValueError(f"{name} has {len(listed)} entries for {depth(fields)} layers")
    if listed[layer] not in allowed:
        raise ValueError(f"{name} holds {listed[layer]!r}, but its entries must be {' or '.join(allowed)}")
    return listed[layer]


def where(test: LayerTest, kind: str, otherwise: str = FULL) -> Kinds:
    """The kinds that the config lists, or else `kind` in the layers that pass `test`."""

    def kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
        if listed is not None:
            return per_layer(fields, "layer_types", listed)
        return [kind if test(fields, layer) else otherwise for layer in range(depth(fields))]

    return kinds


def all_of(kind: str) -> Kinds:
    return where(always, kind)


def local_where(test: LayerTest, kind: str = SLIDING, window: str = "sliding_window") -> Kinds:
    return where(lambda fields, layer: bool(fields.optional(window)) and test(fields, layer), kind)


def only_listed(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    if listed is None:
        raise unsettled("the config gives no layer_types", "layer_types=...")
    return per_layer(fields, "layer_types", listed)


def always(fields: Fields, layer: int) -> bool:
    return True


def never(fields: Fields, layer: int) -> bool:
    return False


def all_but_last_of(period: int | str) -> LayerTest:
    """`period` is a number, or the key that holds it."""
    return lambda fields, layer: not is_last_of(fields.size(period) if isinstance(period, str) else period, layer)


by_pattern = all_but_last_of("sliding_window_pattern")


def all_but_first_of(period: int) -> LayerTest:
    return lambda fields, layer: layer % period != 0


def from_layer(first: int | str) -> LayerTest:
    """`first` is a number, or the key that holds it."""
    return lambda fields, layer: layer >= (fields.size(first, minimum=0) if isinstance(first, str) else first)


def listed_sparse_or(test: LayerTest) -> LayerTest:
    def is_sparse(fields: Fields, layer: int) -> bool:
        listed = entry(fields, "mlp_layer_types", layer, ("dense", "sparse"))
        return test(fields, layer) if listed is None else listed == "sparse"

    return is_sparse


def periodic(name: str) -> LayerTest:
    """Jamba's layers of one sort: those at `<name>_layer_offset` in each `<name>_layer_period`."""
    period, offset = f"{name}_layer_period", f"{name}_layer_offset"
    return lambda fields, layer: layer % fields.size(period) == fields.size(offset, minimum=0)


def jamba_sparse(fields: Fields, layer: int) -> bool:
    return fields.size("num_local_experts") > 1 and periodic("expert")(fields, layer)


def window_enabled(fields: Fields, layer: int) -> bool:
    return bool(fields.flag("use_sliding_window"))


def qwen_local(fields: Fields, layer: int) -> bool:
    return window_enabled(fields, layer) and layer >= fields.size("max_window_layers", minimum=0)


def qwen2_moe_local(fields: Fields, layer: int) -> bool:
    return window_enabled(fields, layer) and layer % 2 == 0 and layer < fields.size("max_window_layers", minimum=0)


def has_rope(fields: Fields, layer: int) -> bool:
    if flags := fields.items("no_rope_layers"):  # Despite its name, 1 means rotary.
        if layer >= len(flags):
            raise ValueError(f"no_rope_layers has {len(flags)} entries, fewer than the layers")
        return bool(flags[layer])
    return not is_last_of(fields.size("no_rope_layer_interval"), layer)


def smollm3_local(fields: Fields, layer: int) -> bool:
    return window_enabled(fields, layer) and not has_rope(fields, layer)


def cohere2_moe_local(fields: Fields, layer: int) -> bool:
    dense = fields.size("first_k_dense_replace", minimum=0)
    if layer < dense:
        return not is_last_of(fields.size("prefix_dense_sliding_window_pattern"), layer)
    return not is_last_of(fields.size("sliding_window_pattern"), layer - dense)


def qwen_sparse(fields: Fields, layer: int) -> bool:
    always_dense = fields.items("mlp_only_layers") or ()
    return is_last_of(fields.size("decoder_sparse_step"), layer) and layer not in always_dense


def ernie_sparse(fields: Fields, layer: int) -> bool:
    first = fields.size("moe_layer_start_index", minimum=0)
    last = fields.size("moe_layer_end_index", minimum=-1)
    return is_last_of(fields.size("moe_layer_interval"), layer) and first <= layer and (last == -1 or layer <= last)


def llama4_sparse(fields: Fields, layer: int) -> bool:
    listed = fields.items("moe_layers")
    return is_last_of(fields.size("interleave_moe_layer_step"), layer) if listed is None else layer in listed


def listed_indexer_or(test: LayerTest) -> LayerTest:
    def has_indexer(fields: Fields, layer: int) -> bool:
        listed = entry(fields, "indexer_types", layer, ("full", "shared"))
        return test(fields, layer) if listed is None else listed == "full"

    return has_indexer


def glm_has_indexer(fields: Fields, layer: int) -> bool:
    if (pattern := fields.get("index_topk_pattern")) is not None:
        if not isinstance(pattern, Sequence) or any(kind not in ("F", "S", "full", "shared") for kind in pattern):
            raise ValueError(f"index_topk_pattern must consist of F (full) and S (shared), got {pattern!r:.80}")
        return per_layer(fields, "index_topk_pattern", pattern)[layer] in ("F", "full")
    position = max(layer + 1 - fields.size("index_skip_topk_offset", minimum=0), 0)
    return position % (fields.optional("index_topk_freq") or 1) == 0


def gemma4_kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    """transformers makes the last layer global, whatever the config says."""
    kinds = where(all_but_last_of(6), SLIDING)(fields, listed)
    return kinds and [*kinds[:-1], FULL]


def olmo_hybrid_linear(fields: Fields, layer: int) -> bool:
    return not is_last_of(min(4, depth(fields)), layer)


def lfm2_full(fields: Fields, layer: int) -> bool:
    listed = fields.items("full_attn_idxs")
    return listed is None or layer in listed


def kimi_linear_full(fields: Fields, layer: int) -> bool:
    linear = fields.nested("linear_attn_config")
    full, delta = linear.items("full_attn_layers"), linear.items("kda_layers")
    if full is None or delta is None:
        return layer > 0 and layer % 4 == 0
    return layer + 1 not in delta  # It numbers them from 1.


def glm5_next_kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    return [INDEXED if kind == FULL else kind for kind in where(all_but_last_of(4), LINEAR)(fields, listed)]


def gpt_neo_kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    """`attention_types` is a list of patterns, each with its number of repeats."""
    kinds: list[str] = []
    for item in fields.items("attention_types") or [[["global", "local"], 12]]:
        match item:
            case [[*pattern], int(repeats)]:
                checked_depth("attention_types", len(kinds) + len(pattern) * repeats)
                kinds += pattern * repeats
            case _:
                raise ValueError(f"attention_types holds {item!r:.80}, but its entries must be [pattern, repeats]")
    return per_layer(fields, "attention_types", kinds)


def nemotron_h_kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    """Its layers are those listed, whatever `num_hidden_layers` says."""
    if listed is None:
        letters = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}
        listed = [letters.get(letter, letter) for letter in str(fields.get("hybrid_override_pattern"))]
    checked_depth("layers_block_type", len(listed))
    return listed


def deepseek_v4_kinds(fields: Fields, listed: Sequence[str] | None) -> Sequence[str]:
    """Its lists may go on to the layers of multi-token prediction."""
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    if listed is None and (ratios := fields.items("compress_ratios")) is not None:
        listed = [{"0": SLIDING, "4": sparse, "128": heavy}.get(str(ratio), str(ratio)) for ratio in ratios]
    kinds = where(lambda fields, layer: layer > 1 and layer % 2 == 1, sparse, heavy)
    return kinds(fields, listed and listed[: depth(fields)])
