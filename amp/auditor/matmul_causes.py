"""Find why a product loses so much under a recipe, by experiments on a sample of its operands.

Each experiment takes one suspect out of the operands, and counts if that halves the error.
"""

import math
from collections.abc import Iterable

import numpy as np

from amp import backends
from amp.auditor.matmul_plan import Cause
from amp.base.devices import to_host
from amp.base.formats import FLOAT32, Array
from amp.base.recipes import Pair, Rounded
from amp.primitives import linalg
from amp.primitives.scaled import round_to, scaled_matmul

_ROWS, _COLUMNS = 128, 256
_OUTLIER = 8
"""A channel whose largest magnitude is this many times the median channel's is an outlier."""
_LARGE_OFFSET = 3
_MANY_FLUSHED = 0.25


def sample(left: Array, right: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows of a product's left operand, and some columns of its right one."""

    def rows(x: Array, count: int) -> np.ndarray:
        x = x.reshape(-1, x.shape[-1])
        return np.asarray(to_host(x[:: math.ceil(len(x) / count)]), FLOAT32)

    return rows(left, _ROWS), rows(right.swapaxes(-1, -2), _COLUMNS).T


def own_errors(left: np.ndarray, right: np.ndarray, pairs: Iterable[Pair]) -> list[float]:
    """Return the relative L2 error that each way to round the operands gives their product."""
    size = _norm(exact := _product(left, right))
    return [_ratio(_norm(_product(left, right, pair) - exact), size) for pair in pairs]


def cause_of(
    left: np.ndarray, right: np.ndarray, pair: Pair, names: tuple[str, str], recipe: str
) -> Cause:
    """Explain a product's error. `names` says what each operand is, such as "input"."""

    def error_of(left: np.ndarray, right: np.ndarray) -> float:
        return _norm(_product(left, right, pair) - _product(left, right))

    exact = _product(left, right)
    error = _norm(_product(left, right, pair) - exact)
    relative, reasons = _ratio(error, _norm(exact)), []
    for side, (name, x) in enumerate(zip(names, (left, right.T), strict=True)):
        if name == "gradient":
            rounded = backends.current().run(round_to, [x], {"rounding": pair[side]}, FLOAT32)
            flushed = 1 - _ratio(float(np.count_nonzero(rounded)), float(np.count_nonzero(x)))
            if x.any() and flushed > _MANY_FLUSHED:
                lost = f"{flushed:.0%} of its nonzero elements are rounded to zero"
                reasons.append(("range", f"its gradient has too wide a range: {lost}"))
        sizes = abs(x).max(0)
        usual = float(np.median(sizes[sizes > 0])) if sizes.any() else 0
        is_usual = sizes <= _OUTLIER * usual
        if not is_usual.all() and error_of(left * is_usual, right * is_usual[:, None]) < error / 2:
            # The weight gradient sums over the rows of the batch.
            unit = "channel" if "weight" in names else "row"
            size = f"{unit} {sizes.argmax()} is {sizes.max() / usual:.0f} times the median"
            reasons.append(("outlier", f"its {name} has an outlier {unit}: {size}"))
        centred = x - x.mean()
        operands = (centred, right) if side == 0 else (left, centred.T)
        if x.size > 1 and error_of(*operands) < error / 2:
            size = f"a mean of {x.mean():.3g} and a spread of {x.std():.2g}"
            reasons.append(("offset", f"its {name} has a common offset: {size}"))

    spread = _norm(exact - exact.mean(-1, keepdims=True))
    if spread and _norm(exact) > _LARGE_OFFSET * spread:
        size = f"a mean of {exact.mean():.3g} and a spread of {spread / exact.size**0.5:.2g}"
        reasons.append(("offset", f"its result has a common offset: {size}"))
        relative = error / spread
    if not reasons:
        usual_loss = f"its own error in {recipe} is {relative:.1%}, with no outlier or offset"
        return Cause("precision", f"{usual_loss}, but the tolerance has no room for it", relative)
    return Cause(reasons[0][0], "; and ".join(text for _, text in reasons), relative)


def _product(left: np.ndarray, right: np.ndarray, pair: Pair | None = None) -> np.ndarray:
    op, attrs = (scaled_matmul, {"rounded": Rounded(pair)}) if pair else (linalg.matmul, {})
    return backends.current().run(op, [left, right], attrs, FLOAT32)


def _norm(x: np.ndarray) -> float:
    return math.sqrt(np.square(x, dtype=float).sum())


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
