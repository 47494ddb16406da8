"""A compiled function does what the function would do now, or says why it cannot."""

import functools
import re
import sys
import threading
import types

import numpy as np
import pytest

import amp
from amp import backends
from amp.compiling import budget
from amp.compiling import compile as compiling

pytestmark = pytest.mark.usefixtures("reference_backend")

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TABLE = np.ones(3, np.float32)
LOG = []


def counted(function):
    calls = []

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    return amp.compile(wrapper), calls


def test_new_values_replay_and_new_shapes_record():
    f, calls = counted(lambda x, scale=1: x * scale + 1)
    assert [f(X).sum(), f(2 * X).sum(), len(calls)] == [21, 36, 1]
    assert [f(X[0]).sum(), f(X.astype(int)).dtype, f(X, scale=2).sum(), len(calls)] == [
        6,
        int,
        36,
        4,
    ]
    assert [f(X, scale=2).sum(), f(X).sum(), len(calls)] == [36, 21, 4]


def test_python_values_that_are_equal_but_differ_are_told_apart():
    f = amp.compile(lambda x, y: x * y)
    ones = np.ones(1, np.int8)
    assert [f(ones, y).dtype for y in (1, 1.0, np.float32(1))] == [np.int8, np.float64, np.float32]
    assert [np.signbit(f(ones, y)[0]) for y in (0.0, -0.0)] == [False, True]


def test_one_array_given_twice_is_not_taken_for_two():
    f = amp.compile(lambda x, y: x - y)
    assert (f(X, X).sum(), f(X, 2 * X).sum()) == (0, -15)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on a traced value"),
        (lambda x: x[x > 1], "shape that depends on the data"),
        (lambda x: np.nonzero(x), "no rule for nonzero"),
        (lambda x: x[: x.argmax()], "length that depends on the data.*mask it"),
        (lambda x: float(x.sum()), "becomes a Python number"),
        (lambda x: x.argmax(0).tolist(), "becomes a Python number"),
        (lambda x: X.dot(x.T), "becomes a plain one"),
        (lambda x: TABLE[x.argmax(-1)], "pass it as an argument"),
        (lambda x: TABLE[x.argmax() : x.argmax() + 1], "pass that array as an argument"),
        (lambda x: np.add(x[0], 1, out=X[0].copy()), "written into a plain one"),
    ],
)
def test_looking_at_a_value_raises_with_the_line(function, cause):
    line = f"test_staleness.py:{function.__code__.co_firstlineno} "
    with pytest.raises(amp.TracingError, match=f"(?s)^{line}.*{cause}"):
        amp.compile(function)(X)


def test_code_may_branch_on_shapes_and_constants():
    f = amp.compile(lambda x: x * 2 if len(x) == 2 and np.ones_like(x).sum() == 6 else x)
    np.testing.assert_array_equal(f(X), 2 * X)


def test_text_shows_no_value():
    assert (
        amp.compile(lambda x: f"{x.sum():.2f} {x}")(X) == "Tracer(float32[]) Tracer(float32[2,3])"
    )


def test_a_tracer_that_leaks_out_has_no_value():
    amp.compile(lambda x: LOG.append(x + 1))(X)
    with pytest.raises(amp.TracingError, match="has no value"):
        LOG.pop() + 1


def test_results_are_not_overwritten_and_share_nothing():
    constant = np.ones(3)
    f = amp.compile(lambda x: (x + 1, x + 1, x[0], constant))
    with backends.use("cpu"):
        first = f(X)
        for result in f(10 * X):
            result[...] = -1
        np.testing.assert_equal([first, f(X)], [(X + 1, X + 1, X[0], np.ones(3))] * 2)
    assert not np.shares_memory(first[0], first[1])


