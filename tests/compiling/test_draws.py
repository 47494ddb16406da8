"""Compiled and audited code draws the random numbers that plain NumPy would."""

# ruff: noqa: NPY002

import functools
import random
import threading
import types

import numpy as np
import pytest
import scipy.stats
from numpy.random import randn

import amp
from tests.compiling.programs import warned

pytestmark = pytest.mark.usefixtures("reference_backend", "seeded")

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
RNG, STATE, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
MODEL = types.SimpleNamespace(rng=RNG)
NORMAL = RNG.normal


def seed():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state
    for generator in (np.random, random, STATE, PYTHON):
        generator.seed(1)


def next_draws():
    return [generator.random() for generator in (np.random, random, RNG, STATE, PYTHON)]


@pytest.fixture
def seeded():
    states = np.random.get_state(), random.getstate()
    seed()
    yield
    np.random.set_state(states[0]), random.setstate(states[1])


def assert_draws_alike(function, call, *args):
    """`call` makes four calls of the compiled function, which must match those of `function`."""
    expected = [function(X, *args) for _ in range(4)], next_draws()
    seed()
    compiled = amp.compile(function)
    results = call(lambda: compiled(X, *args))
    np.testing.assert_allclose(results, expected[0], rtol=1e-6)
    assert next_draws() == expected[1]


def reseeded(x):
    before = np.random.rand(3)
    np.random.seed(7)
    return x * before + np.random.rand(3)


def restored(x, state=np.random.RandomState(7).get_state()):  # noqa: B008
    np.random.set_state(state)
    return x * randn(3)


def borrowed(x):
    state = np.random.get_state()
    noise = np.random.rand(3)
    np.random.set_state(state)
    return x * noise + np.random.rand()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (np.random.rand(*x.shape) > 0.5) + np.random.normal(0, 2, size=3),
        lambda x: x * randn(3) + RNG.random(3) + np.random.ranf() + randn(),
        lambda x: x[np.random.permutation(2)] + x[np.random.randint(2)],
        lambda x: x * np.random.choice(4, 3, p=np.ones(4) / 4) + np.random.normal(np.zeros(3)),
        lambda x: amp.grad(lambda x: (x * x * np.random.binomial(1, 0.5, 3)).sum())(x),
        reseeded,
        restored,
        lambda x: x * RNG.random(x.shape) + STATE.randn(3) - RNG.integers(9),
        lambda x: amp.ops.dropout(x, 0.5, rng=MODEL.rng),
    ],
)
def test_draws_are_fed_to_one_recording(function, recordings):
    assert_draws_alike(function, lambda f: [f() for _ in range(4)])
    assert len(recordings) == 1
    assert MODEL.rng is RNG
    assert type(RNG) is np.random.Generator


def test_so_are_those_of_a_random_state_among_the_arguments(recordings):
    assert_draws_alike(lambda x, s: x * s.randn(3), lambda f: [f() for _ in range(4)], STATE)
    assert len(recordings) == 1


def shuffled(x):
    order = [0, 1, 2]
    np.random.shuffle(order)
    RNG.shuffle(order)
    return x[:, order]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x * PYTHON.gauss(0, 1),
        lambda x: x * RNG.random() + NORMAL() + RNG.random(),
        lambda x: x * scipy.stats.norm.rvs(size=3),
        lambda x: x * RNG.random() if RNG.random() < 0.6 else -x,
        lambda x: x + X[STATE.randint(2)],
        lambda x: x + len(RNG.choice(["a", "bb"])),
        lambda x: RNG.normal(x),
        lambda x: x + x if np.random.rand() < 0.5 else -x,
        lambda x: np.random.seed(3) or x * scipy.stats.norm.rvs(size=3) + randn(3),
        lambda x: np.random.normal(x, 0.1) + np.random.choice(3, p=x[0] / 6),
        lambda x: x * np.random.default_rng(np.random.randint(99)).normal(),
        borrowed,
        shuffled,
    ],
)
def test_draws_that_cannot_be_fed_run_eagerly(function):
    assert_draws_alike(function, lambda f: warned(f, 4)[0])


def test_a_gradient_uses_the_draws_of_its_own_call(recordings):
    loss = amp.compile(lambda x: (x * randn(2, 3)).sum())
    found = [amp.grad(loss)(X), loss(X), amp.grad(loss)(X), loss(X)]
    seed()
    noise = randn(4, 2, 3)
    np.testing.assert_allclose(found[::2], noise[::2], rtol=1e-6)
    np.testing.assert_allclose(found[1::2], (X * noise[1::2]).sum((1, 2)), rtol=1e-6)
    assert len(recordings) == 2


def test_a_recording_that_raises_draws_nothing():
    expected = next_draws()
    seed()
    with pytest.raises(ValueError, match="broadcast"):
        amp.compile(lambda x: x * np.random.rand(3) * RNG.random(7))(X)
    assert next_draws() == expected


