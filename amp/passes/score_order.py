"""Put attention that is written with the keys first into the form that a chain can run.

    s = matmul(k, q.T)                 s = transpose(matmul(q, k.T))
    m = max(s, axis=-2)          ->    m = max(s, axis=-2)              # now along contiguous rows
    dv = matmul(g, p.T)                dp = transpose(matmul(g.T, v))
    dp = matmul(v.T, g)                dv = matmul(g, p.T)

With `dp` first, the kernel that recomputes `p` can go on to the scores' gradient. The keys'
gradient, `transpose(matmul(q.T, ds))`, is also turned, so that no copy has to transpose it.
"""

import math

from amp.ir.graph import Graph, Node, Value
from amp.passes.fusible import is_view
from amp.passes.rewriting import Rewriter, rewrite
from amp.passes.scores import is_scores, reduced_axes
from amp.primitives.linalg import matmul
from amp.primitives.movement import transpose


def order_scores(graph: Graph) -> Graph:
    reduced = reduced_axes(graph)
    scores = {x for x in graph.nodes if x.output in reduced and is_scores(x, is_reduced=True)}
    nodes: list[Node] = []
    for node in graph.nodes:
        waiting = _take_other_gradient(nodes, node) if node in scores and node.backward_of else []
        nodes += [node, *waiting]

    # A dense layer's product is summed down its columns too, for the gradient of a bias.
    across = {
        x.output
        for x in scores
        if reduced[x.output] == len(x.output.shape) - 2 and len(x.inputs[1].shape) > 2
    }
    flipped = across | _key_gradients(graph, {math.prod(x.output.shape) for x in scores})
    return rewrite(
        Graph(graph.inputs, nodes, graph.outputs),
        lambda node, new: _transposed(node, new) if node.output in flipped else None,
    )


def _key_gradients(graph: Graph, sizes: set[int]) -> set[Value]:
    """Return the products with scores on their right that are transposed before they are used."""
    swapped = {
        x.inputs[0]
        for x in graph.nodes
        if x.op is transpose and x.attrs["axes"][-1:] == (len(x.output.shape) - 2,)
    }
    return {
        x.output
        for x in graph.nodes
        if x.op is matmul and x.output in swapped and math.prod(x.inputs[1].shape) in sizes
    }


def _take_other_gradient(nodes: list[Node], scores: Node) -> list[Node]:
    """Remove and return the latest nodes that read the weights whose gradient `scores` is."""
    start, size = len(nodes), math.prod(scores.output.shape)
    while start and nodes[start - 1].site == scores.site and nodes[start - 1].op is not matmul:
        start -= 1
    if not start or nodes[start - 1].site != scores.site or not nodes[start - 1].backward_of:
        return []
    start -= 1
    if all(math.prod(x.shape) != size for x in nodes[start].inputs):
        return []
    while start and is_view(view := nodes[start - 1]) and view.output in nodes[start].inputs:
        start -= 1
    taken, made = [nodes[start]], {nodes[start].output}
    for node in nodes[start + 1 :]:
        if not made.isdisjoint(node.inputs):
            taken.append(node)
            made.add(node.output)
    if not made.isdisjoint(scores.inputs):
        return []
    nodes[start:] = [node for node in nodes[start:] if node.output not in made]
    return taken


def _transposed(node: Node, new: Rewriter) -> Value:
    def swap(x: Value) -> Value:
        axes = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
        shape = tuple(x.shape[i] for i in axes)
        return new.emit(node, transpose, x, shape=shape, dtype=x.dtype, axes=axes)

    *batch, rows, columns = node.output.shape
    operands = map(swap, reversed(node.inputs))
    return swap(new.emit(node, matmul, *operands, shape=(*batch, columns, rows)))
