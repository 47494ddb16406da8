"""A slice may start at a traced integer, and a write to an argument is done in place."""

import tracemalloc

import numpy as np
import pytest

import amp
from amp import backends
from amp.base.devices import to_host

SHAPE = (3, 8, 4)
READS = [
    "x[:, t : t + 1]",
    "x[1, t : t + 3, ::-1]",
    "x[..., t : 3 + t, :]",
    "x[None, :, t - 1 : t + 1]",
    "x[:, 2 * t - t : (t + 1) * 3 - t * 2 : 2]",
    "x[:, t % 3 : t % 3 + 2]",
    "x[:, -t - 2 : -t]",
    "x[:, t : t]",
    "x[[2, 0], t : t + 2, [1, 1]]",
    "x[np.array([True, False, True]), t : t + 2]",
    "x[t // 2, t : t + 2, t // 2 : t // 2 + 2]",
    "x[0, :, 0][t : t + 2]",
    "x[2, t]",
]
WRITES = [
    *(f"{read} = y[0]" for read in READS),
    "x[:, t : t + 2] = y",
    "x[1, t : t + 2] *= y",
    "keys, values, _ = x; keys[t : t + 1] = y; values[t] = keys[t] + values[t - 1]",
    "w = x[:, t : t + 2]; w[0] = y; x[1] += 1; y = y * w.sum()",
    "old = x[0].copy(); x[0, t] = y; y = old",
    "old = x * 2; x[0, t] = y; y = old + x",
    "x[:, t : t + 2] = x[:, 1:3]",
    "x[1:] = x[:-1]; x[0, t] = y",
    "x.reshape(-1, 4)[t : t + 2] = y",
    "x.T[:, t : t + 1] = y[:, None, None]",
    "x[0, t] = y; y = x.copy(); x[1, t] = 0",
    "x[0, t] = y; y = x.copy()",
    "t += 1; x[0, t : t + 1] = y",
]
PROGRAMS = [*(f"y = {read} * y[0]" for read in READS), *WRITES]


def function_of(text):
    scope = {"np": np}
    exec(f"def function(x, y, t):\n    {text}\n    return y", scope)
    return scope["function"]


def arguments(t, dtype=np.float32):
    rng = np.random.default_rng(t % 100)
    return (
        rng.integers(-4, 5, SHAPE).astype(dtype),
        rng.integers(1, 5, 4).astype(dtype),
        np.array(t),
    )


def assert_acts_like(ours, function, given, upload=np.copy):
    copies = list(map(upload, given))
    found, expected = ours(*copies), function(*given)
    for x, y in zip((found, *copies), (expected, *given), strict=True):
        np.testing.assert_array_equal(to_host(x), y, strict=True)


def peak_of(compiled, *given):
    """Return the most bytes that a replay holds at once."""
    with backends.use("cpu"):
        compiled(*given)
        tracemalloc.start()
        compiled(*given)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak


@pytest.mark.parametrize("text", PROGRAMS)
def test_one_recording_reads_and_writes_as_numpy_does(backend, text):
    function, recordings = function_of(text), []
    compiled = amp.compile(lambda *given: (recordings.append(None), function(*given))[1])
    for t in (1, 5, 3):  # float64 builds no kernel
        assert_acts_like(compiled, function, arguments(t, np.float64))
    assert len(recordings) == 1


@pytest.mark.parametrize("text", PROGRAMS)
def test_a_graph_holds_for_other_starts(reference_backend, text):
    function = function_of(text)
    assert_acts_like(amp.make_graph(function)(*arguments(1)), function, arguments(4))


@pytest.mark.parametrize("text", PROGRAMS)
def test_gradients_equal_those_at_a_python_integer(reference_backend, text):
    function = function_of(text)

    def loss(pair, t):
        x = pair[0] * 1
        return (function(x, pair[1], t + 0) ** 2).sum() + (x**2).sum()

    inside, outside = amp.compile(amp.grad(loss)), amp.grad(amp.compile(loss))
    for x, y, t in (arguments(2), arguments(5)):
        np.testing.assert_equal(
            [inside((x, y), t), outside((x, y), t)], [amp.grad(loss)((x, y), int(t))] * 2
        )


def cached(x, y, t):
    keys, values, _ = x
    keys[t : t + 1], values[t] = y, -y
    return (keys @ y) @ values + x[2, t : t + 2].sum(0)


def test_fused_kernels_see_the_writes_and_give_the_gradient():
    def loss(x, y, t):
        return cached(x * 1, y, t).sum() + x[0, :, 0][t : t + 2].sum()

    compiled, gradient = amp.compile(cached), amp.compile(amp.grad(loss))
    for t in (0, 6, -3):
        assert_acts_like(compiled, cached, arguments(t))
        x, y, start = arguments(t)
        np.testing.assert_array_equal(gradient(x, y, start), amp.grad(loss)(x, y, t))


