"""`x[mask]` compiles wherever its length does not matter."""

import numpy as np
import pytest

import amp
from tests.numerics import check_gradients

pytestmark = pytest.mark.usefixtures("reference_backend")

X, OTHER = np.random.default_rng(0).normal(size=(2, 4, 3))


def function_of(statement):
    exec(
        f"def f(x, w):\n    x = x.copy()\n    {statement}\n    return x",
        scope := {"amp": amp, "np": np},
    )
    return scope["f"]


@pytest.mark.parametrize(
    "statement",
    [
        "x[x < 0] *= 0.1",
        "x[x > 0] = x[x > 0] ** -1.5",
        "x[x > 0.5] = w * np.log(x[x > 0.5] - 0.5) + np.log(2 - x[x > 0.5] / 9)",
        "x[x > 1] = w / (x[x > 1] - 1)",
        "m = x[:, 0] > 0; x[m] = x[m] * x[0] + (2 * x)[m]",
        "m = x > 0; kept = x[m]; m[0] = False; x = x * kept.sum()",
        "y = np.zeros(x.shape); y[x > 0] = np.sqrt(x[x > 0]); x = y",
        "x = x[x > 0].mean() + np.sum(x[x[:, 1] < 0] ** 2) + np.mean(x[x[:, 1] < 0] > 0)",
    ],
)
def test_it_has_numpys_value_and_gradient(statement):
    function, w = function_of(statement), np.array(0.7)
    compiled = amp.compile(function)
    for x in (X, OTHER):
        np.testing.assert_allclose(compiled(x, w), function(x, w), rtol=1e-12, strict=True)
    check_gradients(compiled, X, w)

    low = amp.autocast("float16")(lambda x, w: function(x @ np.eye(3), w))
    np.testing.assert_allclose(amp.compile(low)(X, w), low(X, w), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "statement",
    [
        "x = x[x > 0] * 2",
        "x = len(x[x > 0])",
        "x = x[x > 0].max()",
        "x = x[x[:, 0] > 0].sum(1)",
        "x[x > 0] = x[x > 0.1]",
        "x = (x[x > 0] + x[x < 0]).sum()",
        "x = (x[x > 0] * np.ones(5)).sum()",
        "x = np.concatenate([x[0], x[x > 0]])",
        "x = np.array(x[x > 0])",
        "x = amp.ops.softmax(x[x > 0])",
    ],
)
def test_any_other_use_is_refused(statement):
    with pytest.raises(amp.TracingError, match=r":3 in f: .*shape that depends on the data"):
        amp.compile(function_of(statement))(X, 1.0)
