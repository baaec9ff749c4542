"""Sublayers that widen the residual stream, or add embeddings to it."""

from collections.abc import Iterator

from jaxloss.mfu.layers.sublayer import Sublayer, Work


class HyperConnection(Sublayer):
    """Connects one sublayer to `num_streams` residual streams, with weights that depend on the token (DeepSeek-V4).

    With `mixes_streams`, a matrix also mixes the streams with each other.
    """

    num_streams: int
    mixes_streams: bool = True

    def work(self, width: int) -> Iterator[Work]:
        streams = self.num_streams
        mixing = streams * streams if self.mixes_streams else 0
        yield Work("other", streams * width * (2 * streams + mixing))
        # Writing the result to the streams sums nothing: it is elementwise, and so it is free.
        yield Work("other", width * (streams + mixing), frozen_passes=3)


class HyperHead(Sublayer):
    """Joins `num_streams` residual streams after the last layer, with weights that depend on the token."""

    num_streams: int

    def work(self, width: int) -> Iterator[Work]:
        yield Work("other", self.num_streams * width * self.num_streams)
        yield Work("other", self.num_streams * width, frozen_passes=3)


class AttentionResidual(Sublayer):
    """Makes a sublayer's input by attending to the token's states after earlier blocks of layers (Kimi K3).

    It weighs `num_states` of them, the current one included.
    """

    num_states: int

    def work(self, width: int) -> Iterator[Work]:
        yield Work("other", self.num_states * width)
        yield Work("other", self.num_states * width, frozen_passes=3)


class AltUp(Sublayer):
    """Predicts `num_streams` residual streams from each other, and corrects them by one layer's output (Gemma 3n)."""

    num_streams: int

    def work(self, width: int) -> Iterator[Work]:
        streams = self.num_streams
        yield Work("other", 2 * width * streams + streams**3 + streams**2)  # The two steps' routers and coefficients.
        yield Work("other", width * streams**2, frozen_passes=3)


class PerLayerEmbedding(Sublayer):
    """A second embedding of the token, of size `dim`, for one layer (Gemma 4)."""

    dim: int

    def work(self, width: int) -> Iterator[Work]:
        yield Work("other", 3 * width * self.dim)  # A projection of the first embedding, a gate and an output.


class Engram(Sublayer):
    """Embeddings of the token's n-grams, of size `dim` together.

    They are gated into each of `num_streams` residual streams, through a convolution of `kernel_size`.
    """

    dim: int
    num_streams: int
    kernel_size: int

    def work(self, width: int) -> Iterator[Work]:
        streams = self.num_streams * width
        yield Work("other", self.dim * (streams + width) + self.kernel_size * streams)
        yield Work("other", streams, frozen_passes=3)
