"""The sublayers from which `ModelSpec(layers=...)` describes a stack of unlike layers.

>>> from jaxloss import ModelSpec, compute_flops_per_token
>>> mlp = MLP(dim=256, gated=True)
>>> local, full = Attention(num_heads=4, head_dim=16, window=8), Attention(num_heads=2, head_dim=32)
>>> spec = ModelSpec(vocab_size=100, hidden_size=64, layers=[(local, mlp), (ShortConv(kernel_size=3),), (full, mlp)])
>>> compute_flops_per_token(spec, 128)
1028736
"""

from jaxloss.mfu.layers.attention import *  # noqa: F403
from jaxloss.mfu.layers.feed_forward import *  # noqa: F403
from jaxloss.mfu.layers.recurrent import *  # noqa: F403
from jaxloss.mfu.layers.residual import *  # noqa: F403
from jaxloss.mfu.layers.sublayer import Layer, Sublayer

KINDS = {kind.__name__: kind for kind in Sublayer.__subclasses__()}
__all__ = ["Layer", "Sublayer", *KINDS]
