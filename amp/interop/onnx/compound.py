"""Round the values that onnxruntime holds in 16 bits inside a node.

Most kernels compute in float32 and round once. The functions here redo the others step by step,
as onnxruntime's source has them. Where its CPU and CUDA providers differ, they follow the one that
rounds more.
"""

import functools
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from amp.base.formats import FLOAT32, normal_range
from amp.interop.onnx import tensors
from amp.interop.onnx.operators import Operator


class Intermediates:
    """Rounds the inner values of one run of a node, and keeps them by name for the audit."""

    def __init__(self, dtype: ir.DataType) -> None:
        self.dtype = dtype
        self.held: dict[str, np.ndarray] = {}

    def rounded(self, values: Any) -> np.ndarray:
        return tensors.rounded(np.asarray(values, FLOAT32), self.dtype)

    def hold(self, name: str, values: Any) -> np.ndarray:
        self.held[name] = self.rounded(values)
        return self.held[name]


Operands = Mapping[int, np.ndarray]
Steps = Callable[[Operands, Sequence[np.ndarray], Intermediates], Sequence[np.ndarray]]
"""Takes a node's operands by position and its float32 results, and returns the results anew."""


def steps_of(node: ir.Node, operator_for: Callable[[ir.Node], Operator]) -> Steps | None:
    """Return the steps of a node that rounds inside, or None if it rounds only its results."""
    if node.domain:
        return None
    if node.op_type == "Attention":
        return functools.partial(_attention, node, operator_for(_mask_probe(node)))
    return functools.partial(_STEPS[node.op_type], node) if node.op_type in _STEPS else None


def _attention(
    node: ir.Node,
    probe: Operator,
    operands: Operands,
    results: Sequence[np.ndarray],
    inner: Intermediates,
) -> Sequence[np.ndarray]:
    """Store the scores and the probabilities in the operands' type, as the CPU kernel does."""
    query, key, value = (operands[i] for i in range(3))
    if is_packed := query.ndim == 3:
        query = _by_head(query, node.attributes["q_num_heads"].as_int())
        key, value = (_by_head(x, node.attributes["kv_num_heads"].as_int()) for x in (key, value))
    if 4 in operands:
        key, value = (np.concatenate(x, 2) for x in [(operands[4], key), (operands[5], value)])
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))

    zeroed = [x if i in (3, 6) else np.zeros_like(x) for i, x in operands.items()]
    mask = probe(zeroed, 0)[-1]
    # The kernel masks by adding the type's lowest number, which a large enough score outweighs.
    lowest = -normal_range(inner.dtype.numpy())[1]
    mask = np.where(np.isfinite(mask), np.maximum(mask, lowest), mask)

    scale = node.attributes.get_float("scale", query.shape[-1] ** -0.5)
    scores = query @ key.mT * np.float32(scale)
    stored = inner.hold("scores", scores)
    if (cap := inner.rounded(node.attributes.get_float("softcap", 0.0))) > 0:
        scores = inner.rounded(np.tanh(stored / cap) * cap)
    scores = inner.rounded(scores + mask)

    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    weights[(mask <= lowest).all(-1)] = 0  # a query that may attend to no key
    weights = inner.hold("probabilities", weights)
    result = weights @ value
    if is_packed:
        result = result.swapaxes(1, 2).reshape(results[0].shape)
    gives_weights = len(node.outputs) == 4 and node.outputs[3].name
    if gives_weights and node.attributes.get_int("qk_matmul_output_mode") == 3:
        return [result, *results[1:-1], weights]
    return [result, *results[1:]]


def _by_head(packed: np.ndarray, heads: int) -> np.ndarray:
    return packed.reshape(*packed.shape[:2], heads, -1).swapaxes(1, 2)


def _mask_probe(node: ir.Node) -> ir.Node:
    """Return an Attention node whose last output, for queries of zero, is `node`'s additive mask.

    So onnxruntime itself says how a mask, causality and padding combine.
    """
    inputs = [x and ir.Value(name=x.name, type=x.type) for x in node.inputs]
    has_past = len(inputs) > 4 and inputs[4] is not None
    names = ["y", *(["keys", "values"] if has_past else ["", ""]), "mask"]
    attributes = {name: x for name, x in node.attributes.items() if name != "softcap"}
    attributes["qk_matmul_output_mode"] = ir.AttrInt64("qk_matmul_output_mode", 2)
    outputs = [ir.Value(name=name) for name in names]
    return ir.node("Attention", inputs, attributes, outputs=outputs, name=node.name)


