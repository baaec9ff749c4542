"""Linear attention, state-space layers and convolutions, whose cost does not grow with the sequence.

What a chunked scan multiplies depends on its chunk size. So the recurrence is counted token by token, as MaxText
counts Gated DeltaNet: one multiply-add per entry of the state, for each step that writes or reads the state.
"""

from collections.abc import Iterator

from jaxloss.mfu.layers.sublayer import Sublayer, Work, projections, scores

_LINEAR_STEPS = 2  # Add an outer product to the state, and read the state with the query.
_DELTA_STEPS = 4  # The delta rule first reads what the state holds for the key, and erases it.


class GatedDeltaNet(Sublayer):
    """Linear attention by the gated delta rule (Qwen3-Next), after a convolution of `kernel_size`.

    It has `num_key_heads` query and key heads of size `key_head_dim`. Each of its `num_value_heads` value heads, of
    size `value_head_dim`, has a state.
    """

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    kernel_size: int

    def work(self, width: int) -> Iterator[Work]:
        values = self.num_value_heads * self.value_head_dim
        convolved = 2 * self.num_key_heads * self.key_head_dim + values
        yield projections((width + self.kernel_size) * convolved)
        yield projections(width * (2 * self.num_value_heads + 2 * values))  # Decay, step size, gate and output.
        yield scores(_DELTA_STEPS * self.key_head_dim * values)


class KimiDeltaAttention(Sublayer):
    """The delta rule with a decay for each channel (Kimi Linear), after a convolution of `kernel_size`.

    It has `num_heads` heads of size `head_dim`, which is also the rank of the decay's and the gate's projections. With
    `full_rank_gate`, the gate is one full matrix instead (Kimi K3).
    """

    num_heads: int
    head_dim: int
    kernel_size: int
    full_rank_gate: bool = False

    def work(self, width: int) -> Iterator[Work]:
        inner = self.num_heads * self.head_dim
        yield projections((width + self.kernel_size) * 3 * inner)
        decay = self.head_dim * (width + inner)
        yield projections(decay + (width * inner if self.full_rank_gate else decay) + width * (self.num_heads + inner))
        yield scores(_DELTA_STEPS * self.head_dim * inner)


class LightningAttention(Sublayer):
    """Linear attention with a fixed decay and an output gate (MiniMax-01), in `num_heads` heads of size `head_dim`."""

    num_heads: int
    head_dim: int

    def work(self, width: int) -> Iterator[Work]:
        inner = self.num_heads * self.head_dim
        yield projections(5 * width * inner)  # Queries, keys, values, gate and output.
        yield scores(_LINEAR_STEPS * self.head_dim * inner)


class Mamba(Sublayer):
    """A selective state-space layer, after a convolution of `kernel_size`.

    Each of its `inner_dim` channels has a state of size `state_dim`. The step size's projection has rank `dt_rank`.
    """

    inner_dim: int
    state_dim: int
    dt_rank: int
    kernel_size: int

    def work(self, width: int) -> Iterator[Work]:
        yield projections(self.inner_dim * (3 * width + self.kernel_size + 2 * self.dt_rank + 2 * self.state_dim))
        yield scores(_LINEAR_STEPS * self.state_dim * self.inner_dim)


class Mamba2(Sublayer):
    """A state-space layer with one decay for each of `num_heads` heads.

    `inner_dim`, of all heads together, `state_dim` and `kernel_size` are as for `Mamba`. The heads are in `num_groups`
    groups, which share the vectors with which the state is written and read.
    """

    inner_dim: int
    num_heads: int
    state_dim: int
    num_groups: int
    kernel_size: int

    def work(self, width: int) -> Iterator[Work]:
        convolved = self.inner_dim + 2 * self.num_groups * self.state_dim
        yield projections((width + self.kernel_size) * convolved)
        yield projections(width * (self.num_heads + 2 * self.inner_dim))  # Step size, gate and output.
        yield scores(_LINEAR_STEPS * self.state_dim * self.inner_dim)


class ShortConv(Sublayer):
    """A convolution of `kernel_size` between two gates, in place of attention (LFM2)."""

    kernel_size: int

    def work(self, width: int) -> Iterator[Work]:
        yield projections(width * (4 * width + self.kernel_size))
