"""Compiled code rounds where eager code does. A bunch of programs shares one build."""

import re

import numpy as np
import pytest

import amp
from amp import backends
from tests.compiling.programs import REAL, WHOLE, assert_identical, random_program
from tests.tracing import test_random_programs as mutating

pytestmark = pytest.mark.filterwarnings("ignore:no op in:amp.PrecisionWarning")
kinds = pytest.mark.parametrize("kind", [WHOLE, REAL], ids=["whole", "real"])
formats = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])

# These are from "What raises" in docs/compile.md and from "Writes and views" in docs/numpy.md.
DOCUMENTED_REFUSALS = [
    r"a boolean index gives a shape that depends on the data",
    r"no rule for (add\.at|(round|pad|diff) with these arguments)",
    r"cannot write to this array, because it is a view made by (diagonal|broadcast_to|windows)",
]


def check(seeds, kind, dtype, *, backward_apart):
    programs, given, weights, cotangents = zip(
        *(random_program(s, kind) for s in seeds), strict=True
    )

    @amp.autocast(dtype)
    def forward(given, weights):
        return [f(x, w) for f, x, w in zip(programs, given, weights, strict=True)]

    def with_gradients(forward, given, weights, cotangents):
        results, pullback = amp.vjp(lambda given: forward(given, weights), given)
        return list(zip(results, pullback(list(cotangents))[0], strict=True))

    expected = with_gradients(forward, given, weights, cotangents)
    if backward_apart:
        found = with_gradients(amp.compile(forward), given, weights, cotangents)
    else:
        found = amp.compile(with_gradients)(forward, given, weights, cotangents)
    for seed, program, *pair in zip(seeds, programs, found, expected, strict=True):
        assert_identical(*pair, f"seed {seed}\n{program.text}")


@kinds
@formats
def test_results_and_gradients_equal_eager_execution(kind, dtype):
    apart = dtype == "float16"
    check(range(100 * apart, 100 * apart + 8), kind, dtype, backward_apart=apart)


@pytest.mark.slow
@kinds
@formats
@pytest.mark.parametrize("start", range(200, 280, 20))
def test_many_more_do(kind, dtype, start):
    check(range(start, start + 20), kind, dtype, backward_apart=start % 40 == 0)


@kinds
@formats
@pytest.mark.parametrize("backward_apart", [False, True])
def test_the_graph_passes_change_no_bit_on_the_reference_backend(kind, dtype, backward_apart):
    with backends.use("reference"):
        check(range(30), kind, dtype, backward_apart=backward_apart)


@pytest.mark.parametrize(
    ("name", "bunches"),
    [
        ("reference", [[seed] for seed in range(60)]),
        ("cpu", [range(12)]),
        pytest.param("cpu", np.arange(12, 212).reshape(10, -1).tolist(), marks=pytest.mark.slow),
    ],
)
def test_views_and_writes_give_numpys_results_or_raise_our_error(name, bunches):
    def run(steps, given):
        return [mutating.execute(*pair) for pair in zip(steps, given, strict=True)]

    def is_compilable(seed):
        try:
            with backends.use("reference"):
                amp.compile(lambda x: run([steps[seed]], [x]))(mutating.arguments(seed))
        except amp.TracingError as error:
            if not re.search("|".join(DOCUMENTED_REFUSALS), str(error)):
                raise
            return False
        return True

    steps = {seed: mutating.random_program(seed) for bunch in bunches for seed in bunch}
    compilable = set(filter(is_compilable, steps))
    assert compilable
    for bunch in bunches:
        seeds = [seed for seed in bunch if seed in compilable]
        programs = [steps[seed] for seed in seeds]
        given, plain = ([mutating.arguments(seed) for seed in seeds] for _ in range(2))
        with backends.use(name):
            found = amp.compile(run)(programs, given)
        assert_identical([found, given], [run(programs, plain), plain], f"seeds {seeds}")