def _einsum(
    node: ir.Node, operands: Operands, results: Sequence[np.ndarray], inner: Intermediates
) -> Sequence[np.ndarray]:
    """Contract the operands in pairs from the left, and first sum any axis that only one has."""
    arrays = list(operands.values())
    terms, wanted = _subscripts(node.attributes["equation"].as_string(), arrays)

    def summed(name: str, term: str, array: np.ndarray, needed: str) -> tuple[str, np.ndarray]:
        kept = "".join(dict.fromkeys(x for x in term if x in needed))
        if set(kept) == set(term):
            return term, array
        return kept, inner.hold(name, np.einsum(f"{term}->{kept}", array))

    term, total = terms[0], arrays[0]
    for i in range(1, len(arrays)):
        later = wanted + "".join(terms[i + 1 :])
        term, total = summed(f"sum before operand {i}", term, total, terms[i] + later)
        other, array = summed(f"sum of operand {i}", terms[i], arrays[i], term + later)
        is_last = i == len(arrays) - 1
        if is_last and not inner.held:
            break
        kept = wanted if is_last else "".join(dict.fromkeys(x for x in term + other if x in later))
        term, total = kept, np.einsum(f"{term},{other}->{kept}", total, array, optimize=True)
        if is_last:
            return [np.asarray(total)]
        total = inner.hold(f"product up to operand {i}", total)
    return results


def _subscripts(equation: str, arrays: Sequence[np.ndarray]) -> tuple[list[str], str]:
    """Return the letters of each operand and of the result, with a letter for each elided axis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    terms = given.split(",")
    elided = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, arrays, strict=True)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)[: max(elided)]
    terms = [x.replace("...", spare[len(spare) - n :]) for x, n in zip(terms, elided, strict=True)]
    return terms, wanted.replace("...", spare)


def _gemm(
    node: ir.Node, operands: Operands, results: Sequence[np.ndarray], inner: Intermediates
) -> Sequence[np.ndarray]:
    """Round the factors alpha and beta, as the CUDA kernel does."""
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    if alpha == beta == 1:
        return results
    a, b = (
        operands[i].T if node.attributes.get_int(flag) else operands[i]
        for i, flag in enumerate(["transA", "transB"])
    )
    result = inner.hold("alpha", alpha) * (a @ b)
    return [result + inner.hold("beta", beta) * operands[2] if beta and 2 in operands else result]


def _convolution(
    node: ir.Node, operands: Operands, results: Sequence[np.ndarray], inner: Intermediates
) -> Sequence[np.ndarray]:
    """Store the result before its bias, which the CUDA provider adds in a second call to cuDNN."""
    if 2 not in operands:
        return results
    bias = operands[2].reshape(-1, *[1] * (results[0].ndim - 2))
    return [inner.hold("sum before the bias", results[0] - bias) + bias]


def _sum(
    node: ir.Node, operands: Operands, results: Sequence[np.ndarray], inner: Intermediates
) -> Sequence[np.ndarray]:
    """Round each partial sum, from the first operand of the result's shape, as on CUDA."""
    terms = list(operands.values())
    if len(terms) < 3:
        return results
    total = terms.pop(next((i for i, x in enumerate(terms) if x.shape == results[0].shape), 0))
    for count, term in enumerate(terms[:-1], 2):
        total = inner.hold(f"sum of {count} operands", total + term)
    return [np.asarray(total + terms[-1])]


def _exponential_linear(
    node: ir.Node, operands: Operands, results: Sequence[np.ndarray], inner: Intermediates
) -> Sequence[np.ndarray]:
    """Round exp(x) before 1 is taken from it, as on CUDA. That loses a small negative x."""
    x, get = operands[0], node.attributes.get_float
    is_selu = node.op_type == "Selu"
    factor = get("alpha", 1.6732632) * get("gamma", 1.050701) if is_selu else get("alpha", 1.0)
    below = inner.rounded(factor) * inner.rounded(inner.hold("exp", np.exp(np.minimum(x, 0))) - 1)
    return [np.where(x > 0, results[0], below)]


_STEPS = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Einsum": _einsum,
    "Elu": _exponential_linear,
    "Gemm": _gemm,
    "Selu": _exponential_linear,
    "Sum": _sum,
}
