"""Each NumPy spelling: its value, its gradient, and that it runs in 16 bits without a warning."""

import numpy as np
import pytest
import scipy.special as sp
from numpy.lib.stride_tricks import sliding_window_view

import amp
from tests.numerics import check_gradients

# x is 2x3x4, m is 3x4, s is 3x3 and v has length 4.
DIFFERENTIABLE = """
x + v; 2 - x; x * x; 1 / (x + 5); -x; +x; abs(x); x**2; x**3; 2**x; (x + 5) ** v; x % 0.7; x // 0.7
divmod(x, 0.7); x * (x > 0); x * [1, 2, 3, 4]; np.float32(2) * x; x / np.sqrt(4); x * np.arange(4)
np.add(x, v, dtype=np.float64); np.maximum(x, 0); np.fmin(x, v); np.logaddexp(x, v); np.hypot(x, v)
np.divide(x, v, out=np.zeros_like(x), where=v > 0); np.exp(x, out=np.empty_like(x))
np.add.reduce(x); np.add.reduce(x, (0, 2), keepdims=True); np.maximum.reduce(x, axis=None)
np.multiply.reduce(m, 1); np.logaddexp.reduce(x, -1); np.add.accumulate(m); np.subtract.outer(v, m)
x.sum(); x.sum((0, -1)); x.sum(1, keepdims=True); np.sum(x, where=x > 0); np.sum(x, 0, initial=1)
x.sum(0, np.float64); np.sum(x, 0, out=np.zeros_like(m)); x.mean((1, 2)); np.mean(x, where=m > 0)
x.var(-1, ddof=1); np.std(x, (0, 1), keepdims=True); x.max(1); np.amin(x); np.ptp(x, 0); x.prod(1)
np.max(x, -1, initial=0.1); np.max(x, 0, initial=-9, where=m > 0); x.cumsum(); np.cumprod(x, -1)
np.nansum(x, 0); np.nanmean(x); np.average(x, -1, v + 5); np.average(m, weights=m + 5)
np.median(x); np.median(x, 1); np.median(x, (0, 2), keepdims=True); np.trace(m, 1); x.trace(0, 1, 2)
np.linalg.norm(x); np.linalg.norm(x, axis=-1, keepdims=True); np.linalg.norm(m, "fro")
np.linalg.norm(v, 1); np.linalg.norm(v, np.inf); np.linalg.norm(x, 3, 1); np.linalg.norm(m, 1)
np.linalg.norm(x, -np.inf, (2, 0)); np.linalg.vector_norm(x, axis=(0, 2), keepdims=True)
x.max(0, None, True); np.clip(m, 0, 0.5, np.zeros_like(m)); np.multiply(2, 2, out=v + 0) * v
np.einsum("it,ij->ij", s > 0, m); np.einsum("ij,jk,kd", s > -9, s > -9, m)
x @ v; v @ v; v @ m.T; s @ x; m @ x.mT; v[:3] @ x; np.dot(x, v); m.dot(x.mT); np.dot(2, v)
np.inner(x, m); np.inner(v, v); np.vdot(m, m); np.vecdot(x, v); np.outer(v, m); np.kron(s, v)
np.tensordot(x, m); np.tensordot(x, m, (1, 0)); np.tensordot(v, v, 0); np.tensordot(m, m)
np.linalg.multi_dot([v, m.T, s, m]); np.linalg.multi_dot([s, m, v]); np.linalg.matrix_power(s, 3)
np.einsum("bij,ij->b", x, m); np.einsum("...j,kj", x, m); np.einsum("ii", s); np.einsum("ii->i", s)
np.einsum("bij,bkj->bki", x, x); np.einsum("ij->", m); np.einsum("i,j", v, v); np.einsum("ji", m)
np.einsum("bij,ik,j->kb", x, s, v, optimize=True); np.einsum("...i,...i->...", x, m[:1])
np.einsum(m, [0, 1], v, [1], [0]); np.einsum("bij,j->ibj", x, v); np.einsum(",i", v[0], v)
np.linalg.solve(s + 3 * np.eye(3), m); np.linalg.solve(s + 3 * np.eye(3), v[:3])
np.linalg.inv(s + 3 * np.eye(3))
x[1]; x[-1, ::-2, 1:]; x[..., None, 0]; x[0, 1, 2]; x[[1, 1, 0]]; x[:, [0, 2], [1, 3]]; x[x > 0]
x[:, m > 0]; x[[0, 1], :, [3, 3]]; m[np.argmax(v) % 3]; m[: np.argmax(v) + 1]; m[[]]; list(m)
np.take(x, [[0, 5], [5, 1]]); x.take([0, 0], 1); np.take(m, 1, 0); np.delete(m, [0, 2], 1)
np.take_along_axis(x, np.argsort(x, 1), 1); np.where(x > 0, x, v); np.where(m > 0, 1.0, m)
np.select([m > 0.5, m > 0], [m, v], 2); np.tril(x); np.triu(m, 1); np.diag(v, -1); np.diag(m, 1)
x.diagonal(1, 0, 2); np.clip(x, -0.5, 0.5); x.clip(0); x.clip(max=v); np.clip(x, m, 0.5)
np.nan_to_num(x); np.round(x, 1); np.diff(x, 2); np.sort(x); np.sort(x, 0); np.sort(m, None)
np.sort(np.partition(x, 1, 1), 1); np.nan_to_num(x + 0, copy=False)
x.reshape(6, -1); x.reshape((4, 6), order="F"); np.reshape(x, -1); x.ravel(); x.T.flatten(); x.T
x.transpose(1, 0, 2); np.transpose(x, (-1, 0, 1)); x.swapaxes(0, -1); np.moveaxis(x, 0, -1)
np.rollaxis(x, 2); x[:1].squeeze(); np.expand_dims(m, (0, -1)); np.atleast_3d(v); x.copy()
np.atleast_2d(v, m); np.broadcast_to(v, (2, 4)); np.broadcast_arrays(v, x); np.copy(m)
np.flip(x); np.flip(x, 1); np.fliplr(m); np.flipud(m); np.rot90(x); np.rot90(m, -1)
sliding_window_view(x, 2, -1); sliding_window_view(m, (2, 3))[::2]; x.astype(np.float64)
np.concatenate([x, x]); np.concatenate([m, np.ones((3, 1))], -1); np.concatenate([m, v], None)
np.stack([m, m], -1); np.stack([v[0], 1.0]); np.vstack([m, v]); np.hstack([m, s]); np.dstack([m, m])
np.hstack([v, 1.0]); np.column_stack([v[:3], m]); np.append(m, v); np.meshgrid(v, s[0])
np.split(x, 2, -1); np.split(x, [1, 2], 1); np.array_split(v, 3); np.hsplit(m, 2); np.unstack(m)
np.vsplit(m, [1]); np.dsplit(x, 2); np.pad(m, 1); np.pad(m, ((0, 1), (2, 0)), constant_values=-1)
np.pad(m, (1, 2), "reflect"); np.pad(v, 5, "wrap"); np.pad(m, 1, mode="edge"); np.tile(m, 2)
np.tile(v, (2, 1, 3)); np.repeat(m, 2); m.repeat(2, 0); np.repeat(m, [0, 1, 2], 0); np.roll(m, 5)
np.roll(x, (1, -1), (0, 2)); np.zeros_like(x) + v; np.full_like(x, v[0])
np.ones_like(v, shape=(2, 4)); np.array([v, v], like=v); np.zeros((2, 4), like=v) + v
abs(np.fft.fft(x)); np.fft.ifft(x, 6, 1).imag; np.fft.rfft(x, 3).real
np.fft.irfft(np.fft.rfft(x) ** 2)
np.fft.irfft(np.fft.rfft(m, axis=0), 3, 0, "ortho"); np.fft.fft2(x).real; np.fft.ifftn(x).real
np.fft.irfft2(np.fft.rfft2(x) * 1j, (3, 5)); np.fft.fftshift(x); np.fft.ifftshift(m, 0)
((x + 1j * m) * np.exp(1j * v)).conj().imag; np.angle(x + 1j); np.var(x * (1 + 2j))
np.fft.fftn(x, (3, 5), (0, 2)).real; np.fft.irfftn(np.fft.rfftn(x) ** 2); np.fft.ifft2(x).imag
np.sign(v + 1j).real; np.linalg.norm(v + 1j * m); x.real; np.imag(x) + x
sp.erf(x); sp.erfc(x); sp.expit(x); sp.log_expit(x); sp.ndtr(x); sp.logit(sp.expit(x))
sp.gammaln(x + 5); sp.digamma(x + 5); sp.xlogy(x, m + 5); sp.erfinv(np.tanh(x) / 2); sp.entr(x + 5)
"""
DISCRETE = """
x > v; x == x; x != 0; (x > 0) & (m < 0); ~(x > 0); (x > 0).sum(0); (x > 0).mean(); (x > 0).any(1)
np.all(x > -9); x.argmax(); np.argmin(x, 1, keepdims=True); x.argsort(0); np.isfinite(x)
np.nonzero(m > 0); np.where(m > 0); np.count_nonzero(x > 0); np.searchsorted(np.sort(v), 0)
x.astype(np.int32); (x > 0).astype(np.int8) << 2; x.argmax(0) // 2; np.unique(x.argmax(0))
np.allclose(x, x); np.array_equal(x, m); np.shape(x); np.ndim(x); len(x); x.size; np.signbit(x)
np.eye(4)[x.argmax(-1)]; np.bincount(x.argmax(-1).ravel()); x == None; np.iscomplexobj(x)
isinstance(x, np.ndarray); np.isscalar(x.sum()); np.isscalar(v @ v); np.result_type(x, 1)
"""


