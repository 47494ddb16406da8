"""Parameters in every kind of container get their gradients, or an error."""

import argparse
import collections
import dataclasses
import functools
import types

import numpy as np
import pytest

import amp


class Sequential(list):
    pass


class AttrDict(dict):
    __getattr__ = dict.__getitem__


class Bunch(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Row(tuple):
    pass


CONTAINERS = {
    "list subclass": (lambda w: Sequential([w]), lambda p: p[0]),
    "tuple subclass": (lambda w: Row([w]), lambda p: p[0]),
    "attribute dict": (lambda w: AttrDict(w=w), lambda p: p.w),
    "bunch": (lambda w: Bunch(w=w), lambda p: p.w),
    "defaultdict": (
        lambda w: collections.defaultdict(int, w=w),
        lambda p: p["w"] + p.default_factory(),
    ),
    "OrderedDict": (lambda w: collections.OrderedDict(w=w), lambda p: p["w"]),
    "UserDict": (lambda w: collections.UserDict(w=w), lambda p: p["w"]),
    "deque": (lambda w: collections.deque([w], 2), lambda p: p[0]),
    "made dataclass": (dataclasses.make_dataclass("Made", ["w"]), lambda p: p.w),
    "Namespace": (lambda w: argparse.Namespace(w=w), lambda p: p.w),
    "SimpleNamespace": (lambda w: types.SimpleNamespace(w=w), lambda p: p.w),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_any_container_is_differentiated_and_trained(wrap, unwrap):
    def loss(p):
        return 3 * unwrap(p).sum()

    params = wrap(np.ones(2))
    grads = amp.grad(loss)(params)
    assert (type(grads), unwrap(grads).tolist()) == (type(params), [3, 3])
    opt = amp.MixedPrecision(amp.optim.SGD(1), params, dtype="float32")
    opt.minimize(loss)
    opt.step(grads)
    assert unwrap(opt.master).tolist() == [-5, -5]


class Layer:
    def __init__(self):
        self.w, self.epsilon, self.calls = np.ones(1), 0.5, 0

    def forward(self, x):
        self.calls += 1
        self.last = x * self.w + self.epsilon
        return self.last


class Model:
    def __init__(self):
        self.layer = self.again = Layer()
        self.steps = [self.layer.forward, self.again.forward]

    def loss(self, x):
        for step in self.steps:
            x = step(x)
        return x.sum()


def test_an_object_keeps_its_methods_its_settings_and_what_is_stored_on_it():
    model = Model()
    grads = amp.grad(Model.loss)(model, 2.0)
    assert (grads.layer.w + grads.again.w, grads.layer.epsilon) == (4.5, None)
    assert (model.layer.calls, type(model.layer.last), model.layer.last) == (2, np.ndarray, 3)


def test_an_object_is_trained_through_its_stored_methods():
    model = Model()
    opt = amp.MixedPrecision(amp.optim.SGD(0.1), model, dtype="float32")
    with pytest.warns(RuntimeWarning, match="stored 'layer.last'"):
        norms = [opt.minimize(Model.loss, 2.0).grad_norm for _ in range(2)]
    assert norms == pytest.approx([4.5, 2.7])
    assert (opt.params.layer.epsilon, opt.params.layer.calls, model.layer.calls) == (0.5, 4, 0)


def test_an_array_that_appears_twice_has_a_gradient_for_each_place():
    shared = {"w": np.ones(1)}
    assert amp.grad(lambda p: (p[0]["w"] + 2 * p[1]["w"]).sum())([shared, shared]) == [
        {"w": 1},
        {"w": 2},
    ]


class Finalised:
    def __init__(self):
        self.w = np.ones(1)

    def __del__(self):
        pass


def with_closure():
    layer = Layer()
    layer.apply = lambda x: x * layer.w
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Finalised, "Finalised, which amp cannot rebuild"),
        (lambda: types.MappingProxyType({"w": np.ones(1)}), "mappingproxy"),
        (with_closure, "closure over float arrays"),
        (lambda: functools.partial(np.add, np.ones(1)), "partial"),
        (lambda: np.array([np.ones(1), np.ones(2)], object), "dtype object"),
        (lambda: {Layer()}, "set"),
    ],
)
def test_floats_that_no_gradient_could_reach_are_refused(make, message):
    params = {"b": np.ones(1), "hidden": make()}
    with pytest.raises(TypeError, match=message):
        amp.grad(lambda p: p["b"].sum())(params)
    with pytest.raises(TypeError, match=message):
        amp.MixedPrecision(amp.optim.SGD(1), params)
