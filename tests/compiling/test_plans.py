"""What the passes make of a graph: which kernels, and how much memory."""

import gpt
import numpy as np
import pytest

import amp
from amp.backends import cpu
from amp.ir.plan import Action, Call, Kernel, Matmul, nbytes
from tests.compiling.classifiers import LOSSES, tied

X = np.ones((8, 50, 64), np.float32)
V, W = np.ones(64, np.float32), np.ones((64, 64), np.float32)


def ops_of(plan):
    return [i.op.name for kernel in plan.kernels() for i in kernel.instructions if i.op]


def by_logsumexp(x):
    top = np.max(x, axis=2)
    return np.exp(x - (top + np.log(np.sum(np.exp(x - top[:, :, None]), 2)))[..., np.newaxis])


def on_a_matrix(x):
    e = np.exp(x.reshape(-1, 64) - x.max(-1).reshape(-1, 1))
    return (e * (1 / e.sum(1, keepdims=True))).reshape(x.shape)


@pytest.mark.parametrize(
    "function",
    [
        gpt.softmax,
        by_logsumexp,
        on_a_matrix,
        amp.ops.softmax,
        lambda x: gpt.layer_norm(x, V, V),
        lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5),
        lambda x: x * (np.mean(x**2, (1, 2), keepdims=True) + 1e-6) ** -0.5,
        gpt.gelu,
    ],
)
def test_a_row_function_is_one_kernel_however_it_is_spelt(plans, function):
    amp.compile(function)(X)
    (kernel,) = plans[0].steps
    assert (len(kernel.accesses(Action.STORE)), plans[0].arena) == (1, 0)


def test_a_row_sum_that_is_spread_down_columns_is_not_taken_for_a_softmax(plans):
    amp.compile(lambda x: x - x.sum(-1))(W)
    assert len(plans[0].steps) == 2


def test_what_follows_a_matmul_is_its_epilogue(plans):
    amp.compile(lambda x, w, b: gpt.gelu(x @ w + b))(X, W, V)
    (product,) = plans[0].steps
    assert isinstance(product, Matmul)
    assert "tanh" in ops_of(plans[0])


def test_a_large_weight_and_its_gradient_are_cast_by_the_matmuls(plans):
    loss = amp.autocast("bfloat16")(lambda w, v, x: np.tanh(np.tanh(x @ w) @ v.T).sum())
    w = np.ones((1024, 512), np.float32)
    amp.compile(amp.grad(loss, (0, 1)))(w, w.copy(), np.ones((8, 1024), np.float32))
    assert not any(isinstance(x, Kernel) and x.rows * x.columns == w.size for x in plans[0].steps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: (x @ v, v),
        lambda x, v: x @ v + v.sum(),
        lambda x, v: x.astype(np.float32) @ v,
        lambda x, v: x @ v @ v @ v,
    ],
    ids=["returned", "summed", "with a wide operand", "packed often"],
)
def test_a_weight_keeps_its_cast_where_the_matmul_cannot_replace_it(plans, function):
    x, w = np.ones((8, 1024), np.float16), np.ones((1024, 1024), np.float32)
    amp.compile(lambda x, w: function(x, w.astype(np.float16)))(x, w)
    assert not any(isinstance(step, Matmul) and step.rounds_right for step in plans[0].steps)


def test_repeated_dead_and_constant_work_is_dropped(plans):
    def function(x):
        np.sin(x)
        wide = x.astype(np.float32).astype(np.float16).copy()
        return np.tanh(wide) * np.tanh(x) * np.exp(np.ones_like(x)).cumsum(-1)

    amp.compile(function)(X.astype(np.float16))
    assert (ops_of(plans[0]), len(plans[0].steps)) == (["tanh", "multiply", "multiply"], 1)


def test_the_gradient_of_a_split_pads_nothing(plans):
    amp.compile(amp.grad(lambda x: sum(np.sin(part).sum() for part in np.split(x, 4, -1))))(X)
    assert not any(isinstance(step, Call) for step in plans[0].steps)


