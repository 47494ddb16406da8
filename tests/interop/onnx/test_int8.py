"""Convert to int8 and audit with recipes. The judge is onnxruntime's run of the file."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import amp
from amp.cli import app
from amp.interop.onnx import ConversionError, audit, convert, integers
from tests.interop.onnx.graphs import f32, noise, ops, stored
from tests.recipes import along_rows, assert_rounded_once

GAINS = np.where(np.arange(64) == 5, 300, 1).astype(np.float32)
TWO_LAYERS = """
g (float[B, T, 64] x) => (float[B, T, 64] y) {
    [robust] h = MatMul(x, w)
    spiked = Mul(h, gains)
    [fragile] y = MatMul(spiked, v)
}"""
BATCHES = [{"x": noise(2, n, 64)} for n in (20, 21)]


@pytest.fixture
def source(model):
    return model(TWO_LAYERS, w=noise(64, 64), v=noise(64, 64).T / GAINS[:, None], gains=GAINS)


def int8(x, w):
    return along_rows(x, "int8") @ along_rows(w.T, "int8").T


@pytest.mark.parametrize("opset", [10, 13, 18, 21])
@pytest.mark.parametrize("external", [False, True])
def test_the_written_product_is_the_recipe_on_an_integer_kernel(
    model, out, checked_run, optimised_ops, opset, external
):
    text = "g (float[B, T, 70] x) => (float[B, T, 30] y) { y = MatMul(x, w) }"
    source = model(text, opset=opset, external=external, w=(w := noise(70, 30)))
    result = convert(source, out, matmul="int8")
    x = noise(2, 9, 70) * np.logspace(-3, 3, 9, dtype=np.float32)[:, None]
    x[0, 0] = 0
    (y,) = checked_run(out, {"x": x})
    np.testing.assert_allclose(y, int8(x, w), 2e-4, 1e-6)
    assert (result.low_products, result.products, "MatMul" in ops(out)) == (1, 1, False)
    assert optimised_ops(out)["MatMulIntegerToFloat"] == 1
    assert "w" not in stored(out)


def test_signed_weights_give_the_same_where_the_kernel_is_exact(model, out, monkeypatch):
    import onnxruntime as ort

    source = model("g (float[9, 70] x) => (float[9, 30] y) { y = MatMul(x, w) }", w=noise(70, 30))
    monkeypatch.setattr(integers, "has_exact_signed_kernel", lambda: True)
    assert "session.x64quantprecision" in str(convert(source, out, matmul="int8"))
    assert onnx.TensorProto.INT8 in stored(out).values()
    (options := ort.SessionOptions()).add_session_config_entry("session.x64quantprecision", "1")
    (y,) = ort.InferenceSession(out, options).run(None, {"x": noise(9, 70)})
    assert_rounded_once(y, int8(noise(9, 70), noise(70, 30)))


def test_gemm_keeps_its_attributes_and_a_shared_weight_is_stored_once(model, out, checked_run):
    text = """g (float[70, 9] x, float[70] v) => (float[9, 30] y, float[30] z) {
        y = Gemm<transA = 1, transB = 1, alpha = 0.5, beta = 2.0>(x, w, b)
        turned = Transpose(w)
        z = MatMul(v, turned)
    }"""
    w, b, feeds = noise(30, 70), noise(30), {"x": noise(70, 9), "v": noise(70)}
    result = convert(model(text, w=w, b=b), out, feeds, matmul="int8", rtol=0.05)
    y, z = checked_run(out, feeds)
    assert_rounded_once(y, 0.5 * int8(feeds["x"].T, w.T) + 2 * b)
    assert_rounded_once(z, int8(feeds["v"], w.T))
    assert result.error == pytest.approx(result.report.error, rel=1e-3)
    assert sum(len(x.dims) == 2 for x in onnx.load(out).graph.initializer) == 1


@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_own_row_and_no_other(model, out, checked_run, spoilt):
    source = model("g (float[B, 33] x) => (float[B, 8] y) { y = MatMul(x, w) }", w=noise(33, 8))
    convert(source, out, matmul="int8")
    x = noise(34, 33)
    x[range(33), range(33)] = spoilt
    (y,) = checked_run(out, {"x": x})
    assert np.isnan(y[:33]).all()
    assert_rounded_once(y[33], int8(x[33], noise(33, 8)))


BRANCHES = """g (float[9, 70] x, bool c) => (float[9, 30] y) {
    y = If(c) <then_branch = a () => (float[9, 30] p) { p = MatMul(x, w) },
               else_branch = b () => (float[9, 30] q) { n = Neg(x) q = MatMul(n, w) }>
}"""


def test_a_branch_that_no_batch_enters_stays_wide_or_is_called_unverified(model, out):
    source, feeds = model(BRANCHES, w=noise(70, 30)), {"x": noise(9, 70), "c": np.array(True)}
    assert convert(source, out, feeds, matmul="int8", rtol=0.03, strict=True).low_products == 1
    everywhere = amp.Policy("float32", matmul="int8")
    with pytest.raises(ConversionError, match="no batch enters"):
        convert(source, out, feeds, policy=everywhere, rtol=0.03, strict=True)


def test_a_failing_policy_is_not_replaced_by_nodes_that_it_never_named(source, out):
    policy = amp.Policy("float32", sites=[{"node": "fragile", "matmul": "int8"}])
    with pytest.raises(ConversionError, match="can be in int8"):
        convert(source, out, BATCHES, policy=policy, rtol=0.02)


def test_a_product_inside_a_branch_is_converted(model, out, checked_run):
    convert(model(BRANCHES, w=noise(70, 30)), out, matmul="int8")
    (y,) = checked_run(out, {"x": noise(9, 70), "c": np.array(False)})
    assert_rounded_once(y, -int8(noise(9, 70), noise(70, 30)))


def test_a_fragile_node_stays_wide_and_the_file_holds_on_new_inputs(source, out, checked_run):
    result = convert(source, out, BATCHES, matmul="int8", rtol=0.02)
    assert (ops(out).count("MatMulInteger"), ops(out).count("MatMul")) == (1, 1)
    assert "fragile: MatMul stays in float32" in str(result)
    assert "outlier channel: channel 5" in str(result)
    feeds = {"x": noise(3, 50, 64)}
    (actual,), (expected,) = checked_run(out, feeds), checked_run(source, feeds)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_the_audits_plan_can_be_converted_from_the_command_line(source, out, tmp_path):
    np.savez(inputs := tmp_path / "in.npz", **BATCHES[0])
    plan, document = tmp_path / "plan.yaml", tmp_path / "out.json"
    shared = ["--inputs", inputs, "--rtol", 0.02]
    for arguments in (
        ["audit", source, "--matmul", "int8", "--write-policy", plan, *shared],
        ["convert", source, out, "--policy", plan, "--json", document, *shared],
    ):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
    assert ops(out).count("MatMulInteger") == 1
    assert json.loads(document.read_text())["status"] == "verified"


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_audit_simulates_any_recipe(source, dtype):
    report = audit(source, BATCHES, matmul="nvfp4,mxfp8", rtol=0.1, dtype=dtype)
    assert [entry.matmul for entry in report.policy.sites] == ["mxfp8", "mxfp8"]
    assert report.policy.dtype == (dtype or "float32")
    assert 0.03 < report.fixed.error < 0.1 < report.error


def test_nothing_is_written_if_no_product_can_be_in_int8(source, out):
    with pytest.raises(ConversionError, match=r"no matmul of model\.onnx can be in int8"):
        convert(source, out, BATCHES, matmul="int8", rtol=1e-4)
    assert not out.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matmul": "float8"}, "no CPU kernel for float8"),
        ({"matmul": "int4"}, "unknown recipe 'int4'"),
        ({"matmul": "int8", "dtype": "float16"}, "cannot be written with float16 around them"),
        (
            {"policy": amp.Policy("float32", sites=[{"node": "square", "matmul": "int8"}])},
            "the node square has no stored weight",
        ),
    ],
)
def test_what_the_file_cannot_express_is_refused(model, out, options, message):
    text = "g (float[2, 2] x) => (float[2, 2] y) { h = MatMul(x, w) [square] y = MatMul(h, h) }"
    with pytest.raises(ValueError, match=message):
        convert(model(text, w=f32([1, 2], [3, 4])), out, **options)
    assert not out.exists()
