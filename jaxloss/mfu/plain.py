"""The layers of a plain decoder, from the flat sizes that `ModelSpec` takes."""

from jaxloss.mfu.layers import MLP, Attention, Experts, LatentAttention, Layer, Sublayer
from jaxloss.mfu.scalars import Sizes

_MAX_LAYERS = 2**20
_LATENT_HEADS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SHARED_EXPERT = ("shared_expert_dim", "shared_expert_gate")
# The sizes that mean nothing without another.
_NEEDED_BY = {
    "window": ("num_local_layers", "chunked"),
    "kv_lora_rank": ("q_lora_rank", *_LATENT_HEADS),
    "num_experts": ("num_experts_per_tok", "num_moe_layers", "expert_dim", *_SHARED_EXPERT),
}


class PlainSizes(Sizes):
    """`ModelSpec` describes each."""

    _may_be_zero = "num_layers", "num_local_layers", "num_moe_layers", "qk_nope_head_dim", "qk_rope_head_dim"
    num_layers: int | None = None
    num_heads: int | None = None
    mlp_dim: int | None = None
    gated_mlp: bool | None = None
    num_kv_heads: int | None = None
    head_dim: int | None = None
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

    def layers(self, width: int) -> tuple[Layer, ...]:
        """The local layers come first, and those with experts last. Their order does not change the FLOPs."""
        depth, _, mlp_dim, gated = self._given("a plain decoder", "num_layers", "num_heads", "mlp_dim", "gated_mlp")
        if depth > _MAX_LAYERS:
            raise ValueError(f"num_layers={depth}, but a model may have at most {_MAX_LAYERS:,} layers")
        for needed, names in _NEEDED_BY.items():
            if not getattr(self, needed) and (orphans := [name for name in names if getattr(self, name)]):
                raise ValueError(f"{orphans[0]}={getattr(self, orphans[0])} needs {needed}")

        local = self._count("num_local_layers", depth) if self.window else 0
        mixers = [self._attention(width, self.window)] * local + [self._attention(width, None)] * (depth - local)
        rest: list[Sublayer] = [MLP(dim=mlp_dim, gated=bool(gated))] * depth
        if self.num_experts:
            self._given(f"num_experts={self.num_experts}", "num_experts_per_tok")
            sizes = {name: getattr(self, name) for name in ("num_experts", "num_experts_per_tok", *_SHARED_EXPERT)}
            experts = Experts.of(sizes | {"expert_dim": self.expert_dim or mlp_dim, "gated": gated})
            sparse = self._count("num_moe_layers", depth)
            rest[depth - sparse :] = [experts] * sparse
        return tuple(zip(mixers, rest, strict=True))

    def _attention(self, width: int, window: int | None) -> Sublayer:
        (heads,) = self._given("attention", "num_heads")
        common = {"num_heads": heads, "window": window, "chunked": bool(window) and self.chunked}
        if self.kv_lora_rank:
            self._given(f"kv_lora_rank={self.kv_lora_rank}", *_LATENT_HEADS)
            latent = {name: getattr(self, name) for name in ("kv_lora_rank", *_NEEDED_BY["kv_lora_rank"])}
            return LatentAttention.of(common | latent)
        if width % heads and not self.head_dim:
            raise ValueError(f"num_heads={heads} does not divide hidden_size={width}: give head_dim")
        sizes = {"head_dim": self.head_dim or width // heads, "num_kv_heads": self.num_kv_heads}
        if not window:
            sizes = {name: getattr(self, f"global_{name}") or size for name, size in sizes.items()}
            sizes["kv_projections"] = 1 if self.global_keys_are_values else 2
        return Attention.of(common | sizes)

    def _count(self, name: str, depth: int) -> int:
        count = depth if getattr(self, name) is None else getattr(self, name)
        if count > depth:
            raise ValueError(f"{name}={count} exceeds num_layers={depth}")
        return count

    def _given(self, needed_by: str, *names: str) -> list[int]:
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(f"{needed_by} needs {' and '.join(missing)}")
        return [getattr(self, name) for name in names]
