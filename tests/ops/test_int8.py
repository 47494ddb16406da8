"""Packed weights, and models that were trained with `fake_quantize`, on the integer kernel."""

import numpy as np
import pytest

import amp
from amp import ops
from amp.base.formats import BFLOAT16, FLOAT32
from tests.recipes import along_rows, assert_rounded_once

each_mode = pytest.mark.parametrize("mode", [lambda f: f, amp.compile], ids=["eager", "compiled"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@each_mode
@pytest.mark.parametrize("rows", [(), (1,), (3,), (2, 20)], ids=str)
def test_a_packed_weight_gives_the_bits_of_the_int8_recipe(backend, rng, mode, rows):
    x, w, b = (rng.standard_normal(s).astype(BFLOAT16) for s in ((*rows, 100), (100, 50), 50))

    def layer(x, w):
        return np.maximum(x @ w + b, 0)

    expected = amp.autocast("bfloat16", matmul="int8")(layer)(x, w)
    actual = mode(amp.autocast("bfloat16")(layer))(x, ops.pack_int8(w))
    assert actual.dtype == BFLOAT16
    np.testing.assert_array_equal(actual, expected)


def test_a_packed_weight_needs_no_decorator_and_passes_a_gradient_to_its_input(rng):
    x, w, g = (rng.standard_normal(s, FLOAT32) for s in ((6, 100), (100, 50), (6, 50)))
    packed, rounded = ops.pack_int8(w), along_rows(w.T, "int8").T
    assert (packed.shape, packed.codes.nbytes) == (w.shape, w.size)
    assert_rounded_once(x @ packed, along_rows(x, "int8") @ rounded)
    assert_rounded_once(amp.grad(lambda x: np.sum(x @ packed * g))(x), g @ rounded.T)


def test_a_compiled_function_reads_each_calls_packed_weight(rng):
    x, w = rng.standard_normal((2, 64, 64), FLOAT32)
    step = amp.compile(lambda x, w: x @ w)
    np.testing.assert_array_equal(step(x, ops.pack_int8(-w)), -step(x, ops.pack_int8(w)))


QUANTISERS = {
    "per tensor": (lambda x: ops.fake_quantize(x), lambda w: ops.fake_quantize(w)),
    "clipped": (
        lambda x: ops.fake_quantize(x, 1.5),
        lambda w: ops.fake_quantize(w, np.linspace(1, 5, 50, dtype=FLOAT32), axis=1),
    ),
    "few bits": (
        lambda x: ops.fake_quantize(x, bits=6, axis=-2),
        lambda w: ops.fake_quantize(w.T, bits=4, axis=0).T,
    ),
}


@each_mode
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [(30,), (2, 15)], ids=str)
@pytest.mark.parametrize("name", QUANTISERS)
def test_fake_quantised_operands_keep_their_grid_under_int8(backend, rng, mode, dtype, rows, name):
    x, w = (rng.standard_normal(s, FLOAT32) for s in ((*rows, 100), (100, 50)))
    of_x, of_w = QUANTISERS[name]
    model = amp.autocast(dtype, matmul="int8")(lambda x, w: of_x(x) @ of_w(w))
    assert_rounded_once(mode(model)(x, w), of_x(x).astype(float) @ of_w(w))
    assert "rounded=int8_given" in str(amp.make_graph(model)(x, w))


@each_mode
def test_einsum_keeps_the_grid(rng, mode):
    x, w = rng.standard_normal((2, 50, 50), FLOAT32)
    of_x, of_w = QUANTISERS["clipped"]
    model = amp.autocast("float32", matmul="int8")(
        lambda x, w: np.einsum("bk,kn", of_x(x), of_w(w))
    )
    assert_rounded_once(mode(model)(x, w), of_x(x).astype(float) @ of_w(w))


def test_the_optimizer_trains_an_adapter_and_leaves_a_packed_weight_alone(rng):
    x, w, a = rng.standard_normal((3, 16, 16), FLOAT32)
    params = {"base": ops.pack_int8(w), "a": a}
    opt = amp.MixedPrecision(amp.optim.AdamW(0.1, weight_decay=0.5), params, dtype="bfloat16")
    opt.minimize(lambda p, x: np.mean((x @ p["a"] @ p["base"]) ** 2), x)
    np.testing.assert_array_equal(x @ opt.params["base"], x @ params["base"])
    assert (opt.master["a"] != a).all()


def test_insert_casts_finds_the_grid_too(rng):
    x, w = rng.standard_normal((2, 50, 50), FLOAT32)
    of_x, of_w = QUANTISERS["clipped"]
    graph = amp.make_graph(lambda x, w: of_x(x) @ of_w(w))(x, w)
    narrow = amp.insert_casts(graph, amp.Policy("float32", matmul="int8"))
    assert_rounded_once(narrow(x, w), of_x(x).astype(float) @ of_w(w))


@each_mode
def test_a_grid_along_the_summed_axis_is_rounded_again(rng, mode):
    x, w = rng.standard_normal((2, 50, 50), FLOAT32)
    model = amp.autocast("float32", matmul="int8")(lambda x, w: x @ ops.fake_quantize(w, axis=0))
    expected = along_rows(x, "int8") @ along_rows(ops.fake_quantize(w, axis=0).T, "int8").T
    assert_rounded_once(mode(model)(x, w), expected)


@each_mode
def test_a_later_update_of_the_scale_does_not_move_the_grid(rng, mode):
    x, w = rng.standard_normal((2, 50, 50), FLOAT32)

    @amp.autocast("float32", matmul="int8")
    def model(x, w, scale):
        first = ops.fake_quantize(x, scale)
        scale *= 3
        return first @ w

    expected = ops.fake_quantize(x, 2.0).astype(float) @ along_rows(w.T, "int8").T
    assert_rounded_once(mode(model)(x, w, np.array(2, FLOAT32)), expected)


@each_mode
def test_a_trained_model_deploys_with_its_own_scales(backend, rng, mode):
    x, w = rng.standard_normal((30, 100), FLOAT32), rng.standard_normal((100, 50), FLOAT32)
    x_scale, w_scale = np.array(2, FLOAT32), np.linspace(1, 3, 50, dtype=FLOAT32)
    trained = ops.fake_quantize(w, w_scale, bits=5, axis=1)
    deployed = mode(amp.autocast("float32")(lambda x, s, w: ops.fake_quantize(x, s) @ w))
    result = deployed(x, x_scale, ops.pack_int8(w, w_scale, bits=5))
    assert_rounded_once(result, ops.fake_quantize(x, x_scale).astype(float) @ trained)


def test_compiled_code_checks_the_scale_at_each_call():
    quantise = amp.compile(lambda x, scale: ops.fake_quantize(x, scale, bits=2))
    assert quantise(np.array([0.4, 3]), np.array(2.0)).tolist() == [0, 2]
    with pytest.raises(ValueError, match="scale must not be negative"):
        quantise(np.array([0.4, 3]), np.array(-2.0))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda w: ops.pack_int8(w[0]), ValueError, "must be a matrix of floats"),
        (lambda w: ops.pack_int8(w * [1, np.nan, 1]), ValueError, "column 1 of weight holds"),
        (lambda w: ops.pack_int8(w, np.ones(2)), ValueError, "has 3 columns"),
        (lambda w: ops.pack_int8(w, -1), ValueError, "not negative"),
        (lambda w: ops.pack_int8(w, bits=9), ValueError, "at most 8"),
        (lambda w: ops.pack_int8(np.ones((140_000, 1))), ValueError, "int32 can sum"),
        (amp.autocast(ops.pack_int8), TypeError, "outside traced code"),
        (lambda w: w @ ops.pack_int8(w), ValueError, r"\(2, 3\) and \(2, 3\) do not fit"),
        (lambda w: np.dot(w.T, ops.pack_int8(w)), TypeError, "only on the right of `@`"),
    ],
)
def test_a_misuse_is_named(use, error, message):
    with pytest.raises(error, match=message):
        use(np.ones((2, 3)))
