"""How a Hugging Face `model_type` is written down."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxloss.mfu.readers.huggingface import patterns, sublayers

# Llama's and Mixtral's key for each field of `Sizes`.
SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "mlp_dim": "intermediate_size",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "num_experts": "num_local_experts",
    "num_experts_per_tok": "num_experts_per_tok",
}


class Sizes(NamedTuple):
    """Default sizes. `None` is derived from the others: an MLP four times the width, a key head for each query head."""

    vocab_size: int
    hidden_size: int
    num_layers: int | None
    num_heads: int | None = None
    mlp_dim: int | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    num_experts: int | None = None
    num_experts_per_tok: int | None = None


class ModelType(NamedTuple):
    """By default, a Llama.

    Attributes:
        sizes: the defaults of its main sizes.
        defaults: the defaults of its other fields.
        keys: its own keys for a field that the builders ask for by Llama's. With none, its model ignores that field.
        kinds: gives each layer's kind, a key of `mixers`.
        mixers: for each kind of layer, builds the attention or what replaces it.
        rest: builds the rest of a layer.
        options: fields that it reads, and that are refused in other types.
    """

    sizes: Sizes
    defaults: Mapping[str, Any] = {}
    keys: Mapping[str, Sequence[str]] = {}
    kinds: patterns.Kinds = patterns.all_of(patterns.FULL)
    mixers: Mapping[str, sublayers.Builder] = {patterns.FULL: sublayers.attention}
    rest: sublayers.Builder = sublayers.gated_mlp
    options: Sequence[str] = ()

    def all_defaults(self) -> dict[str, Any]:
        sizes = {SIZE_KEYS[name]: size for name, size in self.sizes._asdict().items()}
        return sizes | {**self.defaults}

    def sliding(self, is_local: patterns.LayerTest, window: int | None = None, **defaults: Any) -> "ModelType":
        """This type with a sliding window. `is_local` is for configs that have a window and no `layer_types`."""
        return self._replace(
            defaults={**self.defaults, "sliding_window": window, **defaults},
            kinds=patterns.local_where(is_local),
            mixers={**self.mixers, patterns.SLIDING: sublayers.windowed(self.mixers[patterns.FULL])},
        )
