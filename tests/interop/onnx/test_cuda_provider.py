"""A conversion fits onnxruntime's CUDA provider. The expected types are from its operator table."""

import ml_dtypes
import numpy as np
import pytest

import amp
from amp.interop.onnx import audit, convert

WEIGHTS = {
    "w": np.eye(4, dtype="f"),
    "one": np.ones(1, "f"),
    "scales": np.ones(4, "f"),
    "six": np.float32(6),
}
X = {"x": np.arange(-8, 8, dtype="f").reshape(1, 1, 4, 4)}
BOTH = ("float16", "bfloat16")


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize(
    ("node", "opset", "kernels"),
    [
        ("Relu(h)", 17, BOTH),
        ("Tanh(h)", 17, BOTH),
        ("LeakyRelu(h)", 17, ["float16"]),
        ("PRelu(h, one)", 17, ["float16"]),
        ("BatchNormalization(h, one, one, one, one)", 17, ["float16"]),
        ('Resize(h, "", scales)', 19, ["float16"]),
        ('Clip(h, "", six)', 17, ["float16"]),
        ("ConvTranspose(h, h)", 22, ["float16"]),
        ('Einsum<equation = "abij,jk->abik">(h, w)', 17, ["float16"]),
        ("DepthToSpace<blocksize = 1>(h)", 17, ["float16"]),
        ("Atan(h)", 22, []),
        ("Mean(h, h)", 17, []),
        ("MaxPool<kernel_shape = [1, 1]>(h)", 21, ["float16"]),
        ("MaxPool<kernel_shape = [1, 1]>(h)", 22, []),
    ],
)
def test_a_node_is_16_bit_only_if_there_is_a_kernel(
    node, opset, kernels, dtype, model, out, result_types
):
    text = f"""g (float[1,1,4,4] x) => (float[1,1,N,N] y) {{
        h = MatMul(x, w) a = {node} t = Neg(a) y = MatMul(t, t) }}"""
    convert(model(text, opset=opset, **WEIGHTS), out, dtype=dtype)
    types, op = result_types(out), node.partition("(")[0].partition("<")[0]
    assert (types["MatMul"], types[op]) == (dtype, dtype if dtype in kernels else "float32")


@pytest.mark.parametrize(("last", "casts"), [(0, 1), (1, 2)])
def test_an_argmax_that_the_provider_declines_reads_float32(last, casts, model, out):
    text = f"""g (float[1,1,4,4] x) => (int64[1,1,4,4] y) {{
        h = MatMul(x, w) y = ArgMax<select_last_index = {last}>(h) }}"""
    assert convert(model(text, w=WEIGHTS["w"]), out, dtype="bfloat16").casts == casts


LEAKY = "g ({0}[1,1,4,4] x) => ({0}[1,1,4,4] y) {{ h = MatMul(x, w) y = LeakyRelu(h) }}"


def test_no_policy_asks_for_a_missing_kernel_and_the_report_says_why(model, out, result_types):
    policy = amp.Policy("bfloat16", allow=["LeakyRelu"], framework="onnx")
    result = convert(model(LEAKY.format("float"), w=WEIGHTS["w"]), out, X, policy=policy)
    assert result_types(out)["LeakyRelu"] == "float32"
    assert "no bfloat16 kernel at opset 17 for LeakyRelu (1)" in str(result)


def test_a_missing_kernel_in_a_converted_model_is_named_and_repaired(model, out, result_types):
    source = model(LEAKY.format("bfloat16"), w=np.eye(4, dtype=ml_dtypes.bfloat16))
    assert "NOT VERIFIED: onnxruntime's CUDA provider has no" in str(audit(source, X))
    assert convert(source, out, X, strict=True).low_products == 1
    assert result_types(out)["LeakyRelu"] == "float32"
    assert "NOT VERIFIED" not in str(audit(out, X))


def test_a_float32_product_comes_with_a_warning_of_tf32(model, out):
    text = "g (float[1,1,4,4] x) => (float[1,1,4,4] y) { [kept] y = MatMul(x, w) }"
    source = model(text, w=WEIGHTS["w"])
    assert "TF32" not in str(convert(source, out, X))
    assert "use_tf32=0" in str(convert(source, out, X, policy=amp.Policy(sites=[{"node": "kept"}])))


def test_the_audit_of_a_converted_model_warns_of_tf32_too(model):
    text = """g (float16[1,1,4,4] x) => (float[1,1,4,4] y) {
        h = MatMul(x, x) c = Cast<to = 1>(h) y = MatMul(c, w) }"""
    assert "use_tf32=0" in str(audit(model(text, w=WEIGHTS["w"]), X))


def test_a_fix_for_precision_warns_of_tf32(model):
    text = "g (float[1,1] x) => (float[1,2] y) { h = MatMul(x, w) y = Sub(h, offset) }"
    source = model(text, w=np.array([[1000.2, 1000.3]], "f"), offset=np.float32(1000))
    assert "use_tf32=0" in str(audit(source, {"x": np.ones((1, 1))}))
