"""A constant that 16 bits would give another meaning keeps its node in float32, without inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from amp.interop.onnx import convert, run

NEAR_ONE = np.float32(1 - 1e-6)
WEIGHTS = {
    "w": np.eye(2, dtype="f"),
    "near": NEAR_ONE,
    "below": -NEAR_ONE,
    "bounds": np.array([0.5, NEAR_ONE], "f"),
    "many": np.full((5000, 2), NEAR_ONE),
    "one": np.float32(1),
    "eps": np.float32(1e-6),
    "axes": np.array([0]),
    "shape": np.array([1, 2]),
    "yes": np.array([True, True]),
    "row": np.array([[0]]),
    "pair": np.full((1, 2), NEAR_ONE),
}
X = {"x": np.ones((1, 2), np.float32)}


def source_of(body, model, **weights):
    text = f"g (float[1,2] x) => (float[N,2] y) {{ h = MatMul(x, w) {body} }}"
    return model(text, opset=19, **(WEIGHTS | weights))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "step",
    [
        "p = Clip(h, below, near)",
        "p = Min(h, near)",
        "p = Min(h, bounds)",
        "p = Min(h, many)",
        "n = Neg(h) m = Max(n, below) p = Neg(m)",
        "p = Mul(h, near)",
        "d = Sub(h, near) p = Sub(one, d)",
        "p = Where(yes, near, h)",
        "p = ScatterND(h, row, pair)",
        "u = Unsqueeze(near, axes) p = Min(h, u)",
        "c = CastLike(near, h) p = Min(h, c)",
        "c = Sub(one, eps) p = Min(h, c)",
        "c = ConstantOfShape<value = float[1] {0.999999}>(shape) p = Min(h, c)",
    ],
)
def test_a_constant_just_below_one_stays_below_one(step, dtype, model, out, plain_run):
    source = source_of(f"{step} q = Sub(one, p) y = Log(q)", model)
    assert convert(source, out, dtype=dtype).low_products == 1
    (expected,) = plain_run(source, X)
    assert expected.min() == pytest.approx(np.log(1e-6), rel=0.01)
    assert_allclose(run(out, X)["y"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    "step",
    ["m = Add(h, mask)", "u = Unsqueeze(mask, axes) m = Add(h, u)", "m = Where(yes, mask, h)"],
)
def test_a_mask_vector_stays_finite(step, model, out):
    source = source_of(f"{step} y = Softmax(m)", model, mask=np.full(2, -1e9, np.float32))
    assert convert(source, out).low_products == 1
    assert_allclose(run(out, X)["y"], [[0.5, 0.5]])


@pytest.mark.parametrize("step", ['Clip(h, "", c)', "Mul(h, c)", "Add(h, bounds)"])
def test_an_ordinary_constant_widens_nothing(step, model, out, result_types):
    convert(source_of(f"p = {step} y = MatMul(p, w)", model, c=np.float32(0.9)), out)
    assert result_types(out)[step.partition("(")[0]] == "float16"
