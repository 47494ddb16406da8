"""A buffer is a real array for as long as that is safe, and raises once it is not."""

import ctypes
import functools
import pickle
import zlib

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import amp
from tests.numerics import check_gradients

X = np.array([[1, 2], [3, 4]], np.float32)
untouched = amp.autocast(enabled=False)


def test_a_constant_keeps_float64_and_all_of_an_arrays_interface():
    def use(x):
        table = np.zeros((3, 2))
        np.random.default_rng(0).random(out=table)
        np.random.default_rng(0).shuffle(table)
        table.flat[0] += 1e-12
        grown = np.ones(2)
        grown.resize(3)
        table.flags.writeable = False
        flat, kind = table.flat, type(table)
        grown = [grown, next(flat), flat.index, flat.coords, table.flat > 0.5, kind in [np.ndarray]]
        seen = [zlib.crc32(table), repr(table), table.flags.writeable, (table / 3).tolist(), grown]
        return x @ x, [*seen, type(pickle.loads(pickle.dumps(table))), table.sum()]

    np.testing.assert_equal(amp.autocast(use)(X)[1], use(X)[1])


def test_c_code_reads_and_writes_a_buffer_that_has_no_gradient():
    def use(x):
        grid = np.zeros((2, 2))
        grid[0] = (x @ x)[0]
        np.random.default_rng(0).random(out=grid[1])
        scipy.ndimage.maximum_filter(grid.copy(), 2, output=grid[:, ::-1])
        return grid * 2, grid[1, 1], zlib.crc32(np.asarray(x @ x) + 1)

    for actual, expected in zip(amp.autocast(use)(X), use(X), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [None, np.float64])
def test_probabilities_can_be_normalised_and_sampled(dtype):
    def sample(w, rng):
        p = np.asarray(np.exp(w @ w[0]), dtype) ** 0.7
        p /= p.sum()
        filled = np.zeros(len(p))
        for k in range(len(p)):
            filled[k] = w[k] @ w[k]
        return rng.choice(len(p), p=p), rng.choice(len(p), p=filled / filled.sum())

    rng = np.random.default_rng(0)
    for w in rng.normal(size=(20, 7, 3)):
        assert set(amp.autocast(sample)(w, rng)) <= set(range(7))


def test_converted_arrays_and_filled_buffers_multiply_in_16_bits():
    def products(x):
        filled = np.empty((2, 2))
        filled[:] = x
        return np.asarray(x) @ np.array(x, dtype=float), filled.dot(filled), np.array(list(x)) @ X

    for result in amp.autocast("bfloat16")(products)(X):
        assert result.dtype.name == "bfloat16"
        np.testing.assert_array_equal(result, X @ X)


