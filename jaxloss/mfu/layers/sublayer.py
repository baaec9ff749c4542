"""What all sublayers share: they give the multiply-adds of one token, and how those grow with its document."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import jax

from jaxloss.mfu.scalars import Sizes

_Length = TypeVar("_Length", Fraction, jax.Array)


class Keys(NamedTuple):
    """The keys that a query meets."""

    window: int | None = None  # In tokens.
    chunked: bool = False
    tokens_per_key: int = 1

    def per_query(self, length: _Length, causal: bool, minimum: Callable[..., _Length]) -> _Length:
        """Their mean number in a document. `minimum` is the one for the type of `length`."""
        window = length if self.window is None else minimum(length, self.window)
        if self.chunked:
            rest = length % window
            tokens = (window - rest * (window - rest) / length) / (2 if causal else 1)
        else:
            tokens = window - window * window / (2 * length) if causal else window
        return tokens / self.tokens_per_key


class Work(NamedTuple):
    """Forward multiply-adds of one token, or with `keys`, of one token for each key."""

    part: Literal["attention_projections", "attention_scores", "mlp", "experts", "head", "other"]
    multiply_adds: int
    keys: Keys | None = None
    longer_than: int = 0  # Documents up to this length skip the work.
    passes: int = 3  # A training step does the work once, and once more for each operand's gradient.
    frozen_passes: int = 2  # A frozen weight has no gradient. A product of two activations still takes three.


def projections(multiply_adds: int) -> Work:
    return Work("attention_projections", multiply_adds)


def scores(multiply_adds: int, keys: Keys | None = None) -> Work:
    return Work("attention_scores", multiply_adds, keys, frozen_passes=3)


class Sublayer(Sizes, abc.ABC):
    """The sizes of one part of a layer, such as its attention or its MLP.

    Wherever one has a `kernel_size`, that is the number of taps of a depthwise convolution.
    """

    _may_be_zero = "qk_nope_head_dim", "qk_rope_head_dim", "kv_projections"
    kind: str = dataclasses.field(init=False)  # The class's name, so that `dataclasses.asdict` keeps it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self).__name__)
        super().__post_init__()

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self) if field.init)
        return f"{self.kind}({', '.join(f'{field.name}={size}' for field, size in values if size != field.default)})"

    @abc.abstractmethod
    def work(self, width: int) -> Iterator[Work]:
        """Its matmuls for one token of a residual stream that is `width` wide."""


Layer: TypeAlias = Sequence[Sublayer]
