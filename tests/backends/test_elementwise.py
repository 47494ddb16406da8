import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amp.backends import cpu, reference
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from amp.primitives import PRIMITIVES, Kind, Primitive
from amp.primitives.elementwise import add, cast, multiply, power, where
from tests.backends.operands import (
    BOOL,
    FLOATS,
    NON_FINITE,
    SPECIALS,
    assert_rounds_from,
    assert_same_bits,
    assert_same_kind,
    examples,
    floats,
    generators,
    layout,
    scrambled,
    shapes,
    values,
)

OPS = [op for op in PRIMITIVES.values() if op.kind is Kind.ELEMENTWISE and op.scalar]
OPS.remove(cast)
CORRECTLY_ROUNDED = {"sqrtf", "fabsf", "floorf", "ceilf", "truncf", "rintf", "copysignf", "fmodf"}
# NumPy's own choice between 0.0 and -0.0 depends on the processor.
EXTREMA = {"maximum", "minimum"}


def calls(op):
    return set(re.findall(r"(\w+)\(", op.scalar))


def check(compiled, op, operands, dtype):
    dtype = None if op.discrete else dtype
    actual = compiled(op, operands, {}, dtype)
    # The contract reads every operand as float32; alone, NumPy takes sqrt(True) in float16.
    wide = [np.asarray(x).astype(FLOAT32) for x in operands]
    expected = reference.run(op, wide, {}, dtype)
    assert_same_kind(actual, expected)
    if op.discrete:
        return assert_same_bits(actual, expected)
    unrounded = reference.run(op, wide, {}, FLOAT32).astype(np.float64)
    slack = 0
    if calls(op) - CORRECTLY_ROUNDED - EXTREMA:
        # Our 7 ulp and NumPy's 4. A subnormal factor may be scaled by an operand of up to 104.
        slack = 11 * 2.0**-23 * np.abs(unrounded) + 256 * 2.0**-149
    if op.name == "logaddexp":  # its two terms, of which one is below 1, may cancel
        slack += 2.0**-22
    assert_rounds_from(actual, unrounded, slack)
    if not calls(op) & EXTREMA and op.name not in ("fmax", "fmin"):
        zeros = (unrounded == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


def broadcastable(rng, shape, dtype):
    kind = rng.choice(["full", "part", "number", "scalar"], p=[0.4, 0.4, 0.1, 0.1])
    if kind == "number":
        return [0.3, -2, True, 1e-3, float("inf")][rng.integers(5)]
    if kind == "scalar":
        return values(rng, (), dtype)[()]
    if kind == "part":
        shape = [rng.choice([1, n]) for n in shape[rng.integers(len(shape) + 1) :]]
    return scrambled(rng, values(rng, shape, dtype), repeats=True)


def mixed_operands(rng, count, shape):
    operands = [broadcastable(rng, shape, (*FLOATS, BOOL)[rng.integers(4)]) for _ in range(count)]
    full = values(rng, shape, FLOATS[rng.integers(3)])
    operands[rng.integers(count)] = scrambled(rng, full, repeats=True)
    return operands


@pytest.mark.parametrize("op", OPS, ids=repr)
@examples(8)
@given(shape=shapes(max_size=5000), dtype=floats, rng=generators)
def test_op_agrees_with_the_reference(compiled, op, shape, dtype, rng):
    check(compiled, op, mixed_operands(rng, len(op.operands), shape), dtype)


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_op_agrees_on_every_combination_of_special_values(compiled, op):
    specials = np.array(SPECIALS + NON_FINITE, FLOAT32)
    check(compiled, op, np.meshgrid(*[specials] * len(op.operands)), FLOAT32)


@pytest.mark.parametrize("exponent", [-1, 0.5, 1, 2, 3, 3.0, np.float32(0.5), 4, 1.5])
def test_power_with_a_scalar_exponent(compiled, exponent):
    check(compiled, power, (np.array(SPECIALS + NON_FINITE, FLOAT32), exponent), FLOAT32)


@pytest.mark.parametrize("op", OPS, ids=repr)
def test_a_result_does_not_depend_on_its_position(compiled, op):
    rng, dtype = np.random.default_rng(0), None if op.discrete else FLOAT32
    operands = [rng.random(320, FLOAT32) for _ in op.operands]
    pieces = [compiled(op, [x[i : i + 5] for x in operands], {}, dtype) for i in range(0, 320, 5)]
    np.testing.assert_array_equal(np.concatenate(pieces), compiled(op, operands, {}, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=repr)
@examples(50)
@given(shape=shapes(max_size=70_000), dtype=floats, rng=generators)
def test_op_agrees_with_the_reference_at_length(compiled, op, shape, dtype, rng):
    check(compiled, op, mixed_operands(rng, len(op.operands), shape), dtype)


@examples(60)
@given(st.sampled_from([add, where]), shapes(max_size=150_000), floats, generators)
def test_threads_cover_every_element_of_any_layout(compiled, op, shape, dtype, rng):
    check(compiled, op, mixed_operands(rng, len(op.operands), shape), dtype)


@examples(200)
@given(shape=shapes(max_size=300), rng=generators)
def test_result_has_the_memory_order_that_numpy_gives(compiled, shape, rng):
    x = scrambled(rng, values(rng, shape, FLOAT32), repeats=True)
    y = broadcastable(rng, shape, FLOAT32)
    with np.errstate(all="ignore"):
        assert layout(compiled(add, (x, y), {}, FLOAT32)) == layout(x + y)


def test_a_float32_operand_is_not_narrowed_on_its_way_in(compiled):
    x = np.full(40, 2.0**-14, FLOAT16)
    assert (compiled(multiply, (x, 2.0**20), {}, FLOAT16) == 64).all()


def test_an_op_of_more_operands_than_the_kernels_take_falls_back():
    names = tuple("abcdefgh")
    op = Primitive("eight", Kind.ELEMENTWISE, lambda *x: sum(x), names, (), " + ".join(names))
    assert (cpu.run(op, [np.ones(3, FLOAT32)] * 8, {}, FLOAT32) == 8).all()


def misaligned(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype)
    view[:] = x
    return view


RAMP = np.arange(40, dtype=FLOAT32)
LEFT_TO_NUMPY = {
    "empty": (np.ones((3, 0, 2), FLOAT16), 1.0, FLOAT16),
    "rank 0": (np.array(1.5, BFLOAT16), np.array(2, FLOAT32), BFLOAT16),
    "scalars": (np.float16(1.5), 2.0, FLOAT16),
    "rank 20": (RAMP.reshape((1,) * 19 + (40,)), 1.0, FLOAT32),
    "misaligned": (misaligned(RAMP), RAMP, FLOAT32),
    "byte-swapped": (RAMP.astype(FLOAT32.newbyteorder()), RAMP, FLOAT32),
    "byte-swapped result": (RAMP, RAMP, FLOAT32.newbyteorder()),
    "float64": (RAMP, np.full(40, 1e-12), np.dtype(np.float64)),
    "float64 scalar": (RAMP, np.float64(0.1), FLOAT32),
    "integers": (np.arange(4), 2**40 + 1, None),
    "huge integer": (RAMP, 2**100, FLOAT32),
    "booleans": (RAMP > 3, RAMP > 5, None),
    "complex": (RAMP, 1j, np.dtype(np.complex64)),
    "subclass": (np.ma.masked_less(RAMP, 3), 1.0, FLOAT32),
}


@pytest.mark.parametrize("case", LEFT_TO_NUMPY)
def test_operands_without_a_kernel_get_the_reference_result(case):
    *operands, dtype = LEFT_TO_NUMPY[case]
    actual, expected = (backend.run(add, operands, {}, dtype) for backend in (cpu, reference))
    assert_same_kind(actual, expected)
    assert actual.tobytes() == expected.tobytes()


def test_shapes_that_do_not_broadcast_raise_numpys_error():
    with pytest.raises(ValueError, match="could not be broadcast"):
        cpu.run(add, (RAMP, RAMP[:7]), {}, FLOAT32)


def test_a_result_too_large_for_memory_raises():
    column = np.broadcast_to(np.float32(1), (2**30, 1))
    with pytest.raises(MemoryError):
        cpu.run(add, (column, column.T), {}, FLOAT32)