class Model:
    def __init__(self):
        self.w, self.mean, self.training = np.ones(3, np.float32), np.zeros(3, np.float32), True

    def forward(self, x):
        if self.training:
            self.mean += x.mean(0)
            self.last = {"sum": x.sum()}
        return (x * self.w).sum()

    compiled = amp.compile(forward)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.compiled,
        lambda model: amp.compile(model.forward),
        lambda model: amp.compile(amp.autocast("float32")(model.forward)),
        lambda model: amp.compile(functools.partial(Model.forward, model)),
    ],
)
def test_arrays_on_self_are_read_and_written_at_each_call(wrap):
    model = Model()
    forward, mean = wrap(model), model.mean
    for n in range(1, 2 * budget.WARN_AT):  # it would warn if it recorded them all
        model.w = np.full(3, n, np.float32)
        assert forward(X + n) == n * (15 + 6 * n)
        assert model.last == {"sum": 15 + 6 * n}
    assert model.mean is mean
    np.testing.assert_array_equal(mean, sum((X + k).mean(0) for k in range(1, n + 1)))
    model.training, before = False, mean.copy()
    forward(X)
    np.testing.assert_array_equal(mean, before)


def test_a_failed_recording_leaves_the_arguments_as_they_were():
    def spoil(state):
        state["x"] += 1
        state["y"] = state.pop("x")
        return bool(state["y"].sum())

    state = {"x": (x := X.copy())}
    with pytest.raises(amp.TracingError):
        amp.compile(spoil)(state)
    assert list(state) == ["x"]
    assert state["x"] is x
    np.testing.assert_array_equal(x, X)


def test_a_write_to_memory_that_two_arguments_share_is_refused():
    f, x = amp.compile(lambda x, y: np.add(x, 1, out=x) + y), np.zeros(4)
    assert f(x[:2], x[2:]).tolist() == [1, 1]
    with pytest.raises(amp.TracingError, match="shares memory"):
        f(x[:2], x[1:3])


@pytest.mark.parametrize("is_recorded_apart", [False, True])
def test_a_write_to_an_argument_is_seen_through_a_captured_array(is_recorded_apart):
    captured = np.zeros(5, np.float32)

    @amp.compile
    def count(x):
        x[0] += 1
        return captured.sum() + x.sum()

    if is_recorded_apart:
        assert count(np.zeros(3, np.float32)) == 1
    assert [count(captured[1:4]) for _ in range(3)] == [2, 4, 6]


def test_a_changed_closure_array_is_honoured():
    w = np.ones(3, np.float32)
    f = amp.compile(lambda x: (x * (w * 2)).sum())  # NumPy multiplies before amp sees it
    assert f(X) == 30
    w[...] = 2
    assert f(X) == 60
    w = np.zeros(3, np.float32)
    assert f(X) == 0


def scaled_by_table(x):
    return x * -TABLE


NESTED = amp.compile(amp.keep_fp32(scaled_by_table))


class Layer:
    def __call__(self, x):
        return scaled_by_table(x)


@pytest.mark.parametrize(
    "function", [lambda x: scaled_by_table(x), Layer(), lambda x: Layer()(x), lambda x: NESTED(x)]
)
def test_so_is_a_global_that_another_function_reads(function, monkeypatch):
    f = amp.compile(function)
    assert f(X).sum() == -15
    monkeypatch.setattr(sys.modules[__name__], "TABLE", 2 * TABLE)
    assert f(X).sum() == -30


def test_so_are_arrays_in_modules_defaults_and_caches():
    config = types.ModuleType("config")
    config.shift, default = {"by": np.ones(3)}, np.ones(3)
    cached = functools.cache(lambda: np.ones(3))
    f = amp.compile(lambda x, y=default: (x + -config.shift["by"] + -y + cached()).sum())
    assert f(X) == 9
    config.shift["by"] = np.zeros(3)
    assert f(X) == 15
    default[...] = 0
    assert f(X) == 21
    cached()[...] = 0
    assert f(X) == 15


def test_an_argument_that_is_also_closed_over_stays_two_things():
    inner = amp.autocast("float32")(np.subtract)
    f = amp.compile(lambda x: inner(x, TABLE).sum())
    assert (f(TABLE), f(3 * TABLE)) == (0, 6)


