"""Downloaded models, and one of over 2 GB. onnxruntime's float32 run is the reference."""

import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from amp.interop.onnx import audit, convert, run
from benchmarks import onnx_int8
from benchmarks.workloads.onnx_models import folder
from benchmarks.workloads.texts import sentences

pytestmark = pytest.mark.slow


def error(source, converted, feeds, checked_run):
    (expected,), (actual,) = checked_run(source, feeds), run(converted, feeds).values()
    checked_run(converted, feeds)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def files(name):
    at = folder(name)
    return at / "model.onnx", dict(np.load(at / "inputs.npz")), dict(np.load(at / "unseen.npz"))


@pytest.mark.parametrize("name", ["minilm", "resnet18", "t5-small", "t5-base"])
def test_a_model_halves_and_holds_on_inputs_that_the_search_did_not_see(name, out, checked_run):
    source, seen, unseen = files(name)
    result = convert(source, out, seen)
    assert out.stat().st_size <= 0.55 * source.stat().st_size
    assert max(error(source, out, feeds, checked_run) for feeds in (seen, unseen)) < 1e-2
    assert name.startswith("t5") or result.low_products == result.products


def test_minilm_runs_on_integer_kernels_and_keeps_its_embeddings(out, optimised_ops):
    result = onnx_int8.converted(out)
    assert result.report.plan.shares["int8"] >= 0.9
    assert optimised_ops(out)["MatMulIntegerToFloat"] == result.low_products
    unseen = onnx_int8.encoded(sentences(200, part=1))
    sessions = map(ort.InferenceSession, (folder("minilm") / "model.onnx", out))
    assert onnx_int8.worst_cosine(*(onnx_int8.embeddings(x, unseen) for x in sessions)) >= 0.995


@pytest.mark.parametrize(("headroom", "least"), [(2, 69), (1, 70)])
def test_t5_keeps_its_matmuls_with_few_casts_and_no_round_trip(headroom, least, out):
    source, seen, _ = files("t5-small")
    convert(source, out, seen, headroom=headroom)
    graph = onnx.shape_inference.infer_shapes(onnx.load(out)).graph
    low = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    assert sum(n.op_type == "MatMul" and n.output[0] in low for n in graph.node) >= least
    casts = [node for node in graph.node if node.op_type == "Cast"]
    assert len(casts) <= 78
    assert low.isdisjoint({cast.output[0] for cast in casts} & {cast.input[0] for cast in casts})


def test_t5_as_onnxruntime_converts_it_first_overflows_in_the_norm(out):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source, seen, _ = files("t5-small")
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), out)
    report = audit(out, seen)
    assert (report.passed, report.findings[0].op) == (False, "Pow")


def test_a_voice_whose_length_depends_on_the_data(out, checked_run):
    source, seen, unseen = files("piper")
    assert convert(source, out, seen).report.fixed.low_share > 0.6
    assert max(error(source, out, feeds, checked_run) for feeds in (seen, unseen)) < 1e-2


def quantise_statically(source, feeds, into):
    from onnxruntime import quantization

    batches = iter([feeds])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    onnx.save(onnx.load(source), into)  # The quantiser writes beside its input.
    quantization.quantize_static(
        into, into, Reader(), activation_type=quantization.QuantType.QUInt8
    )
    return into


@pytest.mark.parametrize("name", ["minilm", "resnet18", "published minilm"])
def test_a_quantised_model_keeps_its_integer_kernels(name, out, optimised_ops, plain_run):
    source, seen, unseen = files(name.split()[-1])
    if name == "published minilm":  # Its activations are quantised dynamically.
        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    else:
        source = quantise_statically(source, seen, out.with_name("quantised.onnx"))

    def kernels(path):
        counts = optimised_ops(path).items()
        return {op: n for op, n in counts if re.match("QLinear|QGemm|Dynamic|MatMulInteger", op)}

    assert sum(kernels(source).values()) > 20
    for inputs in ((), seen):
        convert(source, out, inputs)
        assert kernels(out) == kernels(source)
    (expected,), (actual,) = plain_run(source, unseen), plain_run(out, unseen)
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


def write_large_model(into, layers, width):
    rng, nodes, weights, length = np.random.default_rng(0), [], [], 4 * width**2
    block = (rng.standard_normal((1024, width)) / width**0.5).astype(np.float32)
    with open(into / "weights", "wb") as file:
        for i in range(layers):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": i * length}.items():
                weight.external_data.add(key=key, value=str(value))
            weight.external_data.add(key="length", value=str(length))
            for _ in range(width // 1024):
                np.roll(block, rng.integers(width), 1).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]))
    x, y = (helper.make_tensor_value_info(f"h{i}", 1, [1, width]) for i in (0, layers))
    graph = helper.make_graph(nodes, "large", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, into / "large.onnx")
    np.savez(into / "inputs.npz", h0=rng.standard_normal((1, width), np.float32))


PEAK = """
import re, sys
from amp.cli import app
app(sys.argv[1:], standalone_mode=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("layers", "width"), [(34, 4096), (1, 23 * 1024)])
def test_a_model_over_2_gb_converts_in_less_than_1_5_times_its_size(layers, width, tmp_path, out):
    write_large_model(tmp_path, layers, width)
    size = (tmp_path / "weights").stat().st_size
    assert size > 2**31
    try:
        for inputs in ([], ["--inputs", "inputs.npz"]):
            command = [sys.executable, "-c", PEAK, "convert", "large.onnx", out, *inputs]
            said = subprocess.check_output(command, cwd=tmp_path, text=True)
            print(said)
            assert int(said.split()[-1]) * 1024 < 1.5 * size
            assert ("Verified" in said) == bool(inputs)
            assert (tmp_path / "out.onnx.data").stat().st_size == size // 2
            onnx.checker.check_model(out, full_check=True)
    finally:
        for name in ("weights", "out.onnx.data"):
            (tmp_path / name).unlink(missing_ok=True)
