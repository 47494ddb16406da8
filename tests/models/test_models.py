"""Models written with no thought of amp, run as they are. Never edit one to make it pass."""

import copy

import ml_dtypes
import numpy as np
import pytest

import amp
from amp.base import trees
from tests.models import attention, char_gru, cnn, fno, gnn, llama, lstm, mlp, pinn, vae
from tests.numerics import check_gradients

# The products that each model's source asks for, less those that it keeps from amp.
MATMULS = {
    lstm: 2 * 6 + 1,
    mlp: 3 * 3 * 3,  # epochs, layers, and one product forward with two backward
    llama: 4 * (2 * 9 + 1),
    cnn: 3,
    attention: 3 + 1 + 2 + 1,
    pinn: 3 * 3 + 3,
    fno: 3,  # the two spectral products are complex
    gnn: 3,
    vae: 4 + 3,
    char_gru: 2 * 7 * (7 + 11),
}


def name_of(model):
    return model.__name__.rpartition(".")[2]


every_model = pytest.mark.parametrize("model", MATMULS, ids=name_of)
both_formats = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def build(model, dtype=np.float32):
    return model.setup(np.random.default_rng(0), dtype)


def leaves(x, path=""):
    """Everything that `x` holds, by path, found without amp's help."""
    if isinstance(x, np.random.Generator):
        return {path: str(x.bit_generator.state)}
    if isinstance(x, dict):
        items = x.items()
    elif isinstance(x, list | tuple):
        items = enumerate(x)
    elif type(x).__module__.startswith("tests.models"):
        items = vars(x).items()
    else:
        return {path: x}
    return {p: leaf for key, item in items for p, leaf in leaves(item, f"{path}.{key}").items()}


def is_inexact(x):
    return isinstance(x, np.ndarray | np.generic | float) and np.asarray(x).dtype.kind in "fcV"


class Outcome:
    """What a call returned, and what it left on `self` and in its arguments."""

    def __init__(self, model, decorate=lambda function: function, dtype=np.float32):
        function, args = build(model, dtype)
        state = {"self": getattr(function, "__self__", None), "args": args}
        arrays = {path: x for path, x in leaves(state).items() if isinstance(x, np.ndarray)}
        self.before = {path: x.copy() for path, x in arrays.items()}
        self.after = leaves({"result": decorate(function)(*args), **state})
        self.replaced = {path for path, x in arrays.items() if self.after[path] is not x}

    def change(self, path):
        """A small update to a large weight would pass for right even if it were lost."""
        return np.asarray(self.after[path]).astype(np.complex128) - self.before.get(path, 0)

    def assert_matches(self, expected, tolerance):
        assert self.after.keys() == expected.after.keys()
        assert self.replaced == expected.replaced
        for path, x in expected.after.items():
            found = self.after[path]
            if not is_inexact(x):
                assert type(found) is type(x), path
                np.testing.assert_array_equal(found, x, err_msg=path, strict=True)
                continue
            assert type(found) is np.ndarray or np.isscalar(found), path
            assert np.shape(found) == np.shape(x), path
            error = np.linalg.norm(self.change(path) - expected.change(path))
            assert error <= tolerance * np.linalg.norm(expected.change(path)), path


@both_formats
@every_model
def test_results_and_state_stay_close_to_numpys(model, dtype, backend):
    found = Outcome(model, amp.autocast(dtype))
    found.assert_matches(Outcome(model), 8 * float(ml_dtypes.finfo(dtype).eps))
    for path in found.before.keys() - found.replaced:
        assert found.after[path].dtype == found.before[path].dtype, path


@both_formats
@every_model
def test_the_matmuls_run_in_16_bits(model, dtype):
    function, args = build(model)
    graph = amp.make_graph(amp.autocast(dtype)(function))(*args)
    matmuls = [n for n in graph.nodes if n.op.name == "matmul" and n.output.dtype.kind != "c"]
    assert len(matmuls) == MATMULS[model]
    assert {x.dtype.name for node in matmuls for x in (*node.inputs, node.output)} == {dtype}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@every_model
def test_disabled_autocast_is_numpy(model, dtype, backend):
    """Up to the order of a sum, and the last bit of a function such as exp."""
    found, expected = (
        Outcome(model, amp.autocast(enabled=False), dtype),
        Outcome(model, dtype=dtype),
    )
    found.assert_matches(expected, 64 * np.finfo(dtype).eps)
    for path, x in expected.after.items():
        assert type(found.after[path]) is type(x), path
        assert np.asarray(found.after[path]).dtype == np.asarray(x).dtype, path


