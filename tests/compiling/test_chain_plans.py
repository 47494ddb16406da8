"""Which programs become chains, seen in their plans. test_chains.py checks their results."""

import gpt
import numpy as np
import pytest

import amp
from amp.backends import cpu
from amp.ir.plan import Chain, Matmul, nbytes
from tests.compiling.classifiers import LOSSES

HEADS, FEATURES = 4, 16


@pytest.fixture(autouse=True)
def _needs_chains(plans):
    if not cpu.Program.runs_chains():
        pytest.skip("this processor has no matmul kernel, which chains need")


def mask(q):
    return np.triu(np.full((q.shape[-2],) * 2, -1e9, np.float32), 1)


def plain(q, k, v, *_):
    return gpt.softmax(q @ k.mT / 4 + mask(q)) @ v


def by_einsum(q, k, v, *_):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = np.where(mask(q.swapaxes(1, 2)) == 0, np.einsum("bthd,bshd->bhts", q, k), -np.inf)
    return np.einsum("bshd,bhts->bthd", v, gpt.softmax(scores))


def heads_last(q, k, v, *_):
    scores = np.einsum("bhtd,bhsd->btsh", q, k) + mask(q)[..., None]
    return np.einsum("btsh,bhsd->bhtd", amp.ops.softmax(scores, axis=2), v)


def by_loop(q, k, v, *_):
    return np.stack([plain(q[0, h], k[0, h], v[0, h]) for h in range(HEADS)])


def keys_first(q, k, v, *_):
    e = np.exp((scores := k @ q.mT + mask(q).T) - scores.max(-2, keepdims=True))
    return v.mT @ (e / e.sum(-2, keepdims=True))


def normalised_last(q, k, v, *_):
    e = np.exp((scores := q @ k.mT + mask(q)) - scores.max(-1, keepdims=True))
    return e @ v / e.sum(-1, keepdims=True)


def without_keepdims(q, k, v, *_):
    e = np.exp((scores := q @ k.mT + mask(q)) - scores.max(-1)[..., None])
    return e / e.sum(-1)[:, :, :, None] @ v


def masked_by_assignment(q, k, v, *_):
    scores = q @ k.mT
    scores[..., mask(q) < 0] = -np.inf
    return gpt.softmax(scores) @ v


def masked_by_indices(q, k, v, *_):
    scores = q @ k.mT
    scores[:, :, *np.triu_indices(q.shape[-2], 1)] = -np.inf
    return gpt.softmax(scores) @ v


def repeated_keys(q, k, v, *_):
    return plain(q, np.repeat(k[:, :2], 2, 1), np.repeat(v[:, :2], 2, 1))


def grouped_by_einsum(q, k, v, *_):
    scores = np.einsum("bghtd,bgsd->bghts", q.reshape(2, 2, 2, -1, FEATURES), k[:, :2])
    return np.einsum("bghts,bgsd->bghtd", gpt.softmax(scores + mask(q)), v[:, :2])


def padded_with_dropout(q, k, v, real, rng):
    scores = np.where(real, q @ k.mT + mask(q), -1e9)
    return amp.ops.dropout(gpt.softmax(scores), 0.1, rng=rng) @ v


def without_softmax(q, k, v, *_):
    return (np.maximum(q @ k.mT, 0) * (mask(q) == 0)) @ v


def by_op(q, k, v, real, _):
    return amp.ops.attention(q, k[:, :2], v[:, :2], real, causal=True)


def recomputed(q, k, v, *_):
    return amp.recompute(lambda *qkv: np.sin(plain(*qkv)))(q, k, v)


def held(plans, spelling, time):
    """Return the bytes of the two passes' own buffers."""
    x, real = np.ones((2, HEADS, time, FEATURES), np.float32), np.ones((2, 1, 1, time), bool)
    loss = amp.autocast("bfloat16")(lambda qkv, *rest: (spelling(*qkv, *rest) ** 2).sum())
    amp.grad(amp.compile(loss))([x, x + 1, x + 2], real, np.random.default_rng(0))
    buffers = {x for plan in plans[-2:] for step in plan.steps for x in step.writes}
    return sum(map(nbytes, buffers))


@pytest.mark.parametrize(
    "spelling",
    [
        plain,
        by_einsum,
        heads_last,
        by_loop,
        keys_first,
        normalised_last,
        without_keepdims,
        masked_by_assignment,
        masked_by_indices,
        repeated_keys,
        grouped_by_einsum,
        padded_with_dropout,
        without_softmax,
        by_op,
        recomputed,
    ],
)
def test_attention_takes_linear_memory_and_can_skip_however_it_is_spelt(plans, spelling):
    assert held(plans, spelling, 1024) < 4.1 * held(plans, spelling, 256)
    steps = [step for plan in plans for step in plan.steps]
    assert not any(isinstance(step, Matmul) for step in steps)
    assert all(step.ranges for step in steps if isinstance(step, Chain))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_classifier_with_no_gradient_stores_no_logits(plans, loss):
    x, w = np.ones((4, 250, 64), np.float32), np.ones((64, 5000), np.float32)
    function = amp.autocast("bfloat16")(lambda x, w, y: loss((x @ w).reshape(1000, -1), y))
    amp.compile(function)(x, w, np.zeros(1000, int))
    assert plans[0].arena < 1000 * 5000 * 2 / 4


def test_dense_layers_and_a_classifiers_logits_are_not_computed_twice(plans):
    def loss(w, x):
        logits = gpt.layer_norm(gpt.gelu(x @ w[0]) @ w[1], 1, 0) @ w[2]
        return amp.ops.cross_entropy(logits, np.zeros(len(x), int))

    w = [np.ones(shape, np.float32) for shape in ((64, 256), (256, 64), (64, 1000))]
    amp.compile(amp.grad(amp.autocast("bfloat16")(loss)))(w, np.ones((2000, 64), np.float32))
    chains = [step for step in plans[0].steps if isinstance(step, Chain)]
    products = sum(isinstance(step, Matmul) for step in plans[0].steps)
    assert products + sum(len(chain.products) for chain in chains) == 3 + 3 + 2
