"""These ops are the `scipy.special` ufuncs that models use. SciPy is imported when one runs."""

import math
from collections.abc import Callable

import numpy as np

from amp.base.formats import Array, widened
from amp.primitives import promotion
from amp.primitives.declaration import PRIMITIVES, GradientRule, Primitive
from amp.primitives.elementwise import activation, elementwise, erfc, sigmoid

SCIPY = {name: PRIMITIVES[name] for name in ("cbrt", "erf", "erfc", "exp2", "expm1", "log1p")}
"""This maps the name of each `scipy.special` ufunc to the op that it runs on a tracer."""
SCIPY["expit"] = sigmoid


def _scipy(name: str) -> Callable[..., Array]:
    def reference(*operands: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(*operands)

    return reference


def _special(name: str, scalar: str | None, *vjp: GradientRule) -> Primitive:
    SCIPY[name] = elementwise(name, _scipy(name), scalar, *vjp, promote=promotion.inexact)
    return SCIPY[name]


def _polygamma(x: Array, order: int) -> Array:
    return _scipy("polygamma")(order, x).astype(widened(promotion.inexact(x)))[()]


def _quotient(x: Array, y: Array) -> Array:
    """Return x / y, or zero where both are zero."""
    return x / (y + ((x == 0) & (y == 0)))


polygamma: Primitive = elementwise(
    "polygamma",
    _polygamma,
    None,
    lambda g, x, order: g * polygamma(x, order=order + 1),
    promote=promotion.inexact,
)
psi = _special("psi", None, lambda g, x: g * polygamma(x, order=1))
SCIPY["ndtr"] = activation(
    "ndtr",
    lambda x: 0.5 * erfc(x * -math.sqrt(0.5)),
    "0.5f * amp::erfc(x * -0.70710678f)",
    lambda g, x: g * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
)
erfinv: Primitive = _special(
    "erfinv", None, lambda g, x: g * np.exp(erfinv(x) ** 2) * (math.sqrt(math.pi) / 2)
)
_special("ndtri", None, lambda g, out: g * np.exp(0.5 * out * out) * math.sqrt(2 * math.pi))
_special(
    "log_ndtr", None, lambda g, x, out: g * np.exp(-0.5 * x * x - out) / math.sqrt(2 * math.pi)
)
_special("gammaln", None, lambda g, x: g * psi(x))
_special("logit", None, lambda g, x: g / (x * (1 - x)))
_special(
    "log_expit", "amp::minimum(x, 0.0f) - log1pf(amp::exp(-fabsf(x)))", lambda g, x: g * sigmoid(-x)
)
_special("entr", None, lambda g, x: -g * (1 + np.log(x)))
_special(
    "rel_entr", None, lambda g, x, y: g * (1 + np.log(x / y)), lambda g, x, y: -g * _quotient(x, y)
)
_special("xlogy", None, lambda g, y: g * np.log(y), lambda g, x, y: g * _quotient(x, y))
_special("xlog1py", None, lambda g, y: g * np.log1p(y), lambda g, x, y: g * _quotient(x, 1 + y))
