"""Look up the 16-bit kernels of onnxruntime's CUDA provider, which lists/onnx_cuda.yaml records."""

import functools
import math
from typing import Any

import onnx_ir as ir

from amp.base.resources import LISTS
from amp.policy import document


def has_kernel(node: ir.Node, opset: int, dtype: ir.DataType) -> bool:
    # The provider declines an ArgMax or ArgMin that picks the last of equal elements.
    if node.domain or node.attributes.get_int("select_last_index"):
        return False
    spans = _spans(dtype.numpy().name).get(node.op_type, ())
    return any(first <= opset <= last for first, last in spans)


@functools.cache
def _spans(dtype: str) -> dict[str, list[tuple[int, float]]]:
    """Return each op's ranges of opsets, as pairs of the first and the last."""
    table: Any = document.parse((LISTS / "onnx_cuda.yaml").read_bytes())
    spans: dict[str, list[tuple[int, float]]] = {}
    for opsets, ops in table.get(dtype, {}).items():
        first, _, last = opsets.partition("-")
        for op in ops:
            spans.setdefault(op, []).append((int(first), int(last) if last else math.inf))
    return spans
