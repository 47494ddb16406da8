"""A loss that reads its weights around the gradient gets the right one, or a warning.

The tests of healthy code rely on pytest's setting that makes any warning an error.
"""

import array
import collections.abc
import copy
import functools
import gc
import types

import ml_dtypes
import numpy as np
import pytest

import amp
from amp import backends
from amp.tracing.bypasses import memos

W = np.arange(1.0, 5, dtype=np.float32).reshape(2, 2)
X = np.float32([[1, -2]])

GRADIENTS = {
    "grad": lambda f, *args: amp.grad(f)(*args),
    "value_and_grad": lambda f, *args: amp.value_and_grad(f)(*args)[1],
    "vjp": lambda f, *args: amp.vjp(f, *args)[1](1.0)[0],
    "autocast": lambda f, *args: amp.grad(amp.autocast("float32")(f))(*args),
    "compiled": lambda f, *args: amp.grad(amp.compile(f))(*args),
}
each_gradient = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)


@pytest.fixture(autouse=True)
def _without_kernels():
    with backends.use("reference"):
        yield


class Model:
    def __init__(self):
        self.w, self.unused = W.copy(), np.ones(2, np.float32)
        self._memo, self.table = None, {}

    @functools.cached_property
    def by_property(self):
        return self.double()

    @functools.cached_property
    def mask(self):
        return np.tri(2, dtype=np.float32)

    @functools.lru_cache  # noqa: B019
    def by_lru_cache(self):
        return 2 * self.w

    def by_hand(self):
        if self._memo is None:
            self._memo = self.double()
        return self._memo

    def by_hasattr(self):
        if not hasattr(self, "_total"):
            self._total = 2 * self.w.sum()
        return self._total

    def by_key(self):
        if "doubled" not in self.table:
            self.table["doubled"] = 2 * self.w
        return self.table["doubled"]

    def double(self):
        return 2 * self.w

    def loss(self, weights=None):
        return self.w.sum()


MEMOS = [Model.by_hand, Model.by_hasattr, Model.by_key]


@each_gradient
@pytest.mark.parametrize("read", [lambda m: m.by_property, Model.by_lru_cache])
def test_a_decorated_cache_gives_the_gradient_every_time(gradient, read):
    model = Model()
    for _ in range(3):
        assert (gradient(lambda m: read(m).sum(), model).w == 2).all()


def test_a_cached_property_is_trained_through():
    opt = amp.MixedPrecision(amp.optim.SGD(1), Model(), dtype="float32")
    losses = [opt.minimize(lambda m: m.by_property.sum()).loss for _ in range(3)]
    assert losses == [20, 4, -12]


def test_a_cached_property_that_needs_no_gradient_is_kept():
    model = Model()
    for _ in range(2):
        assert (amp.grad(lambda m: (m.w * m.mask).sum())(model).w == np.tri(2)).all()
    assert "mask" in vars(model)


@each_gradient
@pytest.mark.parametrize("memo", MEMOS)
@pytest.mark.parametrize("decay", [False, True])
def test_a_memo_from_an_earlier_gradient_warns(gradient, memo, decay):
    def loss(m):
        return memo(m).sum() + (m.w.sum() if decay else 0)

    model = Model()
    assert (gradient(loss, model).w == 2 + decay).all()
    with pytest.warns(RuntimeWarning, match=r"reads args\[0\]\..*before this call") as caught:
        gradient(loss, model)
    assert caught[0].filename == __file__


@each_gradient
@pytest.mark.parametrize("memo", [lambda m: m.by_property, Model.by_hand, Model.by_hasattr])
def test_a_memo_from_a_plain_call_warns(gradient, memo):
    memo(model := Model())
    with pytest.warns(RuntimeWarning, match="before this call.*clear it"):
        gradient(lambda m: memo(m).sum(), model)