def expressions(table):
    return [text.strip() for line in table.strip().splitlines() for text in line.split(";")]


def compiled(expression):
    scope = {"np": np, "sp": sp, "sliding_window_view": sliding_window_view}
    return eval(f"lambda x, m, s, v: {expression}", scope)


def arguments(dtype):
    rng = np.random.default_rng(3)
    return [rng.standard_normal(shape).astype(dtype) for shape in [(2, 3, 4), (3, 4), (3, 3), 4]]


def parts(result):
    return list(result) if isinstance(result, list | tuple) else [result]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE + DISCRETE.lstrip()))
def test_without_autocast_the_result_is_numpys(expression, dtype):
    function = compiled(expression)
    expected = function(*arguments(dtype))
    actual = amp.autocast(enabled=False)(function)(*arguments(dtype))
    assert type(actual) is type(expected)
    for got, wanted in zip(parts(actual), parts(expected), strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, np.dtype):
            assert got == wanted
        else:
            tolerance = 100 * np.finfo(dtype).eps
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE))
def test_the_gradient_matches_finite_differences(expression):
    check_gradients(compiled(expression), *arguments(np.float64))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("expression", expressions(DIFFERENTIABLE))
def test_in_16_bits_value_and_gradient_stay_close(expression, dtype, tolerance):
    function = compiled(expression)
    narrow = arguments(dtype)
    wide = [x.astype(np.float32) for x in narrow]

    def total(x, m, s, v):
        outputs = parts(function(x, m, s, v))
        return sum(
            (out * np.cos(np.arange(out.size)).reshape(out.shape)).sum() for out in outputs
        ), (
            outputs,
            s @ s,
        )

    def run(policy, args):
        grads, (outputs, _) = amp.grad(amp.autocast(policy)(total), (0, 1, 2, 3), True)(*args)
        return [*outputs, *grads]

    for got, wanted in zip(run(dtype, narrow), run("float32", wide), strict=True):
        scale = max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(np.float64(got), wanted, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(
    "expression",
    expressions("""
    x + s; x @ s; v @ s; x @ v[0]; x[2]; x[0, 0, 0, 0]; x[[5]]; x[v]; x[s > 0]; x.sum(3)
    x.sum((0, 0)); x.reshape(5); x.transpose(0, 1); x[:0].max(); np.concatenate([x, m])
    np.stack([m, s]); np.split(v, 3); np.einsum("ij,jk", m, s)
    np.einsum("ij->k", m); np.take(v, 4); x & x
    np.broadcast_to(v, 3); x.squeeze(0); np.pad(v, -1); np.tensordot(m, s); np.linalg.solve(m, v)
    sliding_window_view(v, 5); np.take_along_axis(m, np.full((3, 1), 4), 1); bool(v); len(v[0])
    """),
)
def test_a_bad_shape_axis_or_index_raises_numpys_kind_of_error(expression, backend):
    function = compiled(expression)
    with pytest.raises((ValueError, IndexError, TypeError)) as expected:
        function(*arguments(np.float32))
    kind = next(k for k in (IndexError, ValueError, TypeError) if isinstance(expected.value, k))
    with pytest.raises(kind):
        amp.autocast("float16", level="O2")(function)(*arguments(np.float32))
