"""Find the products that take a recipe below 16 bits, and simulate them for the emulator."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from amp import backends
from amp.base.formats import FLOAT32
from amp.base.recipes import Rounded
from amp.interop.onnx import tensors
from amp.primitives.scaled import scaled_matmul


def stored_weight(node: ir.Node) -> tuple[ir.TensorProtocol, bool] | None:
    """Return the stored matrix on a product's right, and whether it reads the transpose of that."""
    value, is_transposed = node.inputs[1], bool(node.attributes.get_int("transB", 0))
    while value is not None and (maker := value.producer()) and not maker.domain:
        if maker.op_type not in ("Identity", "Transpose"):
            return None
        is_swapped = tuple(maker.attributes.get_ints("perm", (1, 0))) == (1, 0)
        value, is_transposed = (
            maker.inputs[0],
            is_transposed ^ (maker.op_type != "Identity" and is_swapped),
        )
    weight = tensors.weight(value)
    return (weight, is_transposed) if weight and len(weight.shape) == 2 and weight.size else None


def factors(node: ir.Node, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the two factors of a MatMul or a Gemm, each of rank 2 or more."""
    left, right = (
        x.T if node.attributes.get_int(name, 0) else x
        for x, name in zip(operands, ("transA", "transB"), strict=False)
    )
    return np.atleast_2d(left), right if right.ndim > 1 else right[:, None]


def simulate(node: ir.Node, operands: Sequence[np.ndarray], rounded: Rounded) -> np.ndarray:
    """Compute a MatMul or a Gemm on rounded factors, in float32."""
    pair = factors(node, operands)
    result = backends.current().run(scaled_matmul, pair, {"rounded": rounded}, FLOAT32)
    if node.op_type == "MatMul":
        return result.squeeze(tuple(i - 2 for i, x in enumerate(operands) if x.ndim == 1))
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    with np.errstate(all="ignore"):
        return alpha * result + (beta * operands[2] if len(operands) > 2 and beta else 0)
