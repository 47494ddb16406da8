"""Only the user's traced code gets the substitutes, and they leave nothing behind."""

import importlib.util
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy import mean, zeros

import amp

W = np.array([1.0, 2.0])
ZEROS = (np.zeros,)
untouched = amp.autocast(enabled=False)
MODEL = """
import numpy as np
from numpy import *

def kind():
    return type(np.zeros(2))

def loss(w):
    x, y = np.zeros(2), ones(2)
    x += w
    y *= w
    return (x * y).sum()
"""


def load(path, name):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(MODEL)
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def is_untouched():
    return type(np) is types.ModuleType and np.zeros is globals()["zeros"] is ZEROS[0]


def test_numpy_is_as_it_was_after_a_call_that_returns_or_raises():
    before = dict(vars(np))
    untouched(lambda w: zeros(2) + w)(W)
    with pytest.raises(ZeroDivisionError):
        amp.grad(untouched(lambda w: 1 / 0))(W)
    assert is_untouched()
    assert all(vars(np)[name] is x for name, x in before.items())


def test_another_thread_sees_plain_numpy_during_a_call():
    def look():
        return np.zeros is ZEROS[0], type(np.zeros(2)), type(zeros(2))

    with ThreadPoolExecutor(1) as pool:
        seen = untouched(lambda w: pool.submit(look).result())(W)
    assert seen == (True, np.ndarray, np.ndarray)


def test_calls_in_two_threads_may_end_in_either_order():
    begun, ended = threading.Event(), threading.Event()

    def slow(w):
        begun.set()
        ended.wait(10)
        x = zeros(2)
        x += w
        return x.sum()

    with ThreadPoolExecutor(1) as pool:
        later = untouched(lambda w: (pool.submit(amp.grad(slow), W), begun.wait(10))[0])(W)
        ended.set()
        np.testing.assert_array_equal(later.result(), 1)
    assert is_untouched()


def test_an_extension_that_looks_up_a_constructor_gets_numpys():
    made = untouched(lambda w: [type(np.random.default_rng(0).normal(size=2))])(W)
    assert made == [np.ndarray]


def test_a_patch_is_seen_and_can_be_undone():
    def patched(w):
        with mock.patch("numpy.zeros", return_value="patched"):
            return np.zeros(2)

    assert untouched(patched)(W) == "patched"
    assert is_untouched()


def test_a_module_that_is_not_listed_is_the_users_too(tmp_path):
    model = load(tmp_path / "model.py", "model")
    for loss in (model.loss, lambda w: model.loss(w)):
        np.testing.assert_array_equal(amp.grad(loss)(W), 2 * W)
    assert model.ones is np.ones


def test_an_installed_package_is_the_users_only_if_its_function_is_traced(tmp_path, monkeypatch):
    model = load(tmp_path / "site-packages" / "shipped" / "model.py", "shipped.model")
    monkeypatch.setitem(sys.modules, "shipped.model", model)
    np.testing.assert_array_equal(amp.grad(model.loss)(W), 2 * W)
    assert untouched(lambda w: model.kind())(W) is np.ndarray


def test_a_closure_that_imported_a_function_gets_the_substitute():
    from numpy import array

    np.testing.assert_array_equal(amp.grad(lambda w: array([w[0], 3 * w[1]]).sum())(W), [1, 3])
    assert array is np.array


def test_what_a_module_makes_while_it_is_imported_is_plain():
    def imports(w):
        exec(compile("import numpy as np; x = np.ones(2)", "model.py", "exec"), names := {})
        return type(names["x"])

    assert untouched(imports)(W) is np.ndarray


def test_a_function_that_is_compared_or_stored_is_numpys_own():
    def look(w, state):
        from numpy import std

        state["kept"] = np.max, std
        return [state["op"] is np.mean, np.mean is state["op"], state["op"] is mean, np.sum([w, w])]

    state = {"op": np.mean}
    assert untouched(look)(W, state) == [True, True, True, 6]
    assert list(map(id, state["kept"])) == [id(np.max), id(np.std)]


def test_a_type_or_a_ufunc_that_is_not_called_is_numpys_own():
    def look(w):
        return np.float32, np.float32.mro()[0], np.exp, isinstance(w[0], np.float64), np.float32(2)

    assert list(map(id, untouched(look)(W)[:4])) == list(map(id, look(W)[:4]))
