"""The description of a model that the formulas read."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxloss.mfu.checks import describe, settle_sizes
from jaxloss.mfu.layers.sublayer import Layer, as_layers
from jaxloss.mfu.readers import read_config

# Each of these fields means nothing without the other.
_NEEDS = {
    "num_local_layers": "window",
    "chunked": "window",
    "q_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "kv_lora_rank",
    "qk_rope_head_dim": "kv_lora_rank",
    "v_head_dim": "kv_lora_rank",
    "num_experts_per_tok": "num_experts",
    "num_moe_layers": "num_experts",
    "expert_dim": "num_experts",
    "shared_expert_dim": "num_experts",
    "shared_expert_gate": "num_experts",
}
_REQUIRES = {
    "num_experts": ("num_experts_per_tok",),
    "kv_lora_rank": ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
}
_AT_MOST = {"num_local_layers": "num_layers", "num_moe_layers": "num_layers", "num_experts_per_tok": "num_experts"}
_MAY_BE_ZERO = {"num_layers", "num_local_layers", "num_moe_layers", "qk_nope_head_dim", "qk_rope_head_dim"}
_PLAIN_REQUIRES = ("num_layers", "num_heads", "mlp_dim", "gated_mlp")
_OF_BOTH_FORMS = {"vocab_size", "hidden_size", "num_layers", "projected_embedding_dim", "layers", "mtp_layers"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The sizes of a decoder-only language model that decide its matmul FLOPs.

    A plain decoder, in which every layer is attention and then an MLP or experts, needs `num_layers`, `num_heads`,
    `mlp_dim` and `gated_mlp`. Any other stack is given as `layers`, in place of all fields that describe a layer.

    Attributes:
        vocab_size: columns of the output head.
        hidden_size: width of the residual stream.
        num_layers: layers. With `layers`, it is their number.
        num_heads: query heads.
        mlp_dim: inner width of a dense MLP.
        gated_mlp: whether MLPs and experts have three matrices (SwiGLU, GeGLU) or two.
        num_kv_heads: key and value heads; `num_heads` by default.
        head_dim: `hidden_size / num_heads` by default.
        projected_embedding_dim: width of the embedding and head, if projected to and from `hidden_size` (OPT).
        window: keys that a token of a local layer attends to.
        num_local_layers: layers that have the window; all by default. The others are global.
        chunked: whether the window is a fixed block of the sequence (Llama 4) and does not slide.
        global_num_kv_heads, global_head_dim: the sizes in global layers, where they differ (Gemma 4).
        global_keys_are_values: whether one projection gives both in global layers (Gemma 4).
        kv_lora_rank: rank of latent attention (DeepSeek). With it, `qk_nope_head_dim`, `qk_rope_head_dim` and
            `v_head_dim` replace `head_dim` and `num_kv_heads`.
        q_lora_rank: rank of its query projection; full by default.
        num_experts, num_experts_per_tok: routed experts in a layer, and those that a token goes through.
        num_moe_layers: layers that have experts; all by default.
        expert_dim: inner width of a routed expert; `mlp_dim` by default.
        shared_expert_dim: summed inner width of the experts that every token goes through.
        shared_expert_gate: whether a learned scalar gates their output (Qwen2-MoE).
        layers: for each layer, a sequence of sublayers from `jaxloss.mfu.layers`.
        mtp_layers: the same for each layer of multi-token prediction. Each also costs a projection from twice the
            model's width, and another pass through the output head.

    >>> ModelSpec(vocab_size=256, hidden_size=64, num_layers=2, num_heads=4, mlp_dim=172, gated_mlp=True)
    ModelSpec(vocab_size=256, hidden_size=64, num_layers=2, num_heads=4, mlp_dim=172, gated_mlp=True)
    """

    vocab_size: int
    hidden_size: int
    num_layers: int | None = None
    num_heads: int | None = None
    mlp_dim: int | None = None
    gated_mlp: bool | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
    projected_embedding_dim: int | None = None

    window: int | None = None
    num_local_layers: int | None = None
    chunked: bool = False
    global_num_kv_heads: int | None = None
    global_head_dim: int | None = None
    global_keys_are_values: bool = False

    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    qk_nope_head_dim: int | None = None
    qk_rope_head_dim: int | None = None
    v_head_dim: int | None = None

    num_experts: int = 0
    num_experts_per_tok: int | None = None
    num_moe_layers: int | None = None
    expert_dim: int | None = None
    shared_expert_dim: int = 0
    shared_expert_gate: bool = False

    layers: Sequence[Layer] | None = None
    mtp_layers: Sequence[Layer] = ()

    @classmethod
    def from_config(cls, config: Any, /, **stated: Any) -> "ModelSpec":
        """Reads a Flax config or module, or a MaxText or Hugging Face config: an object, a mapping or a path.

        Args:
            config: what to read. One that cannot be counted exactly is an error.
            **stated: fields that `config` lacks or leaves ambiguous, which take precedence over its own. MaxText and
                Hugging Face configs take their own field names, and all others take `ModelSpec`'s.

        >>> config = {"vocab_size": 256, "d_model": 64, "n_layers": 2, "n_heads": 4, "d_ff": 256}
        >>> ModelSpec.from_config(config, gated_mlp=False)
        ModelSpec(vocab_size=256, hidden_size=64, num_layers=2, num_heads=4, mlp_dim=256, gated_mlp=False)
        """
        return dataclasses.replace(config, **stated) if isinstance(config, cls) else cls(**read_config(config, stated))

    def __post_init__(self) -> None:
        settle_sizes(self, may_be_zero=_MAY_BE_ZERO)
        object.__setattr__(self, "mtp_layers", as_layers("mtp_layers", self.mtp_layers))
        if self.layers is None:
            self._check_plain_fields(vars(self))
        else:
            self._take_layers(as_layers("layers", self.layers))

    def _take_layers(self, layers: Sequence[Layer]) -> None:
        for field in dataclasses.fields(self):
            if field.name not in _OF_BOTH_FORMS and (value := getattr(self, field.name)) != field.default:
                raise ValueError(f"{field.name}={value} would be ignored: with layers, each sublayer has its own sizes")
        if self.num_layers not in (None, len(layers)):
            raise ValueError(f"num_layers={self.num_layers}, but there are {len(layers)} layers: pass num_layers=None")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "num_layers", len(layers))

    def _check_plain_fields(self, values: Mapping[str, Any]) -> None:
        if missing := [name for name in _PLAIN_REQUIRES if values[name] is None]:
            raise TypeError(f"{' and '.join(missing)} must be given, unless the model is described by layers")
        for name, other in _NEEDS.items():
            if values[name] and not values[other]:
                raise ValueError(f"{name}={values[name]} needs {other}")
        for name, others in _REQUIRES.items():
            if values[name] and (missing := [other for other in others if values[other] is None]):
                raise ValueError(f"{name}={values[name]} needs {' and '.join(missing)}")
        for name, other in _AT_MOST.items():
            if (values[name] or 0) > values[other]:
                raise ValueError(f"{name}={values[name]} exceeds {other}={values[other]}")
        for name in ("num_kv_heads", "global_num_kv_heads"):
            if values["num_heads"] % (values[name] or 1):
                raise ValueError(f"{name}={values[name]} does not divide num_heads={self.num_heads}")
        if self.hidden_size % values["num_heads"] and not (self.head_dim or self.kv_lora_rank):
            raise ValueError(
                f"num_heads={self.num_heads} does not divide hidden_size={self.hidden_size}: give head_dim"
            )

    def __repr__(self) -> str:
        return describe(self)
