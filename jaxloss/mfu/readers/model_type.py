"""An entry of `data/model_types.json` or `data/maxtext_blocks.json`, and the layers that it gives a config."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxloss.mfu.layers import KINDS, Layer
from jaxloss.mfu.readers import builders, families, rules
from jaxloss.mfu.readers.fields import Fields, label, uncountable, unsettled
from jaxloss.mfu.readers.rules import Rule
from jaxloss.mfu.spec import ModelSpec
from jaxloss.mfu.tables import Table

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_OLD_KINDS = {"mamba": "linear_attention", "attention": FULL, "deepseek_sparse_attention": "indexed_attention"}
_BUILDERS = vars(builders) | vars(families)

# The name of a builder or of a sublayer; a mapping of that name under "build", a rule under "when" and any options;
# or a list of recipes.
Recipe: TypeAlias = "str | Table | Sequence[Recipe]"


class ModelType(NamedTuple):
    """By default, a Llama. Where a config lists its layers, that list takes the place of a rule."""

    defaults: Mapping[str, object] = {}  # The values of fields that a config omits.
    keys: Mapping[str, Sequence[str]] = {}  # Its own keys for a field. With none, its model ignores that field.
    preferred: Mapping[str, str] = {}  # A key that takes the place of a field, if the config sets it.
    attention: Recipe = "attention"  # For a layer of full attention.
    local_layers: "Rule | None" = None  # The layers that have that attention with a window.
    window: str = "sliding_window"  # The key of that window.
    chunked: bool = False  # Whether the window is a fixed block of the sequence.
    mixers: Mapping[str, Recipe] = {}  # For any other kind of layer, the attention or what replaces it.
    kinds: Mapping[str, Rule] = {FULL: True}  # A layer is of the first kind that fits.
    listed_in: Mapping[str, Mapping[str, str]] = {}  # Keys that act as `layer_types`, with each entry's kind.
    last_kind: str | None = None  # The kind of the last layer, whatever the config says.
    mlp: Recipe = "gated_mlp"  # The rest of a dense layer.
    experts: Table | None = None  # The options of `builders.experts`, which builds the rest of a sparse layer.
    expert_layers: Rule = True  # The sparse layers.
    extras: Recipe = ()  # Whatever else a layer has.
    accepts: Sequence[str] = ()  # Fields that are refused in other types.
    requires: Mapping[str, object] = {}  # Fields that are refused unless they have these values.

    @classmethod
    def named(cls, name: str, entries: Mapping[str, Table]) -> "ModelType":
        """An entry takes what it leaves out from the one that it names under "like"."""
        entry = dict(entries[name])
        return cls.named(entry.pop("like"), entries)._replace(**entry) if "like" in entry else cls(**entry)

    def prepare(self, fields: Fields, common: Table) -> None:
        """Makes `fields` read as this type, with what all the types of its table have in `common`."""
        fields.defaults, fields.spellings = {**fields.defaults, **self.defaults}, {**common["keys"], **self.keys}
        fields.spellings |= {name: [key] for name, key in self.preferred.items() if fields.get(key)}
        required = {name: value for name, value in common["requires"].items() if name not in self.accepts}
        fields.refuse(required | {**self.requires})

    def spec(self, fields: Fields, predictions: int = 0) -> ModelSpec:
        return ModelSpec(
            vocab_size=fields.size("vocab_size"),
            hidden_size=fields.size("hidden_size"),
            layers=[self._layer(fields, index) for index in range(fields.depth())],
            mtp_layers=[self._layer(fields, fields.depth()) for _ in range(predictions)],
            projected_embedding_dim=fields.optional("projected_embedding_dim"),
        )

    def _layer(self, fields: Fields, index: int) -> Layer:
        kind, local = self._kind(fields, index), CHUNKED if self.chunked else SLIDING
        is_local = kind == local and self.local_layers is not None
        if not (is_local or kind in self.mixers or (kind == FULL and self.attention)):
            raise uncountable(f"there is no formula for this model's {kind} layers in layer_types")
        mixer = build(self.mixers.get(kind, self.attention), fields, index)
        if is_local:
            window: Table = {"window": fields.size(self.window), "chunked": self.chunked}
            mixer = [dataclasses.replace(sublayer, **window) for sublayer in mixer]
        rest = {"build": "experts", **(self.experts or {})} if self._is_sparse(fields, index) else self.mlp
        return (*mixer, *build([rest, self.extras], fields, index))

    def _kind(self, fields: Fields, index: int) -> str:
        if self.last_kind and index + 1 == fields.depth():
            return self.last_kind
        if (listed := fields.items("layer_types")) is not None:
            # The list may go on to the layers of multi-token prediction.
            if len(listed) - fields.depth() not in (0, fields.optional("num_nextn_predict_layers")):
                raise ValueError(f"layer_types has {len(listed)} entries for {fields.depth()} layers")
            return _OLD_KINDS.get(label(listed[index]), label(listed[index]))
        for key, meanings in self.listed_in.items():
            if kind := rules.meaning(fields, key, index, meanings):
                return kind
        if self.local_layers and fields.optional(self.window) and rules.holds(self.local_layers, fields, index):
            return CHUNKED if self.chunked else SLIDING
        for kind, rule in self.kinds.items():
            if rules.holds(rule, fields, index):
                return kind
        raise unsettled("the config gives no layer_types", "layer_types=...")

    def _is_sparse(self, fields: Fields, index: int) -> bool:
        if self.experts is None or not isinstance(fields.get("moe_layer_freq"), Sequence):
            fields.refuse({"moe_layer_freq": 1})  # As a period, DeepSeek's own code reads it and transformers does not.
        if self.experts is None or not fields.size("num_local_experts", minimum=0):
            return False
        listed = rules.meaning(fields, "mlp_layer_types", index, {"dense": False, "sparse": True})
        if listed is None and isinstance(fields.get("moe_layer_freq"), Sequence):
            listed = rules.meaning(fields, "moe_layer_freq", index, {"0": False, "1": True})
        return rules.holds(self.expert_layers, fields, index) if listed is None else listed


def build(recipe: Recipe, fields: Fields, index: int) -> Layer:
    if isinstance(recipe, list | tuple):
        return [sublayer for each in recipe for sublayer in build(each, fields, index)]
    entry: Table = recipe if isinstance(recipe, dict) else {"build": recipe}
    name, options = entry["build"], {key: value for key, value in entry.items() if key not in ("build", "when")}
    if not rules.holds(entry.get("when", True), fields, index):
        return ()
    if name not in KINDS:
        return _BUILDERS[name](fields, index, **options)
    keys = {size: key for size, key in options.items() if isinstance(key, str)}
    values = {size: fields.size(key) if fields.get(key) is None else fields.get(key) for size, key in keys.items()}
    return (KINDS[name].of(options | values),)
