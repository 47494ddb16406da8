"""Measures of error that the tests share."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import amp

BF16 = ml_dtypes.bfloat16
DATA = Path(__file__).parent / "data"


def recorded(name):
    return json.loads((DATA / f"{name}.json").read_text())


def relative_l2(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def random_like(rng, x):
    draw = rng.standard_normal(np.shape(x))
    return np.asarray(draw + 1j * rng.standard_normal(np.shape(x)) if np.iscomplexobj(x) else draw)


def check_gradients(function, *args, order=1):
    """Hold the gradient of each argument to central differences along a random direction."""
    rng = np.random.default_rng(order)
    weights = []

    def scalar(*args):
        outputs = function(*args)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        weights.extend(random_like(rng, out) for out in outputs[len(weights) :])
        return sum(np.sum(out * w).real for out, w in zip(outputs, weights, strict=True))

    gradient = amp.grad(scalar, tuple(range(len(args))))
    for position, g in enumerate(gradient(*args)):
        direction, h = random_like(rng, args[position]), 1e-6

        def moved(step, position=position, direction=direction):
            return scalar(
                *(x + step * direction if i == position else x for i, x in enumerate(args))
            )

        assert (g.shape, g.dtype) == (args[position].shape, args[position].dtype)
        expected = (moved(h) - moved(-h)) / (2 * h)
        np.testing.assert_allclose(np.vdot(g, direction).real, expected, rtol=1e-5, atol=1e-6)
    if order > 1:
        check_gradients(gradient, *args, order=order - 1)


def assert_agrees_with_pytorch(ours, theirs, *arrays):
    """The value and every gradient, in float64."""
    import torch

    result, pullback = amp.vjp(ours, *arrays)
    expected, torch_pullback = torch.func.vjp(theirs, *map(torch.tensor, arrays))
    np.testing.assert_allclose(result, expected, atol=1e-13)
    cotangent = random_like(np.random.default_rng(0), result)
    for got, wanted in zip(
        pullback(cotangent), torch_pullback(torch.tensor(cotangent)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-11)
