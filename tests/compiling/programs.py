"""Random programs whose results do not depend on the order of a sum, so that they agree to the bit.

One kind stays with whole numbers, which float32 adds exactly though 16 bits round them. The other
has any values and functions, and no sum.
"""

import random
import warnings

import numpy as np

import amp
from amp.base import trees

# a and b are earlier arrays, k is an axis of a, and w is a small matrix that fits a's last axis.
WHOLE = """
a + b; a - b; a * b; a * 3; -a; a + b; a - b; a @ w; a @ w; a @ b.mT; a.mT @ b
np.where(a > b, a, b); np.where((a > 0) & ~(b > 2), a, 1); a * (b > 0); a.clip(-200, 300)
a.sum(k); a.sum(k, keepdims=True); a.sum(-1); a.sum((0, 1)); a.sum((-2, -1)); a.sum(); a + b.sum(0)
a - b.sum(-1, keepdims=True); a - a.sum(-1)[..., None]; a + b.sum(-1); a - top(a); a + b[..., :1]
a.mT; a.swapaxes(0, k); a[::-1]; a[..., ::2]; a[..., 1:]; a[1]; a[None]; a.reshape(-1, a.shape[-1])
a.reshape(len(a), -1); a.reshape(*a.shape[:-1], 2, -1); np.broadcast_to(a, (3, *a.shape))
np.concatenate([a, b], k); np.subtract(*np.split(a, 2, k)); np.stack([a, -b], k); np.tril(a)
a.astype(np.float16); a.astype(np.float32); a + np.ones_like(a); a + np.arange(a.shape[-1])
a[[1, 0, 1]]
"""
REAL = """
a + b; a - b; a * b; a / (1 + b * b); a * 0.7; 1.3 - a; a @ w; a @ w; np.tanh(a); np.exp(a / 9)
np.log(1 + abs(a)); np.sqrt(abs(a) + 1); a**3; amp.ops.gelu(a)
amp.ops.silu(a); np.maximum(a, b); np.where(a < b, a, 0.1); a - top(a); a.mT; a[..., ::-1]
a.astype(np.float16); a.astype(np.float32); np.floor(a) + b; np.minimum(a, 0.5)
"""
SHAPES = [(4, 6, 70), (3, 40, 40), (130, 64), (2, 33, 9), (300, 36), (6, 6, 6)]


def top(x):
    return amp.stop_gradient(x.max(-1, keepdims=True))


def draw(rng, shape, kind):
    values = rng.integers(-3, 4, shape) if kind is WHOLE else rng.standard_normal(shape)
    return values.astype(np.float32)


def execute(steps, arrays, weights):
    arrays = list(arrays)
    for (text, a, b, k), w in zip(steps, weights, strict=True):
        scope = {"np": np, "amp": amp, "top": top, "a": arrays[a], "b": arrays[b], "k": k, "w": w}
        arrays.append(eval(text, scope))
    return arrays


def random_program(seed, kind, length=9):
    """A function of (arrays, weights) that gives results and gradients, and its arguments."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    texts = [text.strip() for line in kind.strip().splitlines() for text in line.split(";")]
    shape = choose.choice(SHAPES)
    given = [draw(rng, shape, kind), np.asarray(draw(rng, shape, kind), order=choose.choice("CCF"))]
    steps, weights, arrays = [], [], given
    while len(steps) < length:
        a, b = (len(arrays) - 1 - int(choose.random() ** 2 * len(arrays)) for _ in "ab")
        width = np.shape(arrays[a])[-1:] or (1,)
        step = (choose.choice(texts), a, b, choose.randrange(arrays[a].ndim or 1))
        w = (
            draw(rng, (*width, choose.choice([*width, 48] + [1] * (kind is WHOLE))), kind)
            if "w" in step[0].split()
            else 0
        )
        w = w if kind is WHOLE else w / 8
        if kind is REAL and arrays[a].shape != arrays[b].shape:
            continue
        try:
            with np.errstate(all="raise"):
                trial = execute([*steps, step], given, [*weights, w])
        except (ValueError, IndexError, TypeError, AttributeError, FloatingPointError):
            continue
        last = np.abs(trial[-1].astype(np.float32))
        if 0 < last.size < 40_000 and last.max() < 3000 and last.sum() < 2**22:
            steps, weights, arrays = [*steps, step], [*weights, w], trial
    chosen = sorted({len(arrays) - 1, choose.randrange(2, len(arrays))})
    cotangents = [np.sign(draw(rng, np.shape(arrays[i]), kind)) for i in chosen]

    def program(given, weights):
        arrays = execute(steps, given, weights)
        return [arrays[i] for i in chosen]

    program.steps = steps
    program.text = "\n".join(f"{2 + n}: {step}" for n, step in enumerate(steps))
    return program, given, weights, cotangents


def assert_identical(found, expected, note=""):
    found, structure = trees.flatten(found)
    expected, wanted = trees.flatten(expected)
    assert structure == wanted, note
    for x, y in zip(found, expected, strict=True):
        assert type(x) is type(y), note
        if isinstance(y, np.ndarray | np.generic):
            assert x.dtype == y.dtype, note
            x, y = (np.asarray(z, np.result_type(z.dtype, np.float32)) for z in (x, y))
        np.testing.assert_array_equal(x, y, note, strict=True)


def warned(call, times):
    """Return the results of some calls, and the one warning that they must give."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call() for _ in range(times)]
    assert [x.category for x in caught] == [RuntimeWarning]
    return results, str(caught[0].message)
