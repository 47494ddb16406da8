"""Random NumPy programs, full of views and writes, must not differ from NumPy in silence."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import amp

# a and b are earlier arrays, i and j are small integers, and k is an axis of a.
EXPRESSIONS = """
a; a.T; a[i]; a[::-1]; a[..., j:]; a[::2]; a[None]; a[..., i]; a.reshape(-1); a.ravel()
a.flatten(); a.reshape(2, -1); a.reshape(-1, order="F"); a.swapaxes(0, k); np.moveaxis(a, k, 0)
a.squeeze(); np.flip(a, k); np.split(a, 2, k)[i]; np.atleast_2d(a)
np.broadcast_to(a, (2, *a.shape)); a.diagonal(); sliding_window_view(a, 2, k); a[[i, 0, i]]
a[a > 0]; a[:, [0, i]]; a.copy(); np.copy(a); np.rot90(a); a + b; a - 1; a * b; -a; abs(a); a * 0.5
a // 2; a > b; np.maximum(a, b); np.where(a > 0, a, b); a.clip(-1, 2); a @ b; np.dot(a, b)
np.einsum("...i,...i", a, b); np.einsum("ij->ji", a); np.outer(a, b); np.tensordot(a, b, 1)
np.einsum("ii->i", a); a.sum(k); a.max(k, keepdims=True); a.sum(); a.argmax(k); a.cumsum(k)
np.sort(a, k); np.concatenate([a, b], k); np.stack([a, b], k); np.roll(a, j, k); np.pad(a, 1)
np.pad(a, 1, "edge"); np.tile(a, 2); np.repeat(a, 2, k); np.take(a, [0, i], k); np.tril(a)
np.zeros_like(a); np.ones_like(a, float); a.astype(np.float32); a.astype(a.dtype, copy=False)
a.astype(int); np.diff(a, axis=k); a.real; a.conj(); np.round(a); np.diag(a); np.delete(a, 0, k)
"""
WRITES = """
a += 1; a -= b; a *= -1; a[i] = b; a[...] = b; a[i] += j; a[..., :j] = 2; a[a > 1] = j
a[[i, i]] += 1; a[::-1] = a; a.T[i] = 3; a.fill(j); a.sort(k); np.add(a, b, out=a)
np.negative(b, out=a); np.add(a, 1, out=a, where=b > 0); np.add.at(a, [i, i], 1); np.copyto(a, b)
np.sum(b, 0, out=a); np.clip(a, 0, 2, out=a); np.fill_diagonal(a, j); a.reshape(-1)[i] = 4
a.ravel()[-1] = 5
"""
SCOPE = {"np": np, "sliding_window_view": sliding_window_view}


def table(text):
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split(";")]


def arguments(seed):
    """Small integers, so that every order of summation gives the same result."""
    rng = np.random.default_rng(seed)
    shapes, dtypes = [(2, 2), (4, 2), (2, 2, 2)], rng.choice(["f4", "f4", "f8", "i8"], 3)
    x, y, z = (rng.integers(-3, 4, s).astype(t) for s, t in zip(shapes, dtypes, strict=True))
    return [x, y[::2], z.transpose(rng.permutation(3))]


def execute(steps, arrays):
    arrays = list(arrays)
    for statement, a, b, numbers in steps:
        scope = {**SCOPE, **numbers, "a": arrays[a], "b": arrays[b]}
        exec(statement, scope)
        arrays.append(scope.get("result", scope["a"]))
    return arrays


def random_program(seed):
    """Statements that NumPy itself accepts."""
    choose, steps, arrays = random.Random(seed), [], arguments(seed)
    while len(steps) < 14:
        a, b = (len(arrays) - 1 - int(choose.random() ** 2 * len(arrays)) for _ in "ab")
        numbers = {"i": choose.randrange(2), "j": choose.randrange(3)}
        numbers["k"] = choose.randrange(arrays[a].ndim or 1)
        is_write = choose.random() < 0.35
        text = choose.choice(table(WRITES if is_write else EXPRESSIONS))
        step = (text if is_write else f"result = {text}", a, b, numbers)
        try:
            trial = execute([*steps, step], arguments(seed))
        except (ValueError, TypeError, IndexError, AttributeError, Warning):
            continue
        if trial[-1].size < 200 and all((np.abs(x) < 1000).all() for x in trial):
            steps, arrays = [*steps, step], trial
    return steps


def eagerly(steps, arrays):
    return amp.autocast(enabled=False)(lambda arrays: execute(steps, arrays))(arrays)


def while_recording(steps, arrays):
    """Under a gradient no write is done in place."""
    return amp.grad(lambda x, arrays: (x, execute(steps, arrays)), has_aux=True)(1.0, arrays)[1]


@pytest.mark.parametrize("run", [eagerly, while_recording])
@pytest.mark.parametrize(
    "seeds", [range(300), pytest.param(range(300, 6000), marks=pytest.mark.slow)], ids=str
)
def test_a_traced_program_gives_numpys_results_or_raises_our_error(run, seeds):
    refused = 0
    for seed in seeds:
        steps, given = random_program(seed), arguments(seed)
        expected = execute(steps, arguments(seed))
        try:
            actual = run(steps, given)
        except amp.TracingError:
            refused += 1
            continue
        program = "\n".join(f"{3 + n}: {step}" for n, step in enumerate(steps))
        for n, (got, wanted) in enumerate(
            zip([*actual, *given], [*expected, *expected[:3]], strict=True)
        ):
            note = f"seed {seed}, array {n}\n{program}"
            assert type(got) is type(wanted), note
            np.testing.assert_array_equal(got, wanted, note, strict=True)
    assert refused < 0.05 * len(seeds)