def test_a_gradient_through_a_closure_is_refused_and_not_lost():
    with pytest.raises(amp.TracingError, match="comes from a closure"):
        amp.grad(lambda w: amp.compile(lambda x: (x * w).sum())(X))(TABLE)


def noisy(x, rng):
    x = amp.ops.dropout(x, 0.5, rng=rng) + rng.standard_normal(x.shape, np.float32)
    return x[rng.permutation(len(x))] * (rng.random(x.shape) < 0.7)


def test_a_generator_draws_what_it_would_draw_eagerly():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    f, calls = counted(noisy)
    for _ in range(3):
        np.testing.assert_array_equal(f(X, ours), noisy(X, theirs))
    assert (len(calls), ours.random()) == (1, theirs.random())


@pytest.mark.parametrize(
    "function",
    [lambda x, rng: rng.normal(x), lambda x, rng: rng.spawn(1), lambda x, rng: rng.bit_generator],
)
def test_draws_that_cannot_be_made_beforehand_are_refused(function):
    with pytest.raises(amp.TracingError, match="cannot be compiled"):
        amp.compile(function)(X, np.random.default_rng(0))


def test_an_argument_that_could_change_unseen_is_refused():
    with pytest.raises(TypeError, match="could not tell if buffer, a bytearray, had changed"):
        amp.compile(lambda x, buffer: x)(X, bytearray(3))


def test_the_autocast_around_it_is_part_of_its_signature():
    f = amp.compile(np.matmul)
    found = [amp.autocast(name)(f)(X, X.T).dtype.name for name in ("float16", "bfloat16")]
    assert [*found, f(X, X.T).dtype.name] == ["float16", "bfloat16", "float32"]


def test_frequent_recording_warns_of_its_cause_and_the_cache_is_bounded():
    f, calls = counted(lambda x, step: x + step)
    with pytest.warns(RuntimeWarning, match="10 times, this time because step changed from 8 to 9"):
        sums = [f(X, step).sum() for step in range(compiling.MOST_RECORDS + 1)]
    assert sums == [15 + 6 * step for step in range(len(calls))]
    f(X, 1), f(X, 0)
    assert len(calls) == compiling.MOST_RECORDS + 2


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        ([X, X], "xs.1 changed from float32[2,3] with strides (12, 4) to the same object as xs.0"),
        ([X, np.lib.stride_tricks.as_strided(-X, writeable=False)], "to read-only float32[2,3]"),
        ([X, -X, [1, 2]], "xs.2 was added"),
    ],
)
def test_the_warning_says_how_the_arguments_differ(last, reason):
    f = amp.compile(lambda xs: xs[0] + 1)
    for number in range(budget.WARN_AT - 2):
        f([X, number])
    f([X, -X])
    with pytest.warns(RuntimeWarning, match=re.escape(reason)):
        f(last)


def test_the_keys_true_and_one_do_not_share_a_recording():
    f = amp.compile(lambda table: [x * (key is True) for key, x in table.items()])
    assert [f({key: X})[0].sum() for key in (1, True)] == [0, 15]


def test_an_index_out_of_bounds_raises_at_each_call():
    f = amp.compile(amp.ops.cross_entropy)
    with backends.use("cpu"):
        f(X, np.array([0, 2]))
        with pytest.raises(IndexError, match="3 is out of bounds") as error:
            f(X, np.array([0, 3]))
    assert "test_staleness.py" in error.value.__notes__[0]