def test_another_thread_draws_plain_numbers_from_a_generator_that_is_being_recorded():
    drawn = []

    def function(x):
        thread = threading.Thread(target=lambda: drawn.append(RNG.random(2)))
        thread.start()
        thread.join()
        return x

    amp.compile(function)(X)
    np.testing.assert_array_equal(drawn, [np.random.default_rng(1).random(2)])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(2, 2),
        lambda: random.random() + PYTHON.random(),
        lambda: MODEL.rng.random((2, 2)) + STATE.rand(),
        lambda: NORMAL(3, 0.1),
    ],
)
def test_an_audit_replays_draws_and_leaves_the_generators_alone(draw, grad):
    expected = next_draws()
    seed()
    assert amp.audit(lambda w: (w @ w.T * draw()).sum(), X, grad=grad).passed
    assert next_draws() == expected


@pytest.mark.parametrize("run", [lambda f: f, amp.compile])
def test_a_normal_draw_has_a_gradient_in_its_mean_and_scale(run):
    def loss(p):
        noise = np.random.rand(2)
        noise += p[0]
        return np.random.normal(p[0], np.exp(p[1]), (3, 2)).sum() + noise.sum()

    p = np.array([[1.0, 2], [0, 0]])
    np.random.seed(0)
    expected = loss(p)
    np.random.seed(0)
    _, standard = np.random.rand(2), np.random.randn(3, 2)
    np.random.seed(0)
    value, gradient = run(amp.value_and_grad(loss))(p)
    np.testing.assert_allclose([value, *gradient.flat], [expected, 4, 4, *standard.sum(0)])


def five_calls(make, wrap, call=lambda f: [f() for _ in range(5)]):
    seed()
    function = wrap(make())
    return call(lambda: function(X)), next_draws()


def cached(make, cache=functools.cache):
    get = cache(make)
    return lambda x: x * get()


def cached_generator(cache):
    get = cache(lambda: np.random.default_rng(0))
    return lambda x: x * get().normal(size=3)


class Lazy:
    w = None

    def __call__(self, x):
        if self.w is None:
            self.w = randn(6).reshape(2, 3) / 2
            self.b = np.zeros(3)
            self.b[1:] = randn(2)
        self.mask = np.random.rand(3) < 0.7
        return (x * self.w + self.b) * self.mask


def captured(model):
    return lambda x: model(x)


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: cached(lambda: np.random.rand(2, 3) < 0.5), 2),
        (lambda: cached(lambda: np.random.rand(2, 3) < 0.5, functools.lru_cache), 2),
        (lambda: cached_generator(functools.cache), 2),
        (lambda: captured(Lazy()), 3),
    ],
)
def test_what_is_drawn_once_is_kept(make, count, recordings):
    np.testing.assert_equal(five_calls(make, amp.compile), five_calls(make, lambda f: f))
    assert len(recordings) == count


def test_a_lazy_weight_is_left_as_a_plain_array():
    amp.compile(captured(model := Lazy()))(X)
    seed()
    assert type(model.w) is np.ndarray
    np.testing.assert_array_equal(model.w, randn(2, 3) / 2)


def test_a_cleared_cache_draws_again():
    noise = functools.lru_cache(lambda: randn(3))
    f = amp.compile(lambda x: x * 0 + noise())
    for _ in range(2):
        np.testing.assert_array_equal([f(X)[0] for _ in range(3)], [noise()] * 3)
        noise.cache_clear()


def using(source, draw):
    return lambda x: x * draw(source)


def branching_on_a_cached_draw():
    noise = functools.cache(lambda: randn(3))
    return lambda x: x * noise() if noise()[0] > 0 else x


def with_its_own_generator():
    distribution = scipy.stats.norm()
    distribution.random_state = np.random.default_rng(0)
    return lambda x: x * distribution.rvs()


@pytest.mark.parametrize(
    "make",
    [
        lambda: cached_generator(functools.lru_cache),
        lambda: using(scipy.stats.qmc.Halton(3, seed=0), lambda s: s.random(1)),
        lambda: using(np.random.SeedSequence(0), lambda s: s.spawn(1)[0].generate_state(1) % 99),
        branching_on_a_cached_draw,
        with_its_own_generator,
    ],
)
def test_a_hidden_generator_is_not_frozen(make):
    found = five_calls(make, amp.compile, lambda f: warned(f, 5)[0])
    np.testing.assert_equal(found, five_calls(make, lambda f: f))


def test_nor_is_that_of_pytorch():
    torch = pytest.importorskip("torch")
    f = amp.compile(lambda x: x[0, 0] * torch.rand(()).item())
    results, message = warned(lambda: f(X), 4)
    assert (len(set(results)), "PyTorch's generator" in message) == (4, True)


def test_a_seed_that_is_an_argument_raises_with_its_line():
    with pytest.raises(amp.TracingError, match=r"^test_draws.py:\d+ .*a number is needed"):
        amp.compile(lambda n: np.random.default_rng(n).random())(np.array(3))


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_an_audit_replays_a_cached_generator(cache):
    function = cached_generator(cache)
    assert amp.audit(function, X).passed
    np.testing.assert_array_equal(function(X), cached_generator(cache)(X))
