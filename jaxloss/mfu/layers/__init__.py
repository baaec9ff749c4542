"""The sublayers from which `ModelSpec(layers=...)` describes a stack of unlike layers.

>>> from jaxloss import ModelSpec, compute_flops_per_token
>>> mlp = MLP(dim=256, gated=True)
>>> local, full = Attention(num_heads=4, head_dim=16, window=8), Attention(num_heads=2, head_dim=32)
>>> spec = ModelSpec(vocab_size=100, hidden_size=64, layers=[(local, mlp), (ShortConv(kernel_size=3),), (full, mlp)])
>>> compute_flops_per_token(spec, 128)
1028736
"""

from jaxloss.mfu.layers.attention import Attention, CompressedAttention, Indexer, LatentAttention
from jaxloss.mfu.layers.feed_forward import MLP, Experts, Projection
from jaxloss.mfu.layers.recurrent import GatedDeltaNet, KimiDeltaAttention, LightningAttention, Mamba, Mamba2, ShortConv
from jaxloss.mfu.layers.residual import AltUp, AttentionResidual, Engram, HyperConnection, HyperHead, PerLayerEmbedding
from jaxloss.mfu.layers.sublayer import Layer, Sublayer

__all__ = [
    "MLP",
    "AltUp",
    "Attention",
    "AttentionResidual",
    "CompressedAttention",
    "Engram",
    "Experts",
    "GatedDeltaNet",
    "HyperConnection",
    "HyperHead",
    "Indexer",
    "KimiDeltaAttention",
    "LatentAttention",
    "Layer",
    "LightningAttention",
    "Mamba",
    "Mamba2",
    "PerLayerEmbedding",
    "Projection",
    "ShortConv",
    "Sublayer",
]
KINDS = {kind.__name__: kind for kind in Sublayer.__subclasses__()}
