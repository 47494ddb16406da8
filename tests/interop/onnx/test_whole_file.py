"""A file is verified only if onnxruntime takes it as a whole."""

import numpy as np
import onnx
import pytest

from amp.interop.onnx import ConversionError, audit, conversion, convert, runtime

RNG = np.random.default_rng(0)
W, X = 0.3 * RNG.standard_normal((8, 8), np.float32), {"x": RNG.standard_normal((3, 8), np.float32)}
BODY = "h = MatMul(x, w) p = Softmax<axis = 1>(h) y = MatMul(p, w)"
PLAIN = f"g (float[3,8] x) => (float[3,8] y) {{ {BODY} }}"


@pytest.mark.parametrize(
    "declared",
    [
        "(float h, float[3,8] y)",
        "(float[3,9] h, float[3,8] y)",
        "(float[3,8,1] p, float y)",
        "(float[3,8] y) <float h>",
        "(float[3,8] y) <float[1,8] h, float[3,8,1] p>",
    ],
)
def test_a_wrongly_declared_shape_that_runs_converts(declared, model, out, assert_agrees):
    source = model(f"g (float[3,8] x) => {declared} {{ {BODY} }}", w=W)
    result = convert(source, out, X, strict=True)
    assert (result.low_products, "Verified" in str(result)) == (2, True)
    assert onnx.load(out).graph.output == onnx.load(source).graph.output
    assert_agrees(source, out, X)


def test_a_wrongly_declared_shape_in_a_branch_converts(model, out, assert_agrees):
    text = f"""g (float[3,8] x, bool c) => (float[3,8] z) {{
        z = If(c) <then_branch = a () => (float[3,8] y) <float h> {{ {BODY} }},
                   else_branch = b () => (float[3,8] u) {{ u = Neg(x) }}> }}"""
    source, feeds = model(text, w=W), X | {"c": np.array(True)}
    assert convert(source, out, feeds, strict=True).low_products == 2
    assert_agrees(source, out, feeds)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("inputs", [X, ()])
def test_a_file_that_does_not_load_is_not_written(inputs, dtype, model, out, monkeypatch):
    """The rewrite is made to copy a wrong shape across a cast, which breaks the file."""
    source = model(f"g (float[3,8] x) => (float[3,8] y) <float h> {{ {BODY} }}", w=W)
    rewrite = conversion.rewrite

    def careless(model, plan):
        rewrite(model, plan)
        for cast in (node for node in model.graph if node.op_type == "Cast"):
            cast.outputs[0].shape = cast.inputs[0].shape

    monkeypatch.setattr(conversion, "rewrite", careless)
    with pytest.raises(ConversionError, match=r"does not load in onnxruntime.*Softmax"):
        convert(source, out, inputs, dtype=dtype)
    assert not out.exists()


def test_a_source_that_does_not_load_either_is_not_called_verified(model, out):
    text = """g (float[3,8] x, bool c) => (float[3,8] z) {
        y = MatMul(x, w)
        z = If(c) <then_branch = a () => (float[3,8] t) { t = Neg(y) },
                   else_branch = b () => (float[3,8] u) { u = local.Unknown(y) }> }"""
    source, feeds = model(text, w=W), X | {"c": np.array(True)}
    said = str(convert(source, out, feeds))
    assert "like the source, it does not load" in said
    assert "Verified" not in said
    assert "NOT VERIFIED: the file does not load" in str(audit(out, feeds))
    with pytest.raises(ConversionError, match="does not load"):
        convert(source, out, feeds, strict=True)


def test_bfloat16_says_how_far_the_cpu_provider_got(model, out, plain_run):
    said = str(convert(model(PLAIN, w=W), out, X, dtype="bfloat16", strict=True))
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        plain_run(out, X)
    assert "Verified" in said
    assert "CPU provider lacks bfloat16 kernels" in said


def spoil_runs(path, factor, monkeypatch):
    """Stand in for a kernel that amp does not predict, by scaling what onnxruntime gives."""
    attempt = runtime.attempt

    def spoiled(file, batches):
        found = attempt(file, batches)
        if file.path.name == path.name:
            found.outputs[0][0].values[:] *= factor
        return found

    monkeypatch.setattr(runtime, "attempt", spoiled)


@pytest.mark.parametrize(("factor", "message"), [(1.1, "own run on the CPU"), (np.nan, "a NaN")])
def test_onnxruntimes_own_run_must_agree_too(factor, message, model, out, monkeypatch):
    spoil_runs(out, factor, monkeypatch)
    with pytest.raises(ConversionError, match=message):
        convert(model(PLAIN, w=W), out, X, strict=factor > 0)


def test_a_converted_model_that_gives_nan_in_onnxruntime_does_not_pass(model, out, monkeypatch):
    convert(model(PLAIN, w=W), out)
    assert audit(out, X).passed
    spoil_runs(out, np.nan, monkeypatch)
    report = audit(out, X)
    assert (report.passed, report.error, report.policy) == (False, np.inf, None)
    assert "a NaN or another shape for y in onnxruntime" in str(report)


def test_a_file_that_loads_but_does_not_run_on_the_cpu_is_not_called_verified(model, plain_run):
    text = """g (float16[1,1] x) => (float16[1,1] y) {
        y = ScatterND<reduction = "add">(x, i, x) }"""
    source, feeds = model(text, i=np.zeros((1, 1), np.int64)), {"x": np.ones((1, 1), np.float16)}
    with pytest.raises(Exception, match="not supported"):
        plain_run(source, feeds)
    assert "NOT VERIFIED: onnxruntime cannot run it on the CPU" in str(audit(source, feeds))
