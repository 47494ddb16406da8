"""What onnxruntime ran as an integer kernel before a conversion, it still does afterwards."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import amp
from amp.interop.onnx import convert

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w8": RNG.integers(-63, 64, (32, 32)).astype(np.int8),
    "w4": RNG.integers(-7, 8, (32, 32)).astype(ml_dtypes.int4),
    "k8": RNG.integers(-63, 64, (4, 4, 1)).astype(np.int8),
    "k": RNG.standard_normal((4, 4, 1), np.float32) / 4,
    "v": RNG.standard_normal((32, 32), np.float32),
    "bias": RNG.standard_normal(32, np.float32) / 4,
    "blocks": np.full((2, 32), 0.03, np.float32),
    "columns": np.full(32, 0.003, np.float32),
    **{"s": np.float32(0.03), "ws": np.float32(0.003), "z": np.uint8(128), "wz": np.int8(0)},
    "axes": np.array([0]),
}
X = {"x": RNG.standard_normal((4, 32), np.float32)}

IN = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
W = "w = DequantizeLinear(w8, ws, wz)"
OUT = "hq = QuantizeLinear(h, s, z) e = DequantizeLinear(hq, s, z)"
IMAGE = "u = Unsqueeze(x, axes) q = QuantizeLinear(u, s, z) d = DequantizeLinear(q, s, z)"
FLAT = "hq = QuantizeLinear(h, s, z) hd = DequantizeLinear(hq, s, z) e = Squeeze(hd, axes)"

# Each computes `e` from `x`, and is named with the kernel that onnxruntime makes of it.
GROUPS = {
    "QLinearMatMul": f"{IN} {W} h = MatMul(d, w) {OUT}",
    "QLinearMatMul, transposed": f"{IN} {W} t = Transpose(w) h = MatMul(d, t) {OUT}",
    "MatMulIntegerToFloat": f"{IN} {W} e = MatMul(d, w)",
    "QGemm": f"{IN} {W} h = Gemm(d, w) {OUT}",
    "QGemm, with a bias": f"{IN} {W} m = MatMul(d, w) h = Add(m, bias) {OUT}",
    "QLinearConv": f"{IMAGE} f = DequantizeLinear(k8, ws, wz) h = Conv(d, f) {FLAT}",
    "QLinearConv, float weight": f"{IMAGE} h = Conv(d, k) {FLAT}",
    "QLinearAdd": f"{IN} h = Add(d, d) {OUT}",
    "MatMulNBits, in blocks": """
        w = DequantizeLinear<axis = 0, block_size = 16>(w4, blocks) e = MatMul(x, w)""",
    "MatMulNBits, by column": "w = DequantizeLinear<axis = 1>(w8, columns) e = MatMul(x, w)",
    "DynamicQuantizeMatMul": """
        q, xs, xz = DynamicQuantizeLinear(x) i = MatMulInteger(q, w8, xz, wz) c = Cast<to = 1>(i)
        both = Mul(xs, ws) m = Mul(c, both) e = Add(m, bias)""",
}


def source_of(group, model):
    text = f"g (float[4,32] x) => (float[4,32] y) {{ {GROUPS[group]} y = MatMul(e, v) }}"
    used = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    return model(text, opset=21, **{name: x for name, x in WEIGHTS.items() if name in used})


def without_casts(counts):
    return {op: n for op, n in counts.items() if op != "Cast"}


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_keeps_its_kernel_types_and_results(group, model, out, optimised_ops, plain_run):
    source = source_of(group, model)
    result = convert(source, out, X, strict=True)
    assert (result.low_products, "left whole" in str(result)) == (1, True)
    onnx.checker.check_model(out, full_check=True)

    assert group.partition(",")[0] in optimised_ops(source)
    assert without_casts(optimised_ops(out)) == without_casts(optimised_ops(source))
    before, after = ({x.name: x for x in onnx.load(f).graph.initializer} for f in (source, out))
    assert {name for name in before if before[name] != after[name]} == {"v"}
    (expected,), (actual,) = plain_run(source, X), plain_run(out, X)
    assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("group", ["QGemm, with a bias", "QLinearAdd", "DynamicQuantizeMatMul"])
def test_no_policy_splits_a_group(group, model, out, optimised_ops):
    source = source_of(group, model)
    policy = amp.Policy(level="O2", allow=["Add", "Mul"], framework="onnx")
    convert(source, out, policy=policy, keep_io_types=False)
    assert without_casts(optimised_ops(out)) == without_casts(optimised_ops(source))


def test_a_product_between_two_groups_is_converted(model, out, assert_agrees, optimised_ops):
    text = f"""g (float[4,32] x) => (float[4,32] y) {{
        a = MatMul(x, one) q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z)
        {W} h = MatMul(d, w) {OUT} y = MatMul(e, v) }}"""
    names = ("s", "z", "ws", "wz", "w8", "v")
    source = model(text, opset=19, one=np.eye(32, dtype="f"), **{x: WEIGHTS[x] for x in names})
    feeds = {"x": X["x"].astype(np.float16).astype(np.float32)}
    assert convert(source, out, feeds).low_products == 2
    assert optimised_ops(out)["QLinearMatMul"] == 1
    assert_agrees(source, out, feeds)
