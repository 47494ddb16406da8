from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from amp.interop.onnx import run as amp_run


@pytest.fixture
def model(tmp_path):
    """Writes a graph, given in ONNX's text syntax, with arrays as its initializers."""

    def write(text, *, name="model.onnx", opset=17, external=False, ir_version=10, **weights):
        imports = f'["" : {opset}, "local" : 1, "com.microsoft" : 1]'
        proto = onnx.parser.parse_model(
            f"<ir_version: {ir_version}, opset_import: {imports}>{text}"
        )
        proto.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in weights.items())
        options = {"location": f"{name}.weights", "size_threshold": 0, "convert_attribute": True}
        onnx.save(proto, tmp_path / name, save_as_external_data=external, **options)
        return tmp_path / name

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def checked_run():
    """onnxruntime's own run of a file that has passed the full check."""

    def run(path, feeds):
        onnx.checker.check_model(path, full_check=True)
        return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)

    return run


@pytest.fixture
def optimised_ops(tmp_path):
    """Counts the ops that onnxruntime runs for a file, after it has fused what it can."""

    def count(path):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        options.log_severity_level = 3
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)

    return count


@pytest.fixture
def plain_run():
    """onnxruntime's own run of a file, which need not pass the checker."""

    def run(path, feeds):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)

    return run


@pytest.fixture
def assert_agrees(plain_run):
    """Holds a converted file, in onnxruntime and under true rounding, to the source's own run."""

    def check(source, converted, feeds):
        expected = plain_run(source, feeds)
        for outputs in (plain_run(converted, feeds), amp_run(converted, feeds).values()):
            for actual, wanted in zip(outputs, expected, strict=True):
                assert actual.shape == wanted.shape
                assert np.linalg.norm(actual - wanted) < 1e-2 * np.linalg.norm(wanted)

    return check


@pytest.fixture
def result_types():
    """Maps each op of a file to the type of its first result, as ONNX infers it."""

    def types(path):
        graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
        known = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.output)}
        dtype_of = onnx.helper.tensor_dtype_to_np_dtype
        return {node.op_type: dtype_of(known[node.output[0]]).name for node in graph.node}

    return types
