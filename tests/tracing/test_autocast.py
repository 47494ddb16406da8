import collections
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import amp
from tests.numerics import BF16

X = np.ones((2, 2), np.float32)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: np.ndarray
    name: str = "layer"


def square(x):
    return x @ x


def test_bare_and_called_forms_keep_the_functions_name():
    for decorated in (
        amp.autocast(square),
        amp.autocast()(square),
        amp.autocast(np.float16)(square),
    ):
        assert decorated.__name__ == "square"
        np.testing.assert_array_equal(decorated(X), np.float16(2 * X), strict=True)


def test_arrays_in_any_nesting_go_in_and_come_out_plain():
    @amp.autocast("bfloat16")
    def function(tree, *, layer):
        product = tree["a"][0].first @ layer.w
        return {"pair": Pair(product, "text"), "layers": [Layer(product + 1)], "none": None}

    result = function({"a": [Pair(X, 3)]}, layer=Layer(X))
    assert type(result["pair"].first) is type(result["layers"][0].w) is np.ndarray
    assert result["layers"][0].w.dtype == BF16
    assert (result["pair"].second, result["none"]) == ("text", None)


class Model:
    def __init__(self):
        self.layers, self.history, self.calls = [Layer(2 * X)], [], 0
        self.itself, self.project = self, self._project
        self.spare = X

    def _project(self):
        return self.layers[0].w @ self.layers[0].w

    @amp.autocast("float16")
    def __call__(self, fail=False):
        self.calls += 1
        self.last = self.itself.project()
        self.history.append(self.last)
        del self.spare
        if fail:
            raise KeyError
        return self


def test_a_method_traces_what_self_holds_and_stores_on_the_real_object():
    model = Model()
    layers, history, weight = model.layers, model.history, model.layers[0].w
    assert model() is model
    assert model.layers is layers
    assert model.layers[0].w is weight
    assert model.itself is model.project.__self__ is model
    assert (model.calls, hasattr(model, "spare")) == (1, False)
    assert type(model.last) is type(history[0]) is np.ndarray
    np.testing.assert_array_equal(model.last, np.float16(8 * X), strict=True)


def test_an_exception_leaves_no_tracer_and_no_state_behind():
    model = Model()
    with pytest.raises(KeyError):
        model(fail=True)
    assert type(model.last) is np.ndarray
    assert amp.ops.softmax(np.float16(X)).dtype == np.float16


def test_what_is_stored_in_an_argument_lands_in_it():
    @amp.autocast
    def remember(x, cache):
        cache["keys"] = np.concatenate([cache["keys"], x @ x])

    cache = {"keys": np.zeros((0, 2), np.float16)}
    remember(X, cache)
    remember(X, cache)
    np.testing.assert_array_equal(cache["keys"], np.full((4, 2), 2, np.float16), strict=True)


def test_blocks_change_the_precision_and_restore_it():
    @amp.autocast("float16")
    def function(x):
        with amp.autocast("bfloat16"):
            nested = x @ x
        with amp.autocast(enabled=False):
            disabled = x @ x
        with amp.keep_fp32():
            kept = amp.autocast(square)(x)
        return nested, disabled, kept, amp.keep_fp32(square)(x), amp.keep_fp32()(square)(x), x @ x

    names = [result.dtype.name for result in function(np.float64(X))]
    assert names == ["bfloat16", "float64", "float32", "float32", "float32", "float16"]


def test_outside_traced_code_an_autocast_block_raises_and_keep_fp32_does_nothing():
    with pytest.raises(amp.TracingError, match="nothing to intercept"), amp.autocast():
        pass
    with amp.keep_fp32():
        assert amp.autocast(square)(X).dtype == np.float16


def test_a_call_with_no_op_in_16_bits_warns():
    with pytest.warns(amp.PrecisionWarning, match="no op in .* ran in float16") as caught:
        amp.autocast(lambda: X @ X)()
    assert caught[0].filename == __file__


def test_a_generator_is_refused():
    with pytest.raises(TypeError, match="generator"):
        amp.autocast(lambda x: (yield x))


def test_a_tracer_that_outlives_its_call_acts_as_its_value():
    leaked = []
    amp.grad(amp.autocast(lambda x: leaked.append(x @ x) or leaked[0].sum()))(X)
    (h,) = leaked
    assert (h.dtype, type(h + 1), float(h[0, 0])) == (np.float16, np.ndarray, 2)
    h[0] += 1
    np.testing.assert_array_equal(np.asarray(h), [[3, 3], [2, 2]])


def test_threads_do_not_share_a_policy():
    barrier = threading.Barrier(2, timeout=30)

    def function(params):
        barrier.wait()
        product = params["w"] @ params["w"]
        barrier.wait()
        return product

    shared = {"w": X}
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda dtype: amp.autocast(dtype)(function)(shared), ["float16", "bf16"])
        assert [result.dtype for result in results] == [np.float16, BF16]


def test_a_thread_started_by_traced_code_keeps_its_precision_and_gradient():
    def loss(x):
        with ThreadPoolExecutor(1) as pool:
            h = pool.submit(square, x).result()
        return h.sum(), h

    gradient, h = amp.grad(amp.autocast(loss), has_aux=True)(X)
    assert h.dtype == np.float16
    np.testing.assert_array_equal(gradient, 4)


def test_a_weight_is_cast_once_in_a_call_and_afresh_in_the_next():
    @amp.autocast
    def recurrent(h, w):
        for _ in range(5):
            h = h @ w.T
        return h

    w = np.eye(2, dtype=np.float32)
    assert [node.op.name for node in amp.make_graph(recurrent)(X, w).nodes].count("cast") == 2
    w *= 2
    np.testing.assert_array_equal(recurrent(X, w), 32)


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="MaskedArray"):
        amp.autocast(np.matmul)(X, np.ma.array(X))


def test_nested_code_keeps_what_it_does_not_override():
    @amp.autocast("bfloat16", deny="add")
    def outer(x):
        with amp.autocast(deny="tanh"):
            h = x @ x
            return h, np.tanh(h), h + 1, amp.autocast(lambda x: x @ x + 1)(x)

    assert [y.dtype.name for y in outer(X)] == ["bfloat16", "float32", "float32", "float32"]


def test_keep_fp32_works_in_a_thread_that_traced_code_starts():
    @amp.autocast
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(amp.keep_fp32(square), x).result(), pool.submit(square, x).result()

    assert [y.dtype for y in function(X)] == [np.float32, np.float16]


def test_a_dict_may_be_keyed_by_the_layers():
    layer, cache = Model(), {}
    remember = amp.autocast(
        lambda layer, cache: cache.setdefault(layer, []).append(layer.project())
    )
    for _ in range(3):
        remember(layer, cache)
    assert [(key, len(values)) for key, values in cache.items()] == [(layer, 3)]


def test_an_array_that_is_only_moved_is_not_narrowed_by_level_o2():
    queue = [X.copy(), X]
    amp.autocast(level="O2")(lambda queue: square(queue.pop(0)))(queue)
    assert len(queue) == 1
    assert queue[0] is X


def test_a_list_that_is_also_changed_under_another_name():
    log = [X]
    amp.autocast(lambda items: log.append("seen") or square(items[0]))(log)
    assert log[1:] == ["seen"]
    with pytest.raises(amp.TracingError, match="cannot be merged"):
        amp.autocast(lambda items: log.append("seen") or items.append(square(items[0])))(log)


def test_a_sparse_matrix_gets_its_turn_at_an_operator():
    product = amp.autocast(lambda x: square(x) @ scipy.sparse.eye_array(2, format="csr"))(X)
    np.testing.assert_array_equal(product, 2)
