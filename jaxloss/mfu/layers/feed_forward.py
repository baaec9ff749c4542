"""MLPs, experts and single matrices."""

from collections.abc import Iterator

from jaxloss.mfu.layers.sublayer import Sublayer, Work


class MLP(Sublayer):
    """A dense MLP of inner width `dim`. It has three matrices if it is `gated` (SwiGLU, GeGLU), and otherwise two."""

    dim: int
    gated: bool

    def work(self, width: int) -> Iterator[Work]:
        yield Work("mlp", _mlp(width, self.dim, self.gated))


class Experts(Sublayer):
    """A router and its experts.

    Attributes:
        num_experts: routed experts.
        num_experts_per_tok: those that a token goes through.
        expert_dim: inner width of a routed expert.
        gated: whether an expert has three matrices or two.
        shared_expert_dim: summed inner width of the experts that every token goes through.
        shared_expert_gate: whether a learned scalar gates their output (Qwen2-MoE).
        expert_input_dim: width that routed experts read and write; the model's by default.
        router_input_dim: width that the router reads; the model's by default.
    """

    num_experts: int
    num_experts_per_tok: int
    expert_dim: int
    gated: bool
    shared_expert_dim: int = 0
    shared_expert_gate: bool = False
    expert_input_dim: int | None = None
    router_input_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok={self.num_experts_per_tok} exceeds num_experts={self.num_experts}")

    def work(self, width: int) -> Iterator[Work]:
        router = (self.router_input_dim or width) * self.num_experts
        routed = self.num_experts_per_tok * _mlp(self.expert_input_dim or width, self.expert_dim, self.gated)
        shared = _mlp(width, self.shared_expert_dim, self.gated) + width * self.shared_expert_gate
        yield Work("experts", router + routed + shared)


class Projection(Sublayer):
    """Any other matrix that each token is multiplied by, with `inputs` rows and `outputs` columns."""

    inputs: int
    outputs: int

    def work(self, width: int) -> Iterator[Work]:
        yield Work("other", self.inputs * self.outputs)


def _mlp(width: int, dim: int, gated: bool) -> int:
    return (3 if gated else 2) * width * dim