def test_a_chain_reuses_two_buffers(plans):
    amp.compile(lambda x, w: x @ w @ w @ w @ w @ w @ w)(X, W)
    assert 2 * X.nbytes <= plans[0].arena < 2.1 * X.nbytes


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_gpt_keeps_at_most_40_mib_and_its_kernels_do_not_multiply(plans, monkeypatch, dtype):
    def kept_and_kernels(layers):
        monkeypatch.setattr(gpt, "LAYERS", layers)
        params, tokens = gpt.init(np.random.default_rng(0)), np.zeros((2, gpt.BATCH, gpt.TIME), int)
        amp.grad(amp.compile(amp.autocast(dtype)(gpt.loss)))(params, *tokens)
        forward, backward = plans[-2:]
        sources = {cpu.fused.kernel_source(k).text for plan in plans[-2:] for k in plan.kernels()}
        assert sum(isinstance(step, Kernel) for step in backward.steps) < 30 * layers
        return sum(nbytes(view.base) for view in forward.outputs), len(sources)

    (kept, kernels), (twice, kernels_when_deeper) = kept_and_kernels(4), kept_and_kernels(8)
    assert kept <= 40 * 2**20
    assert twice <= 2 * kept
    assert kernels == kernels_when_deeper


def test_a_shared_weights_gradient_is_summed_as_it_goes(plans):
    def loss(w, h):
        for _ in range(60):
            h = np.tanh(h @ w)
        return h.sum()

    amp.compile(amp.grad(loss))(w := np.ones((512, 512), np.float32), np.ones((1, 512), np.float32))
    assert plans[0].arena < 10 * w.nbytes


def test_a_gradient_inside_compile_needs_no_more_memory_than_one_outside(plans):
    params, tokens = gpt.init(np.random.default_rng(0)), np.zeros((2, gpt.BATCH, gpt.TIME), int)
    loss = amp.autocast("float16")(gpt.loss)
    amp.grad(amp.compile(loss))(params, *tokens)
    amp.compile(amp.grad(loss))(params, *tokens)
    forward, backward, whole = plans
    kept = sum(nbytes(view.base) for view in forward.outputs)
    assert whole.arena <= kept + forward.arena + backward.arena


@pytest.mark.parametrize("classes", [5000, 151_936])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_classifier_holds_its_logits_once_and_passes_over_them_twice(plans, loss, classes):
    x, w = np.ones((64, 4), np.float32), np.ones((4, classes), np.float32)
    model = amp.autocast("bfloat16")(lambda p, t: loss(np.tanh(p[0] @ W[:4, :4]) @ p[1], t))
    amp.compile(amp.value_and_grad(model))((x, w), np.zeros(64, int))
    size = 64 * classes
    assert sum(k.rows * k.columns == size for k in plans[0].kernels()) == 2
    assert all(step.out.size <= 64 for step in plans[0].steps if isinstance(step, Call))
    assert plans[0].arena < 1.3 * 2 * size


def test_a_tied_weights_gradient_is_written_once(plans):
    table = np.ones((1000, 64), np.float32)
    amp.compile(amp.grad(tied))(table, np.zeros((2, 3), int))
    large = {x for step in plans[0].steps for x in step.writes if nbytes(x) >= table.nbytes}
    assert len(large) <= 2  # the product, and the result that its epilogue stores
    assert not any(
        isinstance(x, Kernel) and x.rows * x.columns == table.size for x in plans[0].steps
    )


def test_activations_lie_where_the_gradients_will_be(plans):
    def loss(weights, x):
        for w in weights:
            x = x @ w
        return x.sum()

    x = np.ones((512, 1024), np.float32)
    amp.compile(amp.grad(loss))([np.ones((1024, 1024), np.float32) for _ in range(12)], x)
    assert plans[0].arena < 4 * x.nbytes