@pytest.mark.parametrize("text", ["x[1][t] = y; y = x[1] * 2", "y = cached(x, y, t)"])
def test_on_a_gpu(cp, text):
    function = function_of(text)
    function.__globals__["cached"] = cached
    compiled, alive = amp.compile(function), []

    def upload(x):  # what stays alive keeps the next array from its address
        alive.append(cp.asarray(x))
        return alive[-1]

    for t in (1, 5, -3):
        assert_acts_like(compiled, function, arguments(t), upload)


def test_a_gradient_on_a_gpu(cp):
    def loss(x, y, t):
        return cached(x * 1, y, t).sum()

    x, y, t = arguments(3)
    found = amp.compile(amp.grad(loss))(*map(cp.asarray, (x, y, t)))
    np.testing.assert_array_equal(found.get(), amp.grad(loss)(x, y, 3))


@pytest.mark.parametrize("t", [7, 8, -1, -2, -9, np.int8(127)])
def test_a_slice_that_numpy_would_clip_raises_and_undoes_the_writes(backend, t):
    def function(x, t):
        x[0] = 1
        x[0, 2:4] += 2
        x[1, t : t + 2] = 3

    x = np.zeros(SHAPE)
    with pytest.raises(IndexError, match=r"has [01] elements in an axis of size 8") as error:
        amp.compile(function)(x, np.array(t))
    assert not x.any()
    assert "x[1, t : t + 2] = 3" in error.value.__notes__[0]


def test_a_clipped_slice_raises_even_if_only_its_shape_is_used(backend):
    with pytest.raises(IndexError, match="has 1 elements"):
        amp.compile(lambda x, t: x / len(x[t : t + 2]))(np.ones(4), np.array(3))


@pytest.mark.parametrize(
    "text", ["x[:t]", "x[t:]", "x[t : 2 * t]", "x[t + 2 : t : -1]", "x[1:t] = 0"]
)
def test_a_slice_of_no_fixed_length_is_refused(reference_backend, text):
    with pytest.raises(amp.TracingError, match=r"mask it with `np.arange"):
        amp.compile(function_of(text))(*arguments(1))
    graph = amp.make_graph(function_of(text))(*arguments(1))
    with pytest.raises(amp.TracingError, match="holds only for the call that made it"):
        graph(*arguments(1))


def test_a_bound_must_be_an_integer():
    with pytest.raises(TypeError, match="must be integers"):
        amp.compile(lambda x, t: x[t : t + 1])(np.ones(3), np.array(1.0))


@pytest.mark.parametrize(
    "text",
    [
        "x[1, t : t + 1] = y",
        "x[2, t] = y; x[:, t : t + 1] += 1",
        "for rows in x: rows[1:][t : t + 1] = y; y = y + rows[t]",
    ],
)
def test_a_write_to_an_argument_copies_only_what_it_changes(text):
    x = np.zeros((3, 1 << 16, 4))
    assert peak_of(amp.compile(function_of(text)), x, np.ones(4), np.array(5)) < x.nbytes / 100


@pytest.mark.parametrize(
    ("use", "in_place"),
    [("y[None] @ rows.T", True), ("y[None] @ rows.T + rows[t : t + 1, :1]", False)],
)
def test_float32_values_in_a_16_bit_cache_round_as_they_do_eagerly(use, in_place):
    text = f"for rows in x: rows[t : t + 1] = y[None] / 3; y = y + ({use})[0, t]"
    eager = amp.autocast("bfloat16")(function_of(text))
    compiled, y = amp.compile(eager), np.float32([1, 0, 0, 0])
    assert_acts_like(compiled, eager, (np.zeros((2, 1 << 12, 4), "bfloat16"), y, np.array(5)))
    x = np.zeros((16, 1 << 12, 4), "bfloat16")
    assert (peak_of(compiled, x, y, np.array(5)) < x.nbytes / 4) == in_place


@pytest.mark.parametrize("lay_out", [np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2]])
def test_a_write_reaches_an_argument_of_any_layout(lay_out):
    function, (x, y, t) = function_of("x[1, t : t + 2] = y"), arguments(2, np.float64)
    amp.compile(function)(ours := lay_out(x), y, t)
    function(x, y, t)
    np.testing.assert_array_equal(ours, x)


def test_shared_memory_is_refused_before_anything_is_written():
    x, t = np.zeros(SHAPE), np.array(1)
    with pytest.raises(amp.TracingError, match="shares memory"):
        amp.compile(function_of("x[0, t] = y + 1"))(x, x[2, 7, ::-1], t)
    assert not x.any()
