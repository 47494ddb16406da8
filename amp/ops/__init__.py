"""What NumPy lacks. Each op works on plain arrays and in traced code, and rounds once."""

from amp.ops.activations import dropout, gelu, log_softmax, silu, softmax
from amp.ops.losses import cross_entropy
from amp.ops.norms import layer_norm, rms_norm

__all__ = [
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "silu",
    "softmax",
]
