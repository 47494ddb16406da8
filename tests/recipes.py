"""The three products of a matmul under a recipe, written out from the recipes' definition."""

from pathlib import Path

import ml_dtypes
import numpy as np

from amp.base.recipes import ROUNDINGS
from amp.primitives.scaled import round_to

RECIPES = list(ROUNDINGS)
ORACLE = dict(np.load(Path(__file__).parent / "data" / "recipes.npz"))
CASES = [key.removesuffix("/x") for key in ORACLE if key.endswith("/x")]


def along_rows(x, recipe):
    """Round with the reference, which the tests hold to torchao's bits."""
    return round_to.reference(x, ROUNDINGS[recipe]).astype(float)


def in_tiles(w):
    w, out = w.astype(np.float32), np.empty(w.shape)
    for i in range(0, len(w), 128):
        for j in range(0, w.shape[1], 128):
            tile = w[i : i + 128, j : j + 128]
            s = np.float32(448 / max(float(abs(tile).max()), 1e-12))
            codes = np.clip(tile * s, -448, 448).astype(ml_dtypes.float8_e4m3fn)
            out[i : i + 128, j : j + 128] = codes.astype(np.float32) * (1 / s)
    return out


def products(x, w, g, recipe):
    """Return `x @ w`, and the gradients of `x` and `w` for the cotangent `g`, in float64."""
    of_gradients = "float8_e5m2" if recipe == "float8" else recipe
    weight = in_tiles if recipe == "float8_blockwise" else lambda w: along_rows(w, recipe)
    rows, g_rows = x.reshape(-1, len(w)), g.reshape(-1, w.shape[1])
    return (
        along_rows(x, recipe) @ weight(w.T).T,
        along_rows(g, of_gradients) @ weight(w).T,
        along_rows(rows.T, recipe) @ along_rows(g_rows.T, of_gradients).T,
    )


def assert_rounded_once(actual, exact):
    """Allow one rounding to the result's format, and the error of a float32 sum."""
    assert actual.shape == exact.shape
    step = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    slack = 4e-6 * abs(exact).max()
    np.testing.assert_allclose(actual.astype(float), exact, rtol=step, atol=slack)
