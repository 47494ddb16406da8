"""These programs compute one value in several places, and must get the same bits in each."""

import numpy as np

import amp
from amp.primitives import PRIMITIVES, Kind
from amp.primitives.elementwise import cast

ELEMENTWISE = [
    op
    for op in PRIMITIVES.values()
    if op.scalar and op.kind is Kind.ELEMENTWISE and op is not cast and not op.discrete
]
SAMPLE = [PRIMITIVES[name] for name in ("cos", "tan", "power", "logaddexp", "gelu")]
ROWS = 300


def operands(seed):
    """Return four rows of operands, in and out of every function's domain."""
    rng = np.random.default_rng(seed)
    scales = rng.choice([0.3, 1, 3, 1e5], (4, ROWS), p=[0.4, 0.3, 0.25, 0.05])
    values = (rng.standard_normal((4, ROWS)) * scales).astype(np.float32)
    values[0, :5] = 0, np.inf, -np.inf, np.nan, 1e-40
    return values


def for_each_element(ops):
    return lambda xs: [op(*xs[: len(op.operands)]) for op in ops]


def for_each_row(ops):
    """The maximum of a row of equal elements is that element, but is computed once for the row."""
    return lambda xs: for_each_element(ops)([x.max(-1) for x in xs])


def assert_places_agree(ops, put=np.asarray, get=np.asarray):
    """Compare fused tiles, their tails and per-row values with the eager kernels."""
    xs = operands(0)
    eager = amp.autocast(enabled=False)(for_each_element(ops))(list(map(put, xs)))
    places = {
        "tiles": amp.compile(for_each_element(ops))(list(map(put, xs))),
        "rows": amp.compile(for_each_row(ops))([put(x[:, None].repeat(3, 1)) for x in xs]),
    }
    for place, results in places.items():
        for op, found, expected in zip(ops, results, eager, strict=True):
            np.testing.assert_array_equal(get(found), get(expected), f"{op} in {place}")


def assert_gradient_finds_the_maximum(loss, shape, put=np.asarray, get=np.asarray, count=40):
    """If no recomputed element equals the saved maximum, its gradient is 0 / 0."""
    loss = amp.autocast("float32")(loss)
    eager, compiled = amp.grad(loss), amp.grad(amp.compile(loss))
    for x in np.random.default_rng(0).standard_normal((count, *shape)).astype(np.float32):
        found, expected = get(compiled(put(x))), get(eager(put(x)))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
