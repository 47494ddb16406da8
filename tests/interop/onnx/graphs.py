"""Make the arrays of small graphs, and look into the files that are written."""

import numpy as np
import onnx


def f32(*rows):
    return np.array(rows, np.float32)


def eye(n):
    return np.eye(n, dtype=np.float32)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)


def ops(path):
    return [node.op_type for node in nodes(onnx.load(path).graph)]


def stored(path):
    return {x.name: x.data_type for x in onnx.load(path).graph.initializer}


X = {"x": f32([1, 2])}
