"""Attention runs in blocks of rows, however it is spelt, and gives what eager code gives."""

import itertools

import gpt
import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import amp
from amp.backends import cpu
from amp.passes import pipeline
from tests.compiling import chains
from tests.compiling.chains import RandomChain, results_and_gradients
from tests.compiling.programs import assert_identical
from tests.numerics import relative_l2

pytestmark = [
    pytest.mark.filterwarnings("ignore:no op in:amp.PrecisionWarning"),
    pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning"),
]
FORMATS = ["float32", "bfloat16", "float16"]


@pytest.fixture(autouse=True)
def _cpu():
    with amp.backends.use("cpu"):
        if not cpu.Program.runs_chains():
            pytest.skip("this processor has no matmul kernel, which chains need")
        yield


def assert_rounds_alike(found, expected, dtype, what):
    """Only sums differ, so few 16-bit results may. A misplaced rounding would move half."""
    assert found.dtype == expected.dtype, what
    assert relative_l2(found, expected) < {"float32": 2e-6}.get(dtype, 5e-4), what
    if dtype != "float32":
        assert np.mean(found.astype(dtype) == expected.astype(dtype)) > 0.95, what


def check(seeds, dtype, compiling):
    found, expected = (results_and_gradients(seeds, dtype, x) for x in (compiling, None))
    for seed, ours, eager in zip(seeds, found, expected, strict=True):
        for name in eager:
            assert_rounds_alike(
                ours[name], eager[name], dtype, (seed, RandomChain(seed).choices, name)
            )


@pytest.mark.parametrize("dtype", FORMATS)
def test_random_chains_and_their_gradients_equal_eager_execution(dtype):
    start = 4 * FORMATS.index(dtype)
    check(range(start, start + 4), dtype, "forward" if dtype == "float16" else "whole")


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["native", "avx2"])
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("compiling", ["whole", "forward"])
def test_many_more_do(configure, isa, dtype, compiling):
    if isa == "avx2" and not __cpu_features__.get("AVX2"):
        pytest.skip("this processor lacks AVX2")
    configure(AMP_CPU_ISA=isa)
    start = 100 * FORMATS.index(dtype) + 40 * (compiling == "whole") + 20 * (isa == "avx2")
    check(range(start + 100, start + 115), dtype, compiling)


def test_neither_skipping_nor_the_number_of_threads_changes_a_bit(configure, monkeypatch):
    expected = results_and_gradients(range(4, 8), "bfloat16", "whole")
    for threads in (1, 3):
        configure(AMP_NUM_THREADS=threads)
        assert_identical(results_and_gradients(range(4, 8), "bfloat16", "whole"), expected, threads)
    monkeypatch.setattr(pipeline, "skip_masked_tiles", list)
    assert_identical(results_and_gradients(range(4, 8), "bfloat16", "whole"), expected, "unskipped")


def operands(rows=200):
    return list(np.random.default_rng(0).standard_normal((3, 2, rows, 16), np.float32))


@pytest.mark.parametrize("pattern", [chains.causal, chains.window, chains.documents])
def test_masked_tiles_are_not_read(pattern):
    """A NaN among the values shows which rows read its tile, since 0 * NaN is NaN."""
    (q, k, v), seen = operands(), pattern(200, 200)

    def attend(q, k, v, given):
        ways = itertools.product(chains.MASKINGS.values(), (seen, given))
        return [
            gpt.softmax(masking(q / (i + 4) @ k.mT, mask)) @ v
            for i, (masking, mask) in enumerate(ways)
        ]

    expected, compiled = attend(q, k, v, seen), amp.compile(attend)
    for column, rows in ((199, slice(0, 64)), (0, slice(160, 200))):
        if not seen[rows, column].any():
            spoilt = v.copy()
            spoilt[:, column] = np.nan
            for found, wanted in zip(compiled(q, k, spoilt, seen), expected, strict=True):
                np.testing.assert_allclose(found[:, rows], wanted[:, rows], atol=1e-5)


@amp.autocast("bfloat16")
def with_padding(q, k, v, padding):
    mask = np.triu(np.full((200, 200), -1e9, np.float32), 1)
    return gpt.softmax(q @ k.mT + mask + padding) @ v


def with_gradients(function, q, k, v, *rest):
    out, pullback = amp.vjp(lambda *qkv: function(*qkv, *rest), q, k, v)
    return [x.astype(np.float32) for x in (out, *pullback(np.cos(out)))]


@pytest.mark.parametrize(
    "case", ["left padding", "left padding by -inf", "huge scores", "NaN", "inf"]
)
def test_a_mask_is_not_trusted_where_it_does_not_remove_its_tiles(case):
    (q, k, v), padding = operands(), np.zeros((2, 1, 200), np.float32)
    if case.startswith("left padding"):  # the first rows then attend to the future, or to nothing
        padding[0, :, :50] = -np.inf if case.endswith("inf") else -1e9
    elif case == "huge scores":
        k[0, -1] *= 1e9
    else:
        padding[0, :, -1] = float(case)
    found = with_gradients(amp.compile(with_padding), q, k, v, padding)
    for ours, eager in zip(found, with_gradients(with_padding, q, k, v, padding), strict=True):
        np.testing.assert_array_equal(np.isfinite(ours), np.isfinite(eager))
        assert_rounds_alike(np.nan_to_num(ours), np.nan_to_num(eager), "bfloat16", case)


def test_what_is_made_after_the_weights_or_from_them_is_waited_for():
    def function(q, k, v):
        weights = gpt.softmax(q @ k.mT)
        top = np.sort(weights.max(-1), -1)
        e = np.exp(k @ q.mT / 8)
        return weights @ np.tanh(v @ k[:, :16]), e @ (v * e.sum(-1, keepdims=True)), top

    found, expected = amp.compile(function)(*operands()), function(*operands())
    assert max(map(relative_l2, found, expected)) < 1e-6