@pytest.mark.parametrize("memo", MEMOS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_memo_on_another_argument_warns(memo, trained):
    def loss(p, model):
        model.w = p[0]
        return memo(model).sum() + p[1].sum()

    opt, model = amp.MixedPrecision(amp.optim.SGD(), [W, X], dtype="float32"), Model()
    step = (
        functools.partial(opt.minimize, loss)
        if trained
        else functools.partial(amp.grad(loss), [W, X])
    )
    step(model)
    with pytest.warns(RuntimeWarning, match=r"reads args\[1\]\..*before this call"):
        step(model)


def test_a_memo_in_a_closure_warns():
    kept = {}

    def loss(p):
        return kept.setdefault("doubled", 2 * p["w"]).sum() + p["b"]

    amp.grad(loss)({"w": W, "b": 1.0})
    with pytest.warns(RuntimeWarning, match=r"args\[0\]\.w is zero.*earlier gradient"):
        amp.grad(loss)({"w": W, "b": 1.0})


class Stateful(Model):
    def __init__(self):
        super().__init__()
        self.h, self.mean, self.past, self.first = None, np.zeros(2, np.float32), [], None

    def saves_for_backward(self):
        self.table = {"h": X @ self.w}
        self.out = np.tanh(self.table["h"])
        return self.out

    def recurs(self):
        self.h = np.tanh((X if self.h is None else self.h) @ self.w)
        return self.h

    def remembers(self):
        self.past.append(X @ self.w)
        return sum(self.past)

    def logs(self):
        if self.first is None:
            self.first = X @ self.w
        return X @ self.w

    def clears_its_memo(self):
        self._memo = None
        return self.by_hand()

    def keeps_a_snapshot(self):
        if self.first is None:
            self.first = amp.stop_gradient(self.w).copy()
        return self.w * self.first

    def normalises(self):
        h = X @ self.w
        if not self.table:
            self.mean, self.table["trained"] = 0.9 * self.mean + 0.1 * h[0], True
        return h - self.mean


@each_gradient
@pytest.mark.parametrize("name", [x for x in vars(Stateful) if not x.startswith("_")])
def test_state_that_is_kept_on_purpose_is_quiet(gradient, name):
    model = Stateful()
    for _ in range(3):
        grads = gradient(lambda m: getattr(m, name)().sum(), model)
        assert grads.w.any()
        assert not grads.unused.any()


def test_one_networks_output_may_be_kept_as_anothers_data():
    def generate(p, shared):
        shared["fake"] = X @ p["generator"]
        return shared["fake"].sum()

    amp.grad(generate)({"generator": W}, shared := {})
    grads = amp.grad(lambda p, s: (s["fake"] @ p["critic"]).sum())({"critic": W}, shared)
    assert (grads["critic"] == (X @ W).T).all()


def test_a_recurrent_state_in_a_closure_is_quiet():
    state = [X]

    def loss(p):
        state[0] = np.tanh(state[0] @ p["w"] / 9)
        return state[0].sum()

    assert all(amp.grad(loss)({"w": W, "unused": X})["w"].any() for _ in range(3))


def test_nothing_is_remembered_of_a_model_that_is_gone():
    gc.collect()
    before, model = len(memos._ARRAYS), Stateful()
    amp.grad(lambda m: m.recurs().sum())(model)
    assert len(memos._ARRAYS) == before + 1
    del model
    gc.collect()
    assert len(memos._ARRAYS) == before


ROUTES = {
    "argument": lambda m: (lambda weights, m: m.loss(), m),
    "self": lambda m: (m.loss,),
    "closure": lambda m: (lambda weights: m.loss(),),
    "partial": lambda m: (functools.partial(Model.loss, m),),
    "dict": lambda m: (lambda weights, d: d["w"].sum(), vars(m)),
    "mappingproxy": lambda m: (lambda weights, d=types.MappingProxyType(vars(m)): d["w"].sum(),),  # noqa: B008
}


@each_gradient
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_list_of_weights_that_the_model_does_not_read_warns(gradient, route):
    function, *rest = route(model := Model())
    if rest and gradient is GRADIENTS["vjp"]:  # it would differentiate the model too
        function, rest = functools.partial(lambda m, w, f=function: f(w, m), *rest), []
    with pytest.warns(RuntimeWarning, match="same array.*Differentiate the object"):
        gradient(function, [model.w], *rest)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_it_warns_inside_compiled_code_too(route):
    function, *rest = route(model := Model())
    with pytest.warns(RuntimeWarning, match="same array"):
        amp.compile(amp.grad(function))([model.w], *rest)


def test_it_warns_even_if_weight_decay_reads_the_list():
    model = Model()
    with pytest.warns(RuntimeWarning, match=r"reads args\[1\]\.w, .* differentiated args\[0\]\.0"):
        amp.grad(lambda weights, m: m.loss() + (weights[0] ** 2).sum())([model.w], model)


@each_gradient
def test_it_warns_of_a_captured_model_beside_weight_decay(gradient):
    model = Model()
    with pytest.warns(RuntimeWarning, match=r"reads \.w of an object in a closure"):
        gradient(lambda weights: model.loss() + (weights[0] ** 2).sum(), [model.w])


def swaps(weights, model):
    model.w, before = weights[0], model.w
    try:
        return (model.w**2).sum() / 2
    finally:
        model.w = before


def test_a_captured_model_whose_weights_are_not_read_is_quiet():
    model = Model()
    for loss in (
        lambda p: (p[0] ** 2).sum() / model.w.shape[0],
        lambda p: (p[0] * amp.stop_gradient(model.w)).sum(),
        lambda p: swaps(p, model),
    ):
        np.testing.assert_array_equal(amp.grad(loss)([model.w, model.unused])[0], W)


def assigns(weights, model):
    model.w = weights[0]
    return (model.w**2).sum() / 2


@pytest.mark.parametrize(
    ("loss", "arguments"),
    [
        (lambda w, x: (w * x).sum(), lambda m: (m.w, m.w)),
        (lambda p, x: (p[0] * x).sum(), lambda m: ([m.w], m.w)),
        (lambda w, m: (w * m.w).sum(), lambda m: (m.w, m)),
        (lambda p, target: (p[0] * target[0]).sum(), lambda m: ([m.w, m.unused],) * 2),
        (lambda m, teacher: (m.w * teacher.w).sum(), lambda m: (m, copy.copy(m))),
        (lambda p, m: (p[0] * amp.stop_gradient(m.w)).sum(), lambda m: ([m.w], m)),
        (lambda p, m: (p[0] ** 2).sum() / len(m.w), lambda m: ([m.w, m.unused], m)),
        (assigns, lambda m: ([m.w, m.unused], m)),
    ],
)
@pytest.mark.parametrize("run", [lambda f: f, amp.autocast("bfloat16", level="O2"), amp.compile])
@pytest.mark.filterwarnings("ignore::amp.PrecisionWarning")
def test_an_array_that_is_also_passed_on_purpose_is_quiet(loss, arguments, run):
    grads = amp.grad(run(loss))(*arguments(Model()))
    first = grads.w if isinstance(grads, Model) else grads[0] if isinstance(grads, list) else grads
    np.testing.assert_array_equal(first, W)


def test_an_unused_argument_is_quiet():
    assert not amp.grad(lambda w, x: x.sum())(W, W).any()
    assert not amp.grad(lambda w, x: x.sum())(W, X).any()
    assert not amp.grad(lambda p, q: q[0].sum())(*[[W]] * 2)[0].any()
    assert amp.grad(lambda n: 2.0 * n)(3) is None


@pytest.fixture
def archive(tmp_path):
    np.savez(tmp_path / "weights.npz", w=W)
    with np.load(tmp_path / "weights.npz") as loaded:
        yield loaded


def squares(p):
    return sum((p[name] ** 2).sum() for name in p.files)


@each_gradient
def test_an_npz_file_is_differentiated(gradient, archive):
    np.testing.assert_array_equal(gradient(squares, archive)["w"], 2 * W)


def test_an_npz_file_is_trained(archive):
    opt = amp.MixedPrecision(amp.optim.SGD(1), archive, dtype="float32")
    opt.minimize(squares)
    np.testing.assert_array_equal(opt.master["w"], -W)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda archive: archive, r"NpzFile.*dict\(\)"),
        (lambda _: W.astype(object), "dtype object"),
        (lambda _: W.astype(ml_dtypes.float8_e4m3fn), "dtype float8_e4m3fn"),
        (lambda _: array.array("d", [1]), r"array\.array"),
    ],
)
def test_floats_that_pass_for_constants_warn(make, message, archive):
    params = {"b": W, "hidden": make(archive)}
    with pytest.warns(RuntimeWarning, match=f"hidden' gets no gradient.*{message}"):
        amp.grad(lambda p: p["b"].sum())(params)
    with pytest.warns(RuntimeWarning, match=f"'hidden' gets no gradient.*{message}"):
        amp.MixedPrecision(amp.optim.SGD(), params)


class OnDemand(collections.abc.Mapping):
    def __init__(self):
        self.folder = "weights"

    def __getitem__(self, name):
        return W.copy()

    def __iter__(self):
        return iter("w")

    def __len__(self):
        return 1


def test_an_argument_with_no_array_to_find_warns():
    with pytest.warns(RuntimeWarning, match="finds no float array"):
        amp.grad(lambda p: p["w"].sum())(OnDemand())
