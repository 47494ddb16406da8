"""Provide the ops that NumPy lacks. Each takes plain or traced arrays, and rounds once."""

from amp.ops.activations import dropout, gelu, log_softmax, prelu, silu, softmax
from amp.ops.aliases import (
    broadcast_tensors,
    cumsum,
    fmax,
    fmin,
    min,
    split,
    split_with_num,
    trace,
    tril,
    triu,
)
from amp.ops.attentions import attention
from amp.ops.convolutions import conv1d, conv2d, conv2d_transpose, conv3d, conv3d_transpose
from amp.ops.creation import logspace, randperm, uniform_
from amp.ops.indexing import (
    embedding,
    gather,
    index_add,
    index_sample,
    put_along_axis,
    take_along_axis,
    topk,
)
from amp.ops.losses import cross_entropy
from amp.ops.norms import batch_norm, clip_by_norm, layer_norm, rms_norm
from amp.ops.packing import pack_int8
from amp.ops.pooling import avg_pool2d, max_pool2d_with_index, max_pool3d_with_index, unfold
from amp.ops.products import addmm, matmul_with_flatten, multi_dot
from amp.ops.quantization import fake_quantize, round_to

__all__ = [
    "addmm",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "broadcast_tensors",
    "clip_by_norm",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "cross_entropy",
    "cumsum",
    "dropout",
    "embedding",
    "fake_quantize",
    "fmax",
    "fmin",
    "gather",
    "gelu",
    "index_add",
    "index_sample",
    "layer_norm",
    "log_softmax",
    "logspace",
    "matmul_with_flatten",
    "max_pool2d_with_index",
    "max_pool3d_with_index",
    "min",
    "multi_dot",
    "pack_int8",
    "prelu",
    "put_along_axis",
    "randperm",
    "rms_norm",
    "round_to",
    "silu",
    "softmax",
    "split",
    "split_with_num",
    "take_along_axis",
    "topk",
    "trace",
    "tril",
    "triu",
    "unfold",
    "uniform_",
]
