import tracemalloc

import gpt
import numpy as np
import pytest

import amp
from amp import backends
from tests.compiling.programs import REAL, WHOLE, assert_identical, random_program

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((2, 64, 64)).astype(np.float32)


def plainly(function):
    return function


def kept_bytes(function, *args):
    tracemalloc.start()
    try:
        _holds_what_is_kept = amp.vjp(function, *args)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_the_replay_has_the_precision_of_the_first_pass():
    square = amp.autocast("bfloat16")(amp.recompute(lambda x, w: ((x @ w) ** 2).sum()))
    _, pullback = amp.vjp(square, np.array([[1e5]], np.float32), np.ones((1, 1), np.float32))
    assert pullback(np.float32(1))[0] == 199680


@pytest.mark.filterwarnings("ignore:no op in:amp.PrecisionWarning")
@pytest.mark.parametrize("kind", [WHOLE, REAL], ids=["whole", "real"])
def test_random_programs_have_the_same_gradients_to_the_bit(kind, backend):
    for seed in range(25):
        program, given, weights, cotangents = random_program(seed, kind)
        cotangents = [g / 3 for g in cotangents]
        found, expected = (
            amp.vjp(amp.autocast("bfloat16")(wrap(program)), given, weights)[1](cotangents)
            for wrap in (amp.recompute, plainly)
        )
        assert_identical(found, expected, program.text)


def test_draws_choices_and_side_effects_happen_once():
    def gradient(wrap):
        rng, calls = np.random.default_rng(1), []

        def block(x):
            calls.append(None)
            h = amp.ops.dropout(np.tanh(x @ W), 0.3, rng=rng) * rng.random(x.shape)
            best, _ = amp.ops.topk(h, 5)
            return np.sin(best if h.sum() > 0 else h[h > 0.1]).sum()

        return amp.grad(amp.autocast("float16")(wrap(block)))(X), len(calls), rng.random()

    assert_identical(gradient(amp.recompute), gradient(plainly))


def stack(wrap_layer, wrap_group):
    layer = wrap_layer(lambda x, w: x + np.tanh(np.sin(x @ w) @ w))
    group = wrap_group(lambda x, w: layer(layer(layer(layer(x, w), w), w), w))
    return amp.autocast("bfloat16")(lambda x, w: group(group(x, w), w).sum())


def test_it_nests_and_each_level_keeps_less():
    x, w = np.tile(X, (16, 1)), W / 8
    levels = [
        stack(plainly, plainly),
        stack(amp.recompute, plainly),
        stack(amp.recompute, amp.recompute),
    ]
    expected = amp.grad(levels[0], (0, 1))(x, w)
    assert_identical([amp.grad(f, (0, 1))(x, w) for f in levels[1:]], [expected] * 2)
    with backends.use("reference"):
        none, each, both = (kept_bytes(f, x, w) for f in levels)
    assert both < 0.5 * each
    assert each < 0.6 * none


def test_a_gradient_of_a_gradient_is_the_same():
    def second(wrap):
        f = wrap(lambda x: np.sin(np.tanh(x) * x).sum())
        return amp.grad(lambda x: (amp.grad(f)(x) ** 2).sum())(X)

    assert_identical(second(amp.recompute), second(plainly))


def test_later_writes_to_its_inputs_do_not_reach_the_replay():
    def loss(wrap, w, x):
        plain = np.ones(64, np.float32)
        y = wrap(lambda: np.sin(np.tanh(w * x * plain)).sum())()
        x[...], plain[...] = 0, 0
        return y

    found, expected = (amp.grad(loss, 1)(wrap, W, X.copy()) for wrap in (amp.recompute, plainly))
    assert_identical(found, expected)
    x = X.copy()
    _, pullback = amp.vjp(amp.recompute(lambda x: np.sin(2 * x)), x)
    x[...] = 0
    for _ in range(2):
        np.testing.assert_allclose(pullback(np.ones_like(X))[0], 2 * np.cos(2 * X), atol=1e-6)


def test_a_custom_gradient_gets_its_residuals():
    @amp.custom_vjp
    def f(x):
        return np.exp(x)

    f.defvjp(lambda x: (np.exp(x), 3 * x), lambda kept, g: (g * kept,))
    np.testing.assert_array_equal(amp.grad(amp.recompute(lambda x: f(x + 1).sum()))(X), 3 * (X + 1))


def test_under_compile_it_gives_the_same_gradients_and_keeps_less(backend):
    x, w = np.tile(X, (16, 1)), W / 8
    plain, nested = (amp.compile(stack(wrap, wrap)) for wrap in (plainly, amp.recompute))
    expected = amp.grad(plain, (0, 1))(x, w)
    assert_identical(amp.grad(nested, (0, 1))(x, w), expected)
    assert_identical(amp.compile(amp.grad(nested, (0, 1)))(x, w), expected)
    assert kept_bytes(nested, x, w) < 0.3 * kept_bytes(plain, x, w)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "log_softmax", "softmax", "gelu"])
def test_under_compile_a_fused_op_reads_the_forward_value_of_what_is_recomputed(name):
    def loss(wrap, x):
        return (wrap(lambda x: np.exp(getattr(amp.ops, name)(np.sin(x))))(x) * W).sum()

    value, gradient = amp.compile(amp.value_and_grad(loss, 1))(amp.recompute, X)
    expected = amp.value_and_grad(loss, 1)(plainly, X.astype(np.float64))
    np.testing.assert_allclose(value, expected[0], rtol=1e-4)
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-4, atol=1e-5)


def test_a_twelve_layer_gpt_keeps_a_quarter_at_most(monkeypatch):
    for name, value in {"LAYERS": 12, "WIDTH": 64, "TIME": 64}.items():
        monkeypatch.setattr(gpt, name, value)
    params, batch = gpt.init(RNG), RNG.integers(gpt.VOCAB, size=(2, 4, 64))

    def loss(wrap, params):
        x = params["tokens"][batch[0]]
        for block in params["blocks"]:
            x = wrap(transformer_block)(x, block)
        return amp.ops.cross_entropy(x @ params["tokens"].T, batch[1])

    def transformer_block(x, p):
        x = x + gpt.attention(gpt.layer_norm(x, **p["norm1"]), p["qkv"], p["out"])
        return x + gpt.gelu(gpt.layer_norm(x, **p["norm2"]) @ p["up"]) @ p["down"]

    losses = [amp.autocast("float16")(lambda p, w=w: loss(w, p)) for w in (amp.recompute, plainly)]
    assert_identical(*(amp.grad(f)(params) for f in losses))
    recomputed, stored = (kept_bytes(f, params) for f in losses)
    assert 4 * recomputed < stored


def test_without_a_gradient_it_changes_nothing():
    np.testing.assert_array_equal(amp.recompute(np.tanh, offload=True)(X), np.tanh(X))
