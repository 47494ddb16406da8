"""Small models with one fault each. A comment marks its line, with its kind and its phase."""

import numpy as np

import amp

MODELS = {}


def planted(dtype, *args, **options):
    def register(model):
        MODELS[model.__name__] = (model, args, {"dtype": dtype, **options})
        return model

    return register


def normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def rms_norm(h):
    return h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True))


X, W, V = normal(16, 32), normal(32, 32, seed=1, scale=0.2), normal(32, 32, seed=2, scale=0.2)


@planted("float16", np.array([[200.0, 200]]), np.array([[200.0, 1], [150, 1]]))
def projection_overflows(x, w):
    h = x @ w  # overflow forward
    return rms_norm(h)


@planted("float16", 200 * X, W, V)
def product_overflows(x, w, v):
    gate, up = x @ w, x @ v
    h = gate * up  # overflow forward
    return rms_norm(h) @ w


@planted("float16", 100 * X, W, V)
def scores_overflow(x, w, v):
    q = x @ w
    scores = q @ q.T  # overflow forward
    return amp.ops.softmax(scores / 1e5) @ (x @ v)


@planted("float16", 4 * X, W, V)
def operand_overflows(x, w, v):
    e = np.exp(x @ w)
    return rms_norm(e @ v)  # overflow forward


@planted("float16", X, W)
def residual_stream_overflows(x, w):
    h = x @ w
    for _ in range(12):
        h = h * 3  # overflow forward
        h = h + np.tanh(h)
    return rms_norm(h @ w)


@planted("float16", X, W)
def nearly_overflows(x, w):
    h = np.tanh(x @ w)
    return rms_norm(h * 40000)  # headroom forward


@planted("float16", X, W, V)
def product_underflows(x, w, v):
    a, b = x @ w * 1e-4, x @ v * 1e-4
    h = a * b  # underflow forward
    return rms_norm(h)


@planted("float16", X, W, np.full(32, -1e9, np.float32))
def mask_becomes_infinite(x, w, mask):
    scores = x @ w
    masked = scores * 0.001 + mask  # overflow forward
    return amp.ops.softmax(masked)


@planted("bfloat16", X, W)
def offset_cancels(x, w):
    h = x @ w
    shifted = h + 1000  # cancellation forward
    return shifted - shifted.mean(-1, keepdims=True)


@planted("float16", 50 + 0.1 * X)
def distances_cancel(x):
    inner = x @ x.T / 100  # overflow forward
    return np.sqrt(inner)


@planted("bfloat16", np.abs(X), np.abs(W))
def total_stalls(x, w):
    step = total = x @ w
    for _ in range(1000):
        total = total + step  # accumulation forward
    return np.log(total) * total


@planted("bfloat16", np.array([[1.0]]), np.array([[256.0, 257, 258, 259]]))
def positions_merge(frequencies, positions):
    angles = frequencies @ positions  # precision forward
    return np.cos(angles)


@planted("bfloat16", X, W, np.arange(1000.0, 1016)[:, None], np.geomspace(1, 0.1, 32)[None])
def rotary_attention(x, w, positions, frequencies):
    q = x @ w
    angles = positions @ frequencies  # precision forward
    q = q * np.cos(angles) + q[:, ::-1] * np.sin(angles)
    return amp.ops.softmax(q @ q.T / 32) @ x


@planted("bfloat16", np.array([[1.0, 1]]), np.array([[1, 1, 0], [0, 0.002, 0]]))
def router_ties(x, router):
    logits = x @ router  # choice forward
    return logits.argmax(-1)


@planted("bfloat16", X, 1 + normal(32, 4, scale=0.002), normal(4, 32, 32))
def router_picks_other_experts(x, router, experts):
    logits = x @ router  # choice forward
    _, chosen = amp.ops.topk(logits, 1)
    return np.einsum("ti,tio->to", x, experts[chosen[:, 0]])


@planted("bfloat16", X, W)
def probability_saturates(x, w):
    h = x @ w
    p = np.tanh(0.1 * h + 4)  # cancellation forward
    return 1 - p


@planted("float16", normal(32, scale=1e-6), X, W, grad=True)
def gradient_overflows(gain, x, w):
    h = np.tanh(x @ w) * 100
    small = h * (gain * 100 + 1e-3)
    large = small * 4000  # overflow backward
    return np.sum(large * np.abs(x) * 30)


@planted("float16", {"a": np.ones(32), "b": np.ones(32)}, X, W, grad=True)
def gradient_underflows(p, x, w):
    h = np.tanh(x @ w)
    main, side = h * p["a"], h * p["b"]
    penalty = side * 1e-14  # underflow backward
    return np.sum(main * main) + np.sum(penalty * penalty) * 1e13


@planted("float16", {"w": W}, X, grad=True)
def overflows_in_training(p, x):
    h = x @ p["w"] * 200
    energy = h * abs(h)  # overflow forward
    return np.mean(rms_norm(energy) * np.sign(h))
