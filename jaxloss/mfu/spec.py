"""The description of a model that the formulas read."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

from jaxloss.mfu.layers import KINDS, MLP, Attention, CompressedAttention, Experts, LatentAttention, Layer, Sublayer
from jaxloss.mfu.plain import PlainSizes
from jaxloss.mfu.scalars import as_count

_NOT_GIVEN = vars(PlainSizes())


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class ModelSpec:
    """The sizes of a decoder-only language model that decide its matmul FLOPs.

    A spec holds `layers`. For a plain decoder, in which every layer is attention and then an MLP or experts, give
    `num_layers`, `num_heads`, `mlp_dim`, `gated_mlp` and any of the sizes after them in its place. Each of those can be
    read back as an attribute, which gives it for the first layer that has it. Specs that differ only in the order of
    their sublayers are equal.

    Attributes:
        vocab_size: columns of the output head.
        hidden_size: width of the residual stream.
        layers: for each layer, a sequence of sublayers from `jaxloss.mfu.layers`.
        mtp_layers: the same for each layer of multi-token prediction. Each also costs a projection from twice the
            model's width, and another pass through the output head.
        projected_embedding_dim: width of the embedding and head, if projected to and from `hidden_size` (OPT).
        num_layers: the length of `layers`.
        num_heads, num_kv_heads, chunked: as for `layers.Attention`.
        mlp_dim: inner width of a dense MLP.
        gated_mlp: whether MLPs and experts have three matrices (SwiGLU, GeGLU) or two.
        head_dim: `hidden_size / num_heads` by default.
        window: keys that a token of a local layer attends to.
        num_local_layers: layers that have the window; all by default. The others are global.
        global_num_kv_heads, global_head_dim: the sizes in global layers, where they differ (Gemma 4).
        global_keys_are_values: whether one projection gives both in global layers (Gemma 4).
        kv_lora_rank: rank of latent attention (DeepSeek). With it, `qk_nope_head_dim`, `qk_rope_head_dim` and
            `v_head_dim` replace `head_dim` and `num_kv_heads`.
        q_lora_rank: rank of its query projection; full by default.
        num_experts, num_experts_per_tok, shared_expert_dim, shared_expert_gate: as for `layers.Experts`.
        num_moe_layers: layers that have experts; all by default.
        expert_dim: inner width of a routed expert; `mlp_dim` by default.

    >>> spec = ModelSpec(vocab_size=256, hidden_size=64, num_layers=2, num_heads=4, mlp_dim=172, gated_mlp=True)
    >>> spec.head_dim, spec.layers[0]
    (16, (Attention(num_heads=4, head_dim=16, num_kv_heads=4), MLP(dim=172, gated=True)))
    """

    vocab_size: int
    hidden_size: int
    num_layers: int = dataclasses.field(init=False)
    layers: Sequence[Layer]
    mtp_layers: Sequence[Layer]
    projected_embedding_dim: int | None

    def __init__(
        self,
        *,
        vocab_size: int,
        hidden_size: int,
        layers: Sequence[Layer] | None = None,
        mtp_layers: Sequence[Layer] = (),
        projected_embedding_dim: int | None = None,
        **sizes: int | None,
    ) -> None:
        width, plain = as_count("hidden_size", hidden_size), PlainSizes.of(sizes)
        if layers is None:
            layers = plain.layers(width)
        else:
            layers = _as_layers("layers", layers)
            for name, size in vars(plain).items():
                if size != _NOT_GIVEN[name] and (name, size) != ("num_layers", len(layers)):
                    raise ValueError(
                        f"{name}={size} would be ignored: there are {len(layers)} layers, whose sublayers have their "
                        "own sizes. To change a size, build a new spec, or state it to from_config with the config."
                    )
        if projected_embedding_dim is not None:
            projected_embedding_dim = as_count("projected_embedding_dim", projected_embedding_dim)
        vars(self).update(
            vocab_size=as_count("vocab_size", vocab_size),
            hidden_size=width,
            num_layers=len(layers),
            layers=layers,
            mtp_layers=_as_layers("mtp_layers", mtp_layers),
            projected_embedding_dim=projected_embedding_dim,
        )

    @classmethod
    def from_config(cls, config: object, /, **stated: object) -> "ModelSpec":
        """Reads a Flax config or module, or a MaxText or Hugging Face config: an object, a mapping or a path.

        Args:
            config: what to read. One that cannot be counted exactly is an error.
            **stated: fields that `config` lacks or leaves ambiguous, which take precedence over its own. MaxText and
                Hugging Face configs take their own field names, and all others take `ModelSpec`'s.

        >>> config = {"vocab_size": 256, "d_model": 64, "n_layers": 2, "n_heads": 4, "d_ff": 256}
        >>> ModelSpec.from_config(config, gated_mlp=False).layers[0]
        (Attention(num_heads=4, head_dim=16, num_kv_heads=4), MLP(dim=256, gated=False))
        """
        from jaxloss.mfu.readers import read_config  # The readers build specs, so they import this module.

        return read_config(config, stated)

    def __getattr__(self, name: str) -> int | None:
        if name not in _NOT_GIVEN:
            raise AttributeError(f"ModelSpec has no attribute {name!r}")
        return next(iter(sizes_named(self, name)), _NOT_GIVEN[name])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelSpec) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        counts = frozenset(count_sublayers(self.layers).items())
        return self.vocab_size, self.hidden_size, self.num_layers, counts, self.mtp_layers, self.projected_embedding_dim


def _as_layers(name: str, layers: object) -> tuple[Layer, ...]:
    """`layers` as nested tuples. A sublayer may be in its saved form, a mapping of its fields and its `kind`."""
    if not isinstance(layers, list | tuple) or not all(isinstance(layer, list | tuple) for layer in layers):
        raise TypeError(f"{name} must be a list of layers, each a list or tuple of sublayers, got {layers!r:.80}")
    return tuple(tuple(_as_sublayer(name, sublayer) for sublayer in layer) for layer in layers)


def _as_sublayer(name: str, value: object) -> Sublayer:
    if isinstance(value, Sublayer):
        return value
    if not isinstance(value, Mapping) or str(value.get("kind")) not in KINDS:
        raise TypeError(f"{name} holds {value!r:.80}, but a sublayer's kind must be one of {', '.join(sorted(KINDS))}")
    return KINDS[value["kind"]].of({field: size for field, size in value.items() if field != "kind"})


def count_sublayers(layers: Sequence[Layer]) -> collections.Counter[Sublayer]:
    return collections.Counter(itertools.chain.from_iterable(layers))


def sizes_named(spec: ModelSpec, name: str) -> list[int]:
    """The values that one of the constructor's sizes has in `spec`, from the first layer on."""
    if name in vars(spec):
        return [getattr(spec, name)]
    counts = count_sublayers(spec.layers)
    attention = [each for each in counts if isinstance(each, Attention | LatentAttention | CompressedAttention)]
    if name == "num_local_layers":
        return [sum(counts[each] for each in attention if each.window)]
    if name == "num_moe_layers":
        return [sum(count for each, count in counts.items() if isinstance(each, Experts))]
    if name == "global_keys_are_values":
        return [each.kv_projections == 1 for each in attention if isinstance(each, Attention) and not each.window]
    holders: Sequence[Sublayer] = [each for each in attention if not (name.startswith("global_") and each.window)]
    if "mlp" in name or "expert" in name:
        holders = [each for each in counts if isinstance(each, MLP | Experts)]
    field = {"mlp_dim": "dim", "gated_mlp": "gated"}.get(name, name.removeprefix("global_"))
    return [getattr(each, field) for each in holders if getattr(each, field, None) or name == "gated_mlp"]