def test_the_dtype_of_a_conversion_is_obeyed():
    def convert(x):
        single, double = np.array(x @ x, dtype=np.float32), np.array(x, dtype=np.float64)
        return single * 1e3 * 1e3, (double + 1e9) - 1e9, double @ np.linalg.inv(double)

    for actual, expected in zip(amp.autocast(convert)(X), convert(X), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_constant_times_a_matrix_is_their_product():
    product = untouched(lambda x: np.ones((2, 2)) * np.asmatrix(X))(X)
    np.testing.assert_array_equal(product, np.ones((2, 2)) @ X)


def test_a_buffer_that_was_made_read_only_takes_no_traced_write():
    def write(w):
        x = np.zeros((2, 2))
        x.setflags(write=False)
        x[:] = w

    with pytest.raises(ValueError, match="read-only"):
        amp.vjp(write, X)


def test_an_emptied_buffer_keeps_its_shape_and_shows_no_old_values():
    def look(w):
        x = np.ones((2, 2))
        pointer = (ctypes.c_double * 4).from_address(x.__array_interface__["data"][0])
        x[:] = w
        return x, (np.broadcast(x, 1).shape, pointer[0])

    shape, seen = amp.vjp(look, X, has_aux=True)[2]
    assert shape == (2, 2)
    assert np.isnan(seen)


def test_the_audit_finds_a_fault_on_either_side_of_a_buffer():
    def model(x):
        rows = np.zeros((2, 2))
        for t in range(2):
            rows[t] = x[t] @ x
        return np.asarray(rows) @ np.asarray(rows)

    assert amp.audit(model, X * 10).findings[0].place.text.startswith("return")
    assert amp.audit(model, X * 100).findings[0].place.text.startswith("rows[t]")


def filled(w):
    x = np.zeros((2, 2))
    x[0] = w[0]
    return x


def stored_in_a_plain_array(w):
    X.copy()[:] = filled(w)


def seen_through_a_plain_view(w):
    x = np.zeros(2)
    view = x.view()
    x[:] = w[0]
    return view


@pytest.mark.parametrize("run", [lambda f: amp.vjp(f, X), lambda f: amp.compile(f)(X)])
@pytest.mark.parametrize(
    "use",
    [
        stored_in_a_plain_array,
        seen_through_a_plain_view,
        lambda w: X.dot(filled(w)),
        lambda w: scipy.stats.rankdata(filled(w)),
        lambda w: np.longdouble(filled(w)),
        lambda w: filled(w).tobytes(),
        lambda w: X.copy().__iadd__(filled(w)),
    ],
)
def test_a_read_that_would_lose_the_trace_raises_with_the_line(use, run):
    with pytest.raises(amp.TracingError, match=r"test_buffers.py:\d+"):
        run(use)


def test_a_library_cannot_take_the_layout_of_an_emptied_buffer_for_that_of_its_memory():
    code = compile("lambda x: x.flags.c_contiguous", "/site-packages/jit/typeof.py", "eval")
    assert amp.vjp(lambda w: filled(w).flags.c_contiguous, X)[0]
    with pytest.raises(amp.TracingError, match="read as a plain one"):
        amp.vjp(lambda w: eval(code)(filled(w)), X)


def test_a_buffer_is_shuffled_unless_it_has_a_gradient():
    def shuffled(w):
        x = np.zeros((6, 2))
        x[2:4] = w @ w
        np.random.default_rng(1).shuffle(x)
        return x

    np.testing.assert_array_equal(amp.autocast(shuffled)(X), shuffled(X))
    with pytest.raises(amp.TracingError, match="cannot be shuffled"):
        amp.vjp(shuffled, X)


def test_what_is_returned_or_stored_on_an_argument_is_a_plain_array():
    def use(w, state):
        state.update(filled=filled(w), constant=np.ones(2))
        return state["filled"].sum(), np.zeros(2)

    _, aux = amp.grad(use, has_aux=True)(X, state := {})
    assert {type(x) for x in (aux, *state.values())} == {np.ndarray}
    np.testing.assert_array_equal(state["filled"], [[1, 2], [0, 0]])


def test_a_buffer_that_outlives_the_call_acts_as_its_values():
    kept = []
    amp.grad(lambda w: kept.append(filled(w)) or kept[0].sum())(X)
    np.testing.assert_array_equal(np.array(kept[0]), [[1.0, 2], [0, 0]], strict=True)
    assert {type(kept[0] + 1), type(kept[0][0])} == {np.ndarray}
    np.testing.assert_array_equal(amp.grad(lambda x: (x * x).sum())(kept[0]), [[2, 4], [0, 0]])


def test_a_cached_table_is_a_constant_of_every_later_call():
    @functools.cache
    def table():
        made = np.zeros((2, 2))
        made[0] = 3
        return made

    def loss(w):
        return (table() * w).sum()

    for gradient in (amp.compile(amp.grad(loss)), amp.grad(loss), amp.grad(amp.compile(loss))):
        np.testing.assert_array_equal(gradient(X), [[3, 3], [0, 0]])
    with pytest.raises(amp.TracingError, match="lose its gradient"):
        amp.grad(lambda w: table().__iadd__(w).sum())(X)


def test_a_buffer_passes_through_amps_own_functions():
    doubled = amp.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * filled(x), filled(x)), lambda _, g: (2 * filled(g),))

    def add_one(x):
        x[1] += 1
        return (x * x).sum()

    def loss(w):
        x = filled(w)
        inner = amp.grad(lambda y: (y**3).sum())(x).sum()
        total = amp.compile(add_one)(x) + untouched(add_one)(x) + amp.recompute(add_one)(x)
        return total + inner + x.sum() + doubled(filled(w)).sum() + amp.stop_gradient(x).sum()

    for gradient in (amp.grad(loss), amp.compile(amp.grad(loss))):
        np.testing.assert_allclose(gradient(X), [12 * X[0] + 3, [0, 0]])


VIEWS = [
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x.reshape(-1),
    lambda x: x[None],
    lambda x: x.copy(),
    lambda x: x * 0.5,
    lambda x: np.asarray(x),
    lambda x: np.array(x),
]
STEPS = st.lists(st.tuples(st.integers(0, len(VIEWS) + 3), st.integers(0, 9)), max_size=12)


@given(STEPS)
def test_random_views_and_writes_alias_as_numpys_do(steps):
    def program(w):
        arrays = [np.ones((3, 2)), np.array(amp.stop_gradient(w) * 0 + 1)]
        for kind, which in steps:
            x = arrays[which % len(arrays)]
            if kind < len(VIEWS):
                arrays.append(VIEWS[kind](x))
            elif kind == len(VIEWS):
                x[0] = which
            elif kind == len(VIEWS) + 1:
                x += 1
            elif kind == len(VIEWS) + 2:
                x *= w[0, 1]
            else:
                x[-1] = w[1, 0] * arrays[0].sum()
        return np.concatenate([x.ravel() for x in arrays]) * w[0, 0]

    w = X.astype(float) / 4
    float32 = amp.autocast("float32")(program)
    for run in (untouched(program), float32, amp.make_graph(program)(w)):
        np.testing.assert_allclose(run(w), program(w), rtol=1e-5)
    check_gradients(program, w)
