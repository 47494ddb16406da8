"""Every NumPy spelling and every op of `amp.ops`, on the device, against the same on the host."""

import numpy as np
import pytest

import amp
from amp.base import trees
from amp.base.devices import to_host
from tests.numerics import recorded
from tests.ops.test_recorded import ARRAYS, TOLERANCES, assert_close
from tests.tracing import test_lowerings as lowerings

# These differ in CuPy itself, without amp.
NOT_IN_CUPY = """
np.eye(4)[x.argmax(-1)]; m[: np.argmax(v) + 1]; isinstance(x, np.ndarray); np.isscalar(x.sum())
np.isscalar(v @ v); x == None; np.result_type(x, 1)
"""


def agree(cp, function, *args):
    def parts(*args):
        return [np.asarray(to_host(x)) for x in trees.flatten(function(*args))[0]]

    for actual, expected in zip(parts(*map(cp.asarray, args)), parts(*args), strict=True):
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, strict=True)


def spellings(table):
    return [e for e in lowerings.expressions(table) if e not in lowerings.expressions(NOT_IN_CUPY)]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("expression", spellings(lowerings.DIFFERENTIABLE))
def test_a_spelling_and_its_gradient(cp, expression, dtype):
    def total(*args):
        outputs = lowerings.parts(lowerings.compiled(expression)(*args))
        assert all(isinstance(out, type(args[0].term.data) | np.generic) for out in outputs)
        weights = [np.cos(np.arange(x.size, dtype=dtype)).reshape(x.shape) for x in outputs]
        return sum((x * w).sum() for x, w in zip(outputs, weights, strict=True)), outputs

    agree(cp, amp.grad(total, (0, 1, 2, 3), True), *lowerings.arguments(dtype))


@pytest.mark.parametrize("expression", spellings(lowerings.DISCRETE))
def test_a_discrete_spelling(cp, expression):
    function = amp.autocast("float32")(lowerings.compiled(expression))
    agree(cp, function, *lowerings.arguments(np.float32))


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", *(pytest.param(d, marks=pytest.mark.slow) for d in ("float16", "float32"))],
)
@pytest.mark.parametrize(
    "case", [case for case in recorded("seed_ops") if case["args"]], ids=lambda case: case["name"]
)
def test_an_op_gives_paddles_outputs_and_gradients(cp, case, dtype):
    def load(key):
        return key and cp.asarray(
            ARRAYS[key].astype(dtype) if ARRAYS[key].dtype.kind == "f" else ARRAYS[key]
        )

    def run(*args):
        return lowerings.parts(getattr(amp.ops, case["op"])(*args, **case["kwargs"]))

    args, unspecified = trees.map_leaves(load, case["args"]), case.get("unspecified", ())
    if case["kwargs"].get("reduce") == "mul":
        with pytest.raises(NotImplementedError, match="GPU kernel for index_multiply"):
            run(*args)
        return
    traced, pullback = amp.vjp(run, *args)
    for outputs in (run(*args), traced):
        for output, key in zip(outputs, case["outputs"], strict=True):
            if key not in unspecified:
                assert_close(output.get(), key, dtype, TOLERANCES[dtype][0])
    grads = pullback(list(map(load, case["cotangents"])))
    by_argument = dict(zip(trees.flatten(case["args"])[0], trees.flatten(grads)[0], strict=True))
    for argument, key in case["grads"].items():
        if key not in unspecified:
            assert_close(by_argument[argument].get(), key, dtype, TOLERANCES[dtype][1])
