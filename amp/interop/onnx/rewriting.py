"""Apply a type plan to a model: set the new types, and insert a cast wherever two meet.

y: f32 = MatMul(x: f32, w: f32)    ->    y: f16 = MatMul(Cast(x, f16), w: f16)
z: f32 = Exp(y)                          z: f32 = Exp(Cast(y, f32))
"""

import onnx_ir as ir

from amp.interop.onnx import loading, tensors
from amp.interop.onnx.plan import TypePlan, is_cast
from amp.interop.onnx.tensors import FLOAT, FLOATS, SMALL, is_narrow


def rewrite(model: ir.Model, plan: TypePlan) -> None:
    """Rewrite `model` in place. A weight gets its type here, and its bytes when it is written."""
    nodes = list(model.graph.all_nodes())
    reads = {
        (node, position): plan.read_as(node, position, value)
        for node in nodes
        for position, value in enumerate(node.inputs)
        if value is not None and value.dtype in FLOATS and not is_cast(node)
    }
    gives = {graph: list(map(plan.at_edge, graph.outputs)) for graph in model.graphs()}
    takes = {value: plan.at_edge(value) for value in model.graph.inputs}
    casts = _Casts(model)

    for value, dtype in plan.types.items():
        value.type = ir.TensorType(takes.get(value) or dtype)
        if value.dtype != dtype:  # level O2: every user sees the input rounded
            users, entered = list(value.uses()), casts.of(value, dtype)
            for node, position in users:
                node.replace_input_with(position, entered)
    for node, dtype in plan.precisions.items():
        if dtype != plan.ties[node].dtype:
            _retype_attributes(node, dtype)

    for node in nodes:
        if is_cast(node):
            casts.take_over(node)
        for position, operand in enumerate(node.inputs):
            if operand is not None and (wanted := reads.get((node, position))):
                node.replace_input_with(position, casts.of(operand, wanted))
    for graph, types in gives.items():
        for position, wanted in enumerate(types):
            if wanted is not None and graph.outputs[position].dtype != wanted:
                casts.give(graph, position, wanted)
    casts.drop_unused()


def _retype_attributes(node: ir.Node, dtype: ir.DataType) -> None:
    if is_cast(node):
        node.attributes["to"] = ir.AttrInt64("to", dtype.value)
    elif node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value") or ir.tensor([0.0], FLOAT)
        node.attributes["value"] = ir.AttrTensor("value", _copy(fill, dtype))


def _copy(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    return ir.tensor(tensors.cast_to(tensors.read(tensor), dtype.numpy()))


class _Casts:
    """Inserts one cast for each value and type, next to the value and so outside any loop.

    A declared shape is never copied. An exporter's may be wrong, and onnxruntime forgives that only
    where inference contradicts it, which a cast from a value of the same wrong shape does not.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._made: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._widened_from: dict[ir.Value, ir.Value] = {}
        self._names = {value.name for value in loading.values(model)}
        self._names |= {node.name for node in model.graph.all_nodes()}

    def of(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        value = self._widened_from.get(value, value)
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._made:
            self._made[value, dtype] = made = self._make(value, dtype)
            if is_narrow(value.dtype) and dtype == FLOAT:
                self._widened_from[made] = value
        return self._made[value, dtype]

    def take_over(self, cast: ir.Node) -> None:
        """Reroute the users of one of the model's own casts, which may now be redundant."""
        (source,), (result,) = cast.inputs, cast.outputs
        if source and source.dtype in FLOATS and result.dtype and result.dtype in FLOATS:
            if not result.is_graph_output():
                result.replace_all_uses_with(self.of(source, result.dtype))
            elif source.dtype == result.dtype:
                cast.op_type = "Identity"
                cast.attributes.clear()

    def give(self, graph: ir.Graph, position: int, dtype: ir.DataType) -> None:
        """Make a graph's output a cast of the old output, under the old name."""
        value = graph.outputs[position]
        made = self._made.get((value, dtype))
        if made is None or made.producer() is None:
            made = self._made[value, dtype] = self._cast(value, dtype)
        if not made.is_graph_output():
            assert value.dtype is not None
            name, value.name = value.name, self._name(value, value.dtype)
            made.name, made.doc_string, made.shape = name, value.doc_string, value.shape
            if value.producer() is not None:
                value.shape = None
        graph.outputs[position] = made

    def drop_unused(self) -> None:
        """Remove the casts and the re-stored constants that the rewrite left without a user."""
        for node in reversed(list(self._model.graph.all_nodes())):
            if is_cast(node) and _is_unused(node.outputs[0]) and node.graph is not None:
                node.graph.remove(node, safe=True)
        for value, _ in self._made:
            if tensors.weight(value) and _is_unused(value) and value.graph is not None:
                del value.graph.initializers[str(value.name)]

    def _make(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        weight = tensors.weight(value)
        if not weight or weight.size > SMALL or value.graph is None:
            return self._cast(value, dtype)
        copy = ir.val(self._name(value, dtype), const_value=_copy(weight, dtype))
        value.graph.register_initializer(copy)
        return copy

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        name = self._name(value, dtype)
        result = ir.Value(name=name, type=ir.TensorType(dtype))
        cast = ir.node("Cast", [value], {"to": dtype.value}, outputs=[result], name=name)
        graph, producer = value.graph, value.producer()
        assert graph is not None
        if producer is not None:
            producer.append(cast)
        elif len(graph):
            graph[0].prepend(cast)
        else:
            graph.append(cast)
        return result

    def _name(self, value: ir.Value, dtype: ir.DataType) -> str:
        name = f"{value.name}_{dtype.numpy().name}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name


def _is_unused(value: ir.Value) -> bool:
    return not value.uses() and not value.is_graph_output()
