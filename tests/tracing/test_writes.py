import numpy as np
import pytest

import amp
from tests.numerics import check_gradients

MIX = np.random.default_rng(3).shuffle
untouched = amp.autocast(enabled=False)


def through_views(x):
    y = x * 2
    row, flat = y[0], y.reshape(-1)
    y.T[1] += np.sin(row[:2])
    flat[2::3] *= row[0]
    y[y > 1] = 0.5
    np.add.at(y, (1, [0, 0, 2]), row)
    np.multiply(row, 3, out=y[1], where=row > 0)
    return y * np.exp(row)


def preallocated(x):
    states = np.zeros_like(x, shape=(4, 3))
    for t in range(1, 4):
        states[t] = np.tanh(states[t - 1] * x[0] + x[1])
    return states


def scalars_are_immutable(x):
    total = before = x.sum()
    total += 1
    return total * before


def aliases_see_the_write(x):
    y = alias = np.exp(x)
    y -= y.max()
    return alias


@pytest.mark.parametrize(
    "program", [through_views, preallocated, scalars_are_immutable, aliases_see_the_write]
)
def test_writes_give_numpys_values_and_the_right_gradients(program):
    x = np.random.default_rng(0).standard_normal((2, 3))
    np.testing.assert_allclose(untouched(program)(x), program(x), rtol=1e-14)
    np.testing.assert_allclose(amp.vjp(program, x)[0], program(x), rtol=1e-14)
    check_gradients(program, x, order=2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_write_reaches_the_callers_array_and_only_where_it_is_aimed(dtype):
    @amp.autocast("bfloat16")
    def store(cache, x):
        cache[1].T[:, :1] = (x @ x)[:, :1]

    cache = np.full((2, 2, 2), 0.1, dtype)
    expected = cache.copy()
    expected[1, 0] = 2
    store(cache, np.ones((2, 2)))
    np.testing.assert_array_equal(cache, expected)


def test_a_write_to_an_argument_does_not_disturb_the_gradient():
    def loss(w, state):
        before = (w * state).sum()
        state[:] = w
        return before + (state * state).sum()

    state = np.array([5.0, 7.0])
    np.testing.assert_array_equal(amp.grad(loss)(np.array([1.0, 2.0]), state), [7, 11])
    np.testing.assert_array_equal(state, [1, 2])


def test_a_write_to_a_closure_array_does_not_disturb_the_gradient():
    buffer = np.zeros(2)

    def loss(w):
        total = 0
        for step in (1, 10):
            buffer[:] = step
            total = total + (w * buffer).sum()
        return total

    np.testing.assert_array_equal(amp.grad(loss)(np.ones(2)), 11)


def test_a_write_takes_the_rules_dtype_even_through_a_view():
    @amp.autocast("float16")
    def masked(x):
        scores = x @ x
        scores[0][1:] = -1e9
        return scores

    expected = np.array([[2, -1e9], [2, 2]], np.float32)
    np.testing.assert_array_equal(masked(np.ones((2, 2))), expected, strict=True)


def add_one(x, *_):
    x += 1
    return x.sum()


def while_lent(x):
    plain = x.view()[1:]
    return add_one(x), plain


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda a: amp.grad(add_one)(a), "gradient is being taken"),
        (lambda a: amp.grad(add_one, 1)(a, a), "shares memory"),
        (lambda a: untouched(add_one)(a[:2], a[1:]), "shares memory"),
        (lambda a: untouched(add_one)(np.broadcast_to(a, (2, 3))), "read-only"),
        (lambda a: untouched(lambda x: add_one(amp.stop_gradient(x)))(a), "stop_gradient"),
        (lambda a: amp.autocast(level="O2")(add_one)(a[None]), "level O2"),
        (
            lambda a: untouched(lambda x, mix: mix(x))(a[:, None], MIX),
            "shuffled",
        ),
        (lambda a: untouched(while_lent)(a), "would not see the write"),
    ],
)
@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_a_write_that_cannot_be_honoured_raises_and_changes_nothing(call, reason):
    array = np.zeros(3)
    with pytest.raises(amp.TracingError, match=reason):
        call(array)
    assert not array.any()


def test_an_integer_array_refuses_a_float_in_place():
    with pytest.raises(TypeError, match="cannot cast"):
        untouched(lambda n: n.__iadd__(0.5))(np.arange(3))


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [("f4", "i8", "f4"), ("c8", "f4", "c8"), ("f4", "f8", "f4"), ("f2", "f8", "f4")],
)
def test_under_autocast_a_copy_keeps_its_targets_kind(target, source, expected, recording):
    @amp.autocast("float32")
    def copy(a, b):
        buffer = a.copy()
        np.copyto(buffer, b)
        buffer[0] = 0.5
        return buffer

    arrays = np.zeros(2, target), np.full(2, 70000, source)
    found = amp.check_nan_inf(copy)(*arrays) if recording else copy(*arrays)
    np.testing.assert_array_equal(found, np.array([0.5, 70000], expected), strict=True)
