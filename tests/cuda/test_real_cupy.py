"""The stand-in's dispatch is our reading of CuPy's. This holds the backend to CuPy's own.

CuPy's array class works without a driver as long as it launches and copies nothing. So here the
arrays, their views and their protocols are real, over the emulator's memory.
"""

import inspect
import operator
import sys

import cupy
import cupyx.scipy.special as cupys_special
import gpt
import numpy as np
import pytest
import scipy.special

import amp
from amp.backends.cuda import dispatch, driver
from amp.base import trees
from amp.primitives.special import SCIPY
from tests.cuda.emulator import arrays, streams
from tests.cuda.emulator.machine import Block, machine
from tests.cuda.test_tracing import CALLS, W, X
from tests.cuda.test_training import SMALL
from tests.numerics import relative_l2


def on_host(x):
    return machine().view(x.data.ptr, x.shape, x.dtype, x.strides)


def uploaded(x, dtype=None):
    if type(x) is cupy.ndarray:
        return x
    array = cupy.ndarray(np.shape(x), np.asarray(x, dtype).dtype)
    on_host(array)[...] = x
    return array


def allocate(size):
    block = Block(size, 0)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, size, block, 0), 0)


@pytest.fixture
def real(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", cupys_special)
    monkeypatch.setattr(driver, "cupy", cupy)
    for name in ("Device", "Module", "get_current_stream"):
        monkeypatch.setattr(cupy.cuda, name, getattr(streams, name))
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", streams.get_device)
    monkeypatch.setattr(cupy, "asarray", uploaded)
    monkeypatch.setattr(cupy, "ones", lambda *args: uploaded(np.ones(*args)))
    monkeypatch.setattr(cupy, "eye", lambda n, dtype: uploaded(np.eye(n, dtype=dtype)))
    for name, member in {
        "device": property(lambda x: streams.Device(0)),
        "copy": lambda x, order="C": uploaded(on_host(x)),
    }.items():
        monkeypatch.setattr(cupy.ndarray, name, member)
    with cupy.cuda.using_allocator(allocate):
        yield cupy


def test_the_stand_ins_for_streams_graphs_and_memory_have_cupys_signatures():
    pairs = [(getattr(arrays.ndarray, n), getattr(cupy.ndarray, n)) for n in ("get", "set")]
    for name, ours in vars(arrays.cupy.cuda).items():
        theirs = getattr(cupy.cuda, name)
        if callable(ours) and name != "Graph":  # which only a stream makes
            pairs.append((ours, theirs))
        if isinstance(ours, type):
            methods = [n for n, x in vars(ours).items() if callable(x) and n[0] != "_"]
            pairs += [(getattr(ours, n), getattr(theirs, n)) for n in methods]
    assert len(pairs) > 25
    for ours, theirs in pairs:
        given = list(inspect.signature(ours).parameters.values())
        assert given == list(arrays.signature_of(theirs).parameters.values())[: len(given)], ours


@pytest.mark.parametrize("name", CALLS)
def test_cupys_own_functions_and_operators_reach_the_tracers(real, name):
    def run(xp, move):
        return amp.autocast("bfloat16")(lambda x, w: CALLS[name](xp, x, w))(move(X), move(W))

    actual, expected = run(real, uploaded), run(np, np.asarray)
    assert (type(actual), actual.dtype) == (cupy.ndarray, expected.dtype)
    assert relative_l2(on_host(actual), expected) < 2e-3


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "pow", "dot"])
def test_a_plain_array_on_the_left_leaves_the_op_to_the_tracer(real, name):
    apply = getattr(operator, name, lambda plain, x: plain.dot(x))
    x = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    actual = amp.autocast("float32")(lambda y: apply(uploaded(x.T), y))(uploaded(x))
    np.testing.assert_allclose(on_host(actual), apply(x.T, x), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", SCIPY)
def test_cupys_special_functions_are_traced_like_scipys(real, monkeypatch, name):
    def ops(module, move):
        function = getattr(module, name)
        graph = amp.make_graph(lambda x: function(*[x] * function.nin))(move(np.float32([0.5])))
        return [node.op for node in graph.nodes]

    monkeypatch.setattr(dispatch.fallback, "run", lambda op, operands, *_: operands[0])
    assert ops(cupys_special, uploaded) == ops(scipy.special, np.asarray) != []


def test_the_gpts_gradient_on_cupys_own_arrays(real, monkeypatch):
    for name, size in SMALL.items():
        monkeypatch.setattr(gpt, name, size)
    rng = np.random.default_rng(0)
    arguments = gpt.init(rng), *rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME))
    function = amp.value_and_grad(amp.autocast("float16")(gpt.loss))
    actual, expected = function(*trees.map_leaves(uploaded, arguments)), function(*arguments)
    for got, wanted in zip(trees.flatten(actual)[0], trees.flatten(expected)[0], strict=True):
        assert relative_l2(on_host(got), wanted) < 5e-3
