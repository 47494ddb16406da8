"""Compiled and audited code draws the random numbers that plain NumPy would."""

# ruff: noqa: NPY002

import random
import threading
import types

import numpy as np
import pytest
import scipy.stats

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


@pytest.mark.parametrize(
    "function",
    [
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
        shuffled,
    ],
)
def test_draws_that_cannot_be_fed_run_eagerly(function):
    assert_draws_alike(function, lambda f: warned(f, 4)[0])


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