@pytest.mark.parametrize("model", [attention, cnn, fno, gnn, lstm, pinn], ids=name_of)
def test_gradients_match_finite_differences(model):
    loss, (params, *data) = build(model, np.float64)
    parts, structure = trees.flatten(params)
    arrays = [x for x in parts if isinstance(x, np.ndarray)]

    def of_arrays(*arrays):
        given = iter(arrays)
        filled = [next(given) if isinstance(x, np.ndarray) else x for x in parts]
        return amp.autocast(enabled=False)(loss)(structure.unflatten(filled), *copy.deepcopy(data))[
            0
        ]

    check_gradients(of_arrays, *arrays)


def test_a_dataclass_gets_a_dataclass_of_gradients():
    loss, args = build(attention)
    grads, _ = amp.grad(amp.autocast("float16")(loss), has_aux=True)(*args)
    assert (type(grads), type(grads.heads)) == (attention.Encoder, attention.Heads)
    assert grads.pad_id is None
    assert not grads.embedding[0].any(), "padding is masked"
    assert grads.embedding[1].all()


precisions = pytest.mark.parametrize(
    ("autocast", "dtype", "tolerance"),
    [
        pytest.param(amp.autocast(enabled=False), np.float64, 1e-12, id="float64"),
        pytest.param(amp.autocast("float16"), np.float32, 8 * 2**-10, id="float16"),
        pytest.param(amp.autocast("bfloat16"), np.float32, 8 * 2**-7, id="bfloat16"),
    ],
)


def assert_close(found, expected, tolerance):
    found, expected = leaves(found), leaves(expected)
    assert found.keys() == expected.keys()
    for path, x in expected.items():
        assert (found[path].shape, found[path].dtype) == (x.shape, x.dtype), path
        assert np.linalg.norm(found[path] - x) <= tolerance * np.linalg.norm(x), path


@precisions
def test_the_mlps_gradient_matches_its_own_backward(autocast, dtype, tolerance):
    fit, batch = build(mlp, dtype)
    grads = amp.grad(autocast(mlp.MLP.loss))(fit.__self__, *batch)

    by_hand = build(mlp, dtype)[0].__self__
    by_hand.loss(*batch)
    # Its backward pass leaves out the 1e-12 that its loss adds inside the logarithm.
    p = np.choose(batch[1], by_hand.criterion.probs.T)[:, None]
    grad = by_hand.criterion.backward() * p / (p + 1e-12)
    for layer in reversed(by_hand.layers):
        grad = layer.backward(grad)
    expected = [(layer.dW, layer.db) for layer in by_hand.layers[::2]]
    assert_close([(layer.W, layer.b) for layer in grads.layers[::2]], expected, tolerance)


@precisions
def test_the_grus_gradient_matches_its_own_backward(autocast, dtype, tolerance):
    _, (params, _, hprev, _) = build(char_gru, dtype)
    text = [char_gru.char_to_ix[c] for c in char_gru.data[:8]]
    args = params, text[:-1], text[1:], hprev
    _, expected, _ = char_gru.lossFun(*args)
    assert max(np.abs(g).max() for g in expected) < 5, "nothing was clipped"
    grads = amp.grad(lambda *args: autocast(char_gru.lossFun)(*args)[0])(*args)
    assert_close(grads, expected, tolerance)


@precisions
def test_nested_gradients_match_the_pinns_own_derivatives(autocast, dtype, tolerance):
    _, (params, x) = build(pinn, dtype)
    u_x = amp.grad(lambda params, x: autocast(pinn.network)(params, x).sum(), 1)
    u_xx = amp.grad(lambda params, x: u_x(params, x).sum(), 1)
    assert_close([u_x(params, x), u_xx(params, x)], pinn.derivatives(params, x)[1:], tolerance)

    def nested(params):
        return np.mean((u_xx(params, x) - pinn.source(x)) ** 2)

    def by_hand(params):
        return np.mean((pinn.derivatives(params, x)[2] - pinn.source(x)) ** 2)

    assert_close(amp.grad(nested)(params), amp.grad(by_hand)(params), tolerance)
