"""Rewrite the products of a float32 model that have the recipe int8, for integer kernels.

    y = MatMul(x, w)    ->    d = the largest magnitude of each row of x, over 127
                              q = QuantizeLinear(x * (1 / d), zero point 128)
                              y = Cast(MatMulInteger(q, codes of w)) * (scales of w * 1) * d

That 1 is computed from `d`, since onnxruntime fuses the cast and the first multiplication into its
kernel only if that has a scalar which is not a constant.
"""

import functools
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import RemoveUnusedNodesPass

from amp.base.formats import FLOAT32
from amp.interop.onnx import loading, operators, products, tensors
from amp.ops.packing import LONGEST_SUM, pack_int8

FIRST_OPSET = 10
_ZERO_POINT = np.uint8(128)


def check(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Raise if a node cannot be written with integer ops."""
    if nodes and (opset := model.opset_imports.get("", 0)) < FIRST_OPSET:
        raise ValueError(f"int8 products need opset {FIRST_OPSET}, and the model has {opset}")
    for node in nodes:
        if (stored := products.stored_weight(node)) is None:
            raise ValueError(f"the node {node.name} has no stored weight, so it cannot be in int8")
        if int(stored[0].shape[int(stored[1])]) > LONGEST_SUM:  # type: ignore[arg-type]
            raise ValueError(
                f"the node {node.name} sums more than {LONGEST_SUM} products for int32"
            )


def rewrite(model: ir.Model, nodes: Collection[ir.Node]) -> str:
    """Replace the nodes in place, and return a note on where the model's kernels are exact."""
    writer = _Writer(model, signed=has_exact_signed_kernel())
    for node in nodes:
        writer.replace(node)
    RemoveUnusedNodesPass()(model)
    if writer.signed:
        return (
            "The weights are int8. On an x86 processor without VNNI, onnxruntime's kernel "
            'saturates: there, set the session option "session.x64quantprecision" to "1".'
        )
    return (
        "The weights are uint8, since onnxruntime's kernel for int8 saturates on this processor. "
        "That is exact everywhere, but slower: convert on a processor with VNNI for its speed."
    )


@functools.cache
def has_exact_signed_kernel() -> bool:
    """Return whether onnxruntime multiplies uint8 by int8 exactly. AVX2 adds pairs in 16 bits."""
    helper, types = onnx.helper, onnx.TensorProto
    a, b = np.full((8, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("a", types.UINT8, a.shape)],
        [helper.make_tensor_value_info("y", types.INT32, None)],
        [onnx.numpy_helper.from_array(b, "b")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    options = operators.session_options(threaded=False)
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return bool((session.run(None, {"a": a})[0] == 64 * 255 * 127).all())


class _Writer:
    """Inserts nodes before the product that it replaces. What several products read is shared."""

    def __init__(self, model: ir.Model, *, signed: bool) -> None:
        self.signed, self._model = signed, model
        taken = {x.name for x in loading.values(model)} | {x.name for x in model.graph.all_nodes()}
        self._names = (x for i in itertools.count() if (x := f"amp_int8_{i}") not in taken)
        self._rows: dict[Any, tuple[ir.Value, ir.Value, ir.Value]] = {}
        self._weights: dict[Any, tuple[ir.Value, ir.Value]] = {}
        self._scalar = functools.cache(lambda kind, number: self._stored(kind(number)))

    def replace(self, node: ir.Node) -> None:
        self._node, (x, _, *added), result = node, node.inputs, node.outputs[0]
        assert x is not None and node.graph is not None  # noqa: PT018
        turns, zero = node.attributes.get_int("transA", 0), self._scalar(np.uint8, _ZERO_POINT)
        if (key := (x, turns, node.graph)) not in self._rows:
            self._rows[key] = self._quantised(self._op("Transpose", x) if turns else x, zero)
        (codes, one, row_scales), (weight, scales) = self._rows[key], self._weight(node)
        sums = self._op("MatMulInteger", codes, weight, zero, *[zero] * (not self.signed))
        y = self._op("Cast", sums, to=ir.DataType.FLOAT.value)
        y = self._op("Mul", self._op("Mul", y, self._op("Mul", one, scales)), row_scales)
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        y = self._times(y, alpha)
        if added and added[0] is not None and beta:
            y = self._op("Add", y, self._times(added[0], beta))
        name, y.type, y.shape = result.name, result.type, result.shape
        ir.convenience.replace_all_uses_with(result, y, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        y.name, sums.producer().name = name, node.name  # type: ignore[union-attr]

    def _quantised(self, x: ir.Value, zero: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Return the codes of `x`, a computed 1, and the scales of its rows."""
        lowest = self._op("Neg", self._along_rows("ReduceMin", x))  # Abs would write all of x.
        size = self._op("Max", self._along_rows("ReduceMax", x), lowest)
        # ReduceMax drops a NaN. Zero times the row's sum makes the scale NaN, as an inf must too.
        total = self._op("Mul", self._along_rows("ReduceSum", x), self._scalar(np.float32, 0))
        scales = self._op("Div", self._op("Add", size, total), self._scalar(np.float32, 127))
        floored = self._op("Max", scales, self._scalar(np.float32, 1e-12))
        scaled = self._op("Mul", x, self._op("Reciprocal", floored))
        codes = self._op("QuantizeLinear", scaled, self._scalar(np.float32, 1), zero)
        are_nan = self._op("Cast", self._op("IsNaN", scales), to=ir.DataType.FLOAT.value)
        any_nan = self._op("ReduceMax", are_nan, keepdims=0)
        return codes, self._op("Max", any_nan, self._scalar(np.float32, 1)), scales

    def _weight(self, node: ir.Node) -> tuple[ir.Value, ir.Value]:
        stored = products.stored_weight(node)
        assert stored is not None
        if (key := (id(stored[0]), stored[1])) not in self._weights:
            matrix = tensors.read(stored[0])
            try:
                packed = pack_int8(matrix.T if stored[1] else matrix)
            except ValueError as error:
                raise ValueError(f"the node {node.name} cannot be in int8: {error}") from None
            codes = packed.codes.T if self.signed else packed.codes.T.view(np.uint8) ^ _ZERO_POINT
            scales = packed.scale / FLOAT32.type(127)
            self._weights[key] = self._stored(np.ascontiguousarray(codes)), self._stored(scales)
        return self._weights[key]

    def _along_rows(self, op: str, x: ir.Value) -> ir.Value:
        if self._model.opset_imports[""] < (13 if op == "ReduceSum" else 18):
            return self._op(op, x, axes=[-1])
        return self._op(op, x, self._last_axis)

    @functools.cached_property
    def _last_axis(self) -> ir.Value:
        return self._stored(np.array([-1], np.int64))

    def _times(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self._op("Mul", x, self._scalar(np.float32, factor))

    def _op(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        made = ir.node(op, inputs, attributes, name=next(self._names))
        made.outputs[0].name = next(self._names)
        assert self._node.graph is not None
        self._node.graph.insert_before(self._node, made)
        return made.outputs[0]

    def _stored(self, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=next(self._names))
        type_ = ir.TensorType(tensor.dtype)
        shape = ir.Shape(np.shape(array))
        value = ir.Value(name=tensor.name, type=type_, shape=shape, const_value=tensor)
        self._model.graph.register_initializer(value)
        return value
