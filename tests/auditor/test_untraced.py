"""The audit's reference must be what the function gives without amp."""

import numpy as np
import pytest

import amp
from tests.auditor.faults import normal
from tests.numerics import relative_l2

X, W = normal(4, 8).astype(np.float32) * 20, normal(8, 8).astype(np.float32)
START = np.full(8, 1.7e9)


def since(start):
    return lambda x, w: ((start + x) - start) @ w


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (lambda x, start, w: ((start + x) - start) @ w, (X, np.float64(1.7e9), W)),
        (lambda x, w: ((START + x) - START) @ w, (X, W)),
        (since(START), (X, W)),
        (lambda t, w: (t / 1000 - t[0] / 1000) @ w, (np.arange(8) * 500 + 1_700_000_000_000, W)),
        (lambda x, w: amp.ops.softmax(since(START)(x, w) / 50 - 1e9 * np.tri(4, 8)), (X, W)),
    ],
    ids=["scalar", "global", "closure", "int64", "beside a mask"],
)
def test_timestamps_that_float32_destroys_are_a_finding_wherever_they_come_from(model, args):
    real = relative_l2(amp.autocast(model)(*args), model(*args))
    report = amp.audit(model, *args)
    assert (report.status, report.reference) == ("unfixable", "float64")
    assert report.error == pytest.approx(real, rel=1e-3)
    assert "needs float64" in str(report)


def test_timestamps_are_found_in_any_batch():
    batches = [(X, np.float64(start), W) for start in (0, 1.7e9)]
    report = amp.audit(lambda x, start, w: ((start + x) - start) @ w, batches=batches)
    assert (report.passed, report.given.failing) == (False, {1})


def picky(w, x):
    h = x @ w
    return np.mean((h if type(w) is np.ndarray else 2 * h) ** 2)


class Picky:
    @amp.autocast("float16")
    def loss(self, w, x):
        return picky(w, x)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("model", [picky, amp.autocast(picky), Picky().loss])
def test_a_function_that_takes_another_branch_under_tracing_fails(model, dtype, grad):
    report = amp.audit(model, W.astype(dtype), X / 20, grad=grad)
    assert (report.passed, report.policy, report.error) == (False, None, pytest.approx(3))
    assert "another answer under tracing" in str(report)
    assert "another answer under tracing" in report.to_html()


def chaotic(x, w):
    h = np.tanh(x / 50)
    for _ in range(60):
        h = np.sin(3 * h) + np.tanh(h) / 7
    return x @ w, h


def with_blocks(x, w):
    with amp.autocast(enabled=False):
        x = x / 3
    return amp.ops.softmax(amp.autocast("float16")(np.matmul)(x / 50, w))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: x @ w / np.sqrt(8),
        lambda x, w: (x @ w) * np.linspace(0, 1, 8),
        lambda x, w: (x @ w) * (np.random.random(8) < 0.9),  # noqa: NPY002
        lambda x, w: (x @ w, np.tile(np.abs(x), 500).astype("bfloat16").mean()),
        lambda x, w: amp.ops.softmax(x @ w / 50 - 1e9 * np.tri(4, 8, 5)),
        chaotic,
        with_blocks,
    ],
)
def test_a_healthy_float32_model_gets_no_word_of_it(model):
    report = amp.audit(model, X, W)
    assert (report.passed, report.reference, report.notes) == (True, "float32", [])
