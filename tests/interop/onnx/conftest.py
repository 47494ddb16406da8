import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper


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
