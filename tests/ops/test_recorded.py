"""Every op against PaddlePaddle's recorded outputs and gradients."""

import numpy as np
import pytest

import amp
from amp.base import trees
from tests.numerics import DATA, recorded

with np.load(DATA / "seed_ops.npz") as file:
    ARRAYS = dict(file)
TOLERANCES = {"float32": (1e-5, 1e-5), "float16": (1e-3, 5e-3), "bfloat16": (1e-2, 2e-2)}


def assert_close(actual, key, dtype, tolerance):
    expected = ARRAYS[key]
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected, strict=True)
    assert (actual.dtype.name, actual.shape) == (dtype, expected.shape)
    largest = np.nanmax(np.abs(expected))
    np.testing.assert_allclose(np.float32(actual), expected, rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", recorded("seed_ops"), ids=lambda case: case["name"])
def test_outputs_and_gradients(case, dtype, backend):
    def load(key):
        return key and (ARRAYS[key].astype(dtype) if ARRAYS[key].dtype.kind == "f" else ARRAYS[key])

    def run(*args):
        options = case["kwargs"] | ({} if args else {"dtype": dtype})
        result = getattr(amp.ops, case["op"])(*args, **options)
        return list(result) if isinstance(result, list | tuple) else [result]

    args, unspecified = trees.map_leaves(load, case["args"]), case.get("unspecified", ())
    traced, pullback = amp.vjp(run, *args)
    for outputs in (run(*args), traced):
        for output, key in zip(outputs, case["outputs"], strict=True):
            if key not in unspecified:
                assert_close(output, key, dtype, TOLERANCES[dtype][0])

    grads = pullback(list(map(load, case["cotangents"])))
    by_argument = dict(zip(trees.flatten(case["args"])[0], trees.flatten(grads)[0], strict=True))
    for argument, key in case["grads"].items():
        if key not in unspecified:
            assert_close(by_argument[argument], key, dtype, TOLERANCES[dtype][1])