def test_threads_share_a_compiled_function():
    f, found = amp.compile(lambda x: (x @ x.T).sum(0) + 1), {}

    def work(n):
        x = np.full((70, 50), n, np.float32)
        found[n] = {f(x)[0] for _ in range(50)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {n: {3500 * n * n + 1} for n in range(4)}


def test_ops_in_a_thread_that_the_function_starts_are_recorded():
    def function(x):
        results = []
        thread = threading.Thread(target=lambda: results.append(x * 2))
        thread.start()
        thread.join()
        return results[0].sum()

    f = amp.compile(function)
    assert (f(X), f(X + 1)) == (30, 42)


def test_an_array_that_comes_where_there_was_none_is_honoured():
    layers, mask, mean = [TABLE], None, X.mean()

    def function(x):
        for w in layers:
            x = x * -w
        return (x if mask is None else x * -mask).sum() - mean

    f = amp.compile(function)
    assert f(X) == function(X)
    layers.append(2 * TABLE)
    assert f(X) == function(X)
    mask = np.arange(3)
    assert f(X) == function(X)
    mean = X.max()
    assert f(X) == function(X)


class Finalised:
    def __del__(self):
        pass


def test_so_is_one_in_an_object_that_amp_cannot_copy():
    holder, local, mapping = Finalised(), threading.local(), {"w": TABLE}
    holder.w, local.w, proxy = TABLE, TABLE, types.MappingProxyType(mapping)
    f = amp.compile(lambda x, holder: (x * -holder.w * -local.w * -proxy["w"]).sum())
    assert f(X, holder) == -15
    for factor, change in [(2, vars(holder)), (4, vars(local)), (8, mapping)]:
        change["w"] = 2 * TABLE
        assert f(X, holder) == -15 * factor


def test_another_threads_draws_are_not_taken_for_the_functions():
    asked, drawn = threading.Event(), threading.Event()

    def load():
        asked.wait()
        np.random.rand()  # noqa: NPY002
        drawn.set()

    loader = threading.Thread(target=load)
    loader.start()
    assert amp.compile(lambda x: (asked.set(), drawn.wait(), x.sum())[-1])(X) == 15
    loader.join()


def test_a_differentiated_closure_array_cannot_pass_through_as_a_constant():
    with pytest.raises(amp.TracingError, match="comes from a closure"):
        amp.grad(lambda w: amp.compile(lambda x: (x, w))(X)[1].sum())(TABLE)


def test_a_write_to_an_activation_reaches_it_with_its_gradient():
    def loss(w):
        h = X * w
        amp.compile(lambda h: np.multiply(h, h, out=h).shape)(h)
        return h.sum()

    np.testing.assert_array_equal(amp.grad(loss)(TABLE), 2 * (X * X).sum(0))


def test_a_function_that_asks_only_for_dtypes_compiles():
    assert amp.compile(lambda x: np.average(x, weights=x))(X) == np.float32(55 / 15)


def squares(params, x):
    return ((x * params["w"]) ** 2).sum()


def test_an_optimizers_scale_and_weights_are_read_at_each_call():
    def new_optimizer():
        scaler = amp.LossScaler(4, incr_every_n_steps=1)
        return amp.MixedPrecision(amp.optim.SGD(0.01), {"w": TABLE}, scaler=scaler)

    def function(x):
        scaled = amp.grad(lambda params: squares(params, x) * opt.scale)(opt.params)
        return scaled, squares(opt.master, x)

    f, calls = counted(function)
    for _ in range(2):
        opt = new_optimizer()
        for _ in range(3):
            np.testing.assert_equal(found := f(X), function(X))
            opt.step(found[0], scaled=True)
    assert (opt.scale, len(calls)) == (32, 2)


def test_a_training_step_cannot_be_compiled_whole():
    opt = amp.MixedPrecision(amp.optim.SGD(0.01), {"w": TABLE})
    with pytest.raises(
        amp.TracingError, match=r"(?s)minimize is called here.*Compile the loss alone"
    ):
        amp.compile(lambda: opt.minimize(squares, X).loss)()


def test_a_temporary_constant_causes_no_new_recording():
    recordings = []

    @amp.compile
    def shifted(x):
        recordings.append(None)
        return x + np.ones_like(x).T

    for _ in range(3):
        np.testing.assert_array_equal(shifted(np.eye(2)), np.eye(2) + 1)
    assert len(recordings) == 1
