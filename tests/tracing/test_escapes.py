import math
import warnings

import numpy as np
import pytest

import amp

X = np.array([[1, 2], [3, 4]], np.float32)
OUTSIDE = np.zeros((2, 2))


def assigned(h):
    buffer = OUTSIDE.copy()
    buffer[:] = h
    return buffer


def accumulated(h):
    total = OUTSIDE.copy()
    total += h
    return total


def assigned_element(h):
    buffer = OUTSIDE[0].copy()
    buffer[0] = h[0, 0]
    return buffer


TO_ARRAYS = {
    "asarray in a library": lambda h: np.require(h, requirements="E"),
    "ufunc of a list": lambda h: np.negative([h, h]),
    "plain.dot": lambda h: X.dot(h),
    "assignment": assigned,
    "in-place operator": accumulated,
    "attribute": lambda h: h.view(),
    "objects": lambda h: h.astype(object),
    "no rule": lambda h: np.nanmedian(h, 0),
    "no rule for a ufunc": lambda h: np.spacing(h),
    "no rule for an argument": lambda h: np.pad(h, 1, "mean"),
}
TO_NUMBERS = {
    "math": lambda h: h * math.gamma(h[0, 0]),
    "float": lambda h: h * float(h[0, 0]),
    "element": assigned_element,
}


@pytest.mark.parametrize("escape", TO_ARRAYS.values(), ids=TO_ARRAYS)
def test_under_autocast_an_escape_gives_float32_and_warns_once_per_line(escape):
    function = amp.autocast(lambda x: escape(x @ x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(X), function(X)]
    assert [(w.category, w.filename) for w in caught] == [(amp.PrecisionWarning, __file__)]
    np.testing.assert_array_equal(results[1], escape(X @ X), strict=True)


@pytest.mark.parametrize("escape", (TO_ARRAYS | TO_NUMBERS).values(), ids=TO_ARRAYS | TO_NUMBERS)
def test_under_a_gradient_an_escape_raises_with_the_line(escape):
    with pytest.raises(amp.TracingError, match=r"(?s)test_escapes.py:\d+ .*lose its gradient.*\^"):
        amp.grad(lambda x: escape(x).sum())(X)


def test_strides_that_may_be_written_out_for_float64_are_refused():
    def loss(x):
        return np.lib.stride_tricks.as_strided(x, (2,), (8,)).sum()

    with pytest.raises(amp.TracingError, match="lose its gradient"):
        amp.grad(amp.autocast(loss))(X.astype(float))


def test_what_carries_no_gradient_may_escape():
    def loss(x, data):
        order = np.asarray(x.argmax(0))
        text = f"{x.sum():.1f} {x[0]}"
        factor = np.asarray(data)[order] * float(amp.stop_gradient(x)[0, 1])
        return (x * factor).sum() * np.allclose(x, X), text

    gradient, text = amp.grad(loss, has_aux=True)(X, np.array([5.0, 7.0]))
    np.testing.assert_array_equal(gradient, 14)
    assert text == "10.0 [1. 2.]"


def test_linalg_runs_in_float32_without_a_warning():
    values = amp.autocast(lambda x: np.linalg.eigvals(x @ x))(X)
    np.testing.assert_array_equal(values, np.linalg.eigvals(X @ X), strict=True)


@pytest.mark.parametrize(
    "escape",
    [
        lambda w: np.array(w, dtype=object),
        lambda w: np.asarray([w[0], w[1, :1]], dtype=object)[0],
        lambda w: w.astype(object),
        lambda w: w.astype([("value", float)])["value"],
    ],
)
def test_an_array_of_objects_or_records_does_not_drop_a_gradient(escape):
    with pytest.raises(amp.TracingError, match=r"test_escapes\.py.*would lose its gradient"):
        amp.grad(lambda w: escape(w).sum())(np.ones((2, 2)))


def test_an_assertion_of_numpys_may_look_at_a_differentiated_array():
    def loss(x, expected):
        np.testing.assert_allclose(x @ x, expected)
        return x.sum()

    np.testing.assert_array_equal(amp.grad(amp.autocast(loss))(X, X @ X), 1)
    with pytest.raises(AssertionError):
        amp.grad(loss)(X, X)
