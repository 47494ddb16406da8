"""A compiled function follows the Python values that it reads, and settles when they do."""

import functools
import itertools
import sys
import types

import numpy as np
import pytest

import amp
from amp.compiling import budget
from tests.compiling.programs import warned
from tests.compiling.stateful import X, program

pytestmark = pytest.mark.usefixtures("reference_backend")

MODEL = """
@dataclasses.dataclass
class Model:
    scale: float = 2
    steps: int = 0
    train = False

    def __post_init__(self):
        self.options, self.history = {"gain": 1, "epoch": 0}, []

    def __call__(self, x):
        self.history.append(1)
        return x * self.doubled * self.options["gain"] + (5 if self.train else 0)

    def __rmul__(self, x):
        return x + SHIFT

    __array_ufunc__ = None
    doubled = property(lambda self: 2 * self.scale)

model, SHIFT = Model(), 1
"""
CACHED = "get = functools.%s(lambda: types.SimpleNamespace(k=1))"
POINTS = "@dataclasses.dataclass\nclass A: k: int = 1\na, b = A(), A()"
THING = "class A: k = 1\na = A(); a.k = 1\n"
MODES = "Mode = enum.Enum('Mode', 'A B'); mode = Mode.A"

# The state, what the function returns, a change, and the change back.
CHANGES = [
    ("a = 1.0", "x * a", "a = 2.0", "a = float('1')"),
    ("a = 0.0", "np.copysign(x, a)", "a = -0.0", "a = 0.0"),
    ("a = 1", "x.astype(int) * a", "a = 1.0", "a = 1"),
    ("a = np.float32(1)", "x * a", "a = np.float32(2)", "a = np.float32(1)"),
    ("a = (1, 2)", "x * sum(a)", "a = (1, 3)", "a = tuple([1, 2])"),
    ("a = 1", "sum(x * a for _ in range(2))", "a = 2", "a = 1"),
    ("a = np.sin", "a(x)", "a = np.cos", "a = np.sin"),
    ("g = a = lambda x: x; h = lambda x: -x", "a(x)", "a = h", "a = g"),
    ("a = {'k': 1}", "x * a['k']", "a['k'] = 2", "a['k'] = 1"),
    ("a = {'k': 1}", "x * a['k']", "a = {'k': 2}", "a = {'k': 1}"),
    ("a = {}", "x * a.get('k', 1)", "a['k'] = 2", "a.clear()"),
    ("a = {}", "x * ('k' in a)", "a['k'] = 2", "a.clear()"),
    ("a = {'min': 0, 'max': 1}", "np.clip(x, **a)", "a['max'] = 2", "a['max'] = 1"),
    ("a = {'k': [1]}; k = 'k'", "x * a[k][0]", "a[k][0] = 2", "a[k][0] = 1"),
    ("a = collections.ChainMap({'k': 1})", "x * a['k']", "a['k'] = 2", "a['k'] = 1"),
    ("class A(collections.UserDict): ...\na = A(k=1)", "x * a['k']", "a['k'] = 2", "a['k'] = 1"),
    ("a = [1, 2]", "sum(c * x for c in a)", "a.append(3)", "a.pop()"),
    ("a = [1, 2]", "x * a[-1]", "a.append(3)", "a.pop()"),
    ("a = [1, 2]", "x * len(a)", "a.pop()", "a.append(7)"),
    ("a, b = [1], [2]", "x * (a if len(x) else b)[0]", "a[0] = 3", "a[0] = 1"),
    ("a = collections.deque([1], 1)", "x * sum(a)", "a.append(2)", "a.append(1)"),
    ("a = {1}", "x * (2 in a)", "a.add(2)", "a.remove(2)"),
    ("a = [1.0] * 5000", "x * sum(a)", "a[4000] = 2.0", "a[4000] = 1.0"),
    ("a = dict.fromkeys(range(5000), 1)", "x * a[len(x)]", "a[3] = 2", "a[3] = 1"),
    ("a = array.array('d', [1])", "x * a[0]", "a[0] = 2", "a[0] = 1"),
    ("a = {'k': 1}; get = a.get", "x * get('k')", "a['k'] = 2", "a['k'] = 1"),
    (MODES, "x * (mode is Mode.A)", "mode = Mode.B", "mode = Mode.A"),
    (MODES, "x * mode.value", "mode = Mode.B", "mode = Mode.A"),
    ("a = types.ModuleType('a'); a.k = 1", "x * a.k", "a.k = 2", "a.k = 1"),
    ("a = types.ModuleType('a'); a.k1 = 1", "x * getattr(a, f'k{1}')", "a.k1 = 2", "a.k1 = 1"),
    ("a = types.SimpleNamespace()", "x * getattr(a, 'k', 1)", "a.k = 2", "del a.k"),
    ("a = types.SimpleNamespace(k=1)", "x * sum(vars(a).values())", "a.j = 2", "del a.j"),
    ("class A: __slots__ = 'k'\na = A(); a.k = 1", "x * [a][0].k", "a.k = 2", "a.k = 1"),
    ("def g(x, k=1): return x * k", "g(x)", "g.__defaults__ = (2,)", "g.__defaults__ = (1,)"),
    ("a = [1]\ndef g(x, *, k=a): return x * k[0]", "g(x)", "a[0] = 2", "a[0] = 1"),
    ("def g(x): return x * g.k\ng.k = 1", "g(x)", "g.k = 2", "g.k = 1"),
    ("a = 1\nclass A: g = staticmethod(lambda: a)", "x * A.g()", "a = 2", "a = 1"),
    ("class A:\n k = 1\n g = classmethod(lambda c: c.k)", "x * A.g()", "A.k = 2", "A.k = 1"),
    ("a = 1; g = amp.custom_vjp(lambda x: x * a)", "g(x)", "a = 2", "a = 1"),
    ("a = 1; g = amp.grad(lambda x: a * x.sum())", "g(x)", "a = 2", "a = 1"),
    ("a = contextvars.ContextVar('a')", "x * a.get(1)", "t = a.set(2)", "a.reset(t)"),
    ("", "x * int(os.getenv('GAIN', 1))", "os.environ['GAIN'] = '2'", "del os.environ['GAIN']"),
    (MODEL, "model(x)", "Model.train = True", "Model.train = False"),
    (MODEL, "model(x)", "model.train = True", "del model.train"),
    (MODEL, "model(x)", "model.scale = 3", "model.scale = 2"),
    (MODEL, "model(x)", "model.options['gain'] = 3", "model.options['gain'] = 1"),
    (MODEL, "Model()(x)", "Model.train = True", "Model.train = False"),
    (MODEL, "2 * model * x", "SHIFT = 2", "SHIFT = 1"),
    (CACHED % "cache", "x * get().k", "get().k = 2", "get().k = 1"),
    (CACHED % "lru_cache", "x * get().k", "get().k = 2", "get().k = 1"),
    (
        "a = functools.partial(dict, k=1)",
        "x * a()['k']",
        "a.keywords['k'] = 2",
        "a.keywords['k'] = 1",
    ),
    (THING + "get = operator.attrgetter('k')", "x * get(a)", "a.k = 2", "a.k = 1"),
    (THING + "s = {a}", "x * sum(b.k for b in s)", "a.k = 2", "a.k = 1"),
    (THING + "s = np.array([a])", "x * s[0].k", "a.k = 2", "a.k = 1"),
    ("class A(np.ndarray): k = 1\na = X.view(A)", "x * a.k", "a.k = 2", "del a.k"),
    (POINTS, "x * (a == b)", "a.k = 2", "a.k = 1"),
    ("a = {'k': 1}; v = a.values()", "x * sum(v)", "a['k'] = 2", "a['k'] = 1"),
    ("a = threading.Event()", "x * a.is_set()", "a.set()", "a.clear()"),
    (
        "from os import getenv",
        "x * int(getenv('G', 1))",
        "os.environ['G'] = '2'",
        "del os.environ['G']",
    ),
    ("a = np.poly1d([1, 2])", "x * a(2)", "a[0] = 3", "a[0] = 2"),
    ("a = np.polynomial.Polynomial([1, 2])", "x * a(2)", "a.coef[0] = 3", "a.coef[0] = 1"),
    ("a = scipy.stats.norm(0, 1)", "x * a.pdf(1)", "a.args = 0, 2", "a.args = 0, 1"),
    ("a = scipy.sparse.lil_array((3, 3)); a[1, 1] = 1", "a @ x", "a[1, 1] = 2", "a[1, 1] = 1"),
]


@pytest.mark.parametrize(("source", "expression", "change", "back"), CHANGES)
def test_a_change_records_again_and_going_back_does_not(
    source, expression, change, back, recordings
):
    scope = program(source, expression)
    f, results = amp.compile(scope["f"]), []
    for statement in ("", change, back, change, back):
        exec(statement, scope)
        results.append(scope["f"](X))
        np.testing.assert_allclose(f(X), results[-1], rtol=1e-6, strict=True)
    assert repr(results[0]) != repr(results[1])
    assert len(recordings) == 2


@pytest.mark.parametrize(
    ("source", "expression", "change"),
    [
        ("sum = 0", "x.sum()", "sum += 1"),
        ("a = {'k': 1, 'step': 0}", "x * a['k'] * a.get('j', 2)", "a['step'] += 1"),
        ("a = [0]", "x * len(a)", "a[0] += 1"),
        ("a = []", "a.append(1) or x", "a = [*a]"),
        ("a = {'k': 1}", "x * sum(a.values())", "a = dict(a)"),
        ("a = types.SimpleNamespace(k=1, n=0)", "x * getattr(a, 'k')", "a.n += 1"),
        ("log = logging.getLogger('a')", "log.debug('x') or x", "log.info('y')"),
        ("", "x * np.random.default_rng(0).random()", ""),
        ("from numpy.random import default_rng", "x * default_rng(0).random()", ""),
        ("table = functools.cache(np.ones)", "x * table(3)", "table(4)[:] += 1"),
        ("table = functools.lru_cache(lambda n: np.ones(n))", "x * table(3)", "table(4)[:] += 1"),
        (CACHED % "cache", "x * get().k", "get().steps = object()"),
        (POINTS, "x * (a is b)", "a.k += 1"),
        ("lock = threading.Lock()", "x * lock.acquire(), lock.release() or x", ""),
        ("a = scipy.stats.gamma(2)", "x * a.pdf(1)", "a.rvs()"),
        ("a = scipy.stats.multivariate_normal([0, 1])", "x * a.pdf([1, 1])", "a.rvs()"),
        ("a = scipy.interpolate.CubicSpline(X, X)", "x * a(0.5)", ""),
        ("a = np.vectorize(abs, otypes=[float])", "x * a(X)", ""),
        ("seed = 3", "x * np.random.RandomState(seed).rand()", ""),
        (MODEL, "model(x)", "model.steps += 1; model.options['epoch'] += 1; model.last = X + 1"),
        (MODEL + "model.loader = itertools.count()", "model(x)", "next(model.loader)"),
    ],
)
def test_what_is_never_read_causes_no_recording(source, expression, change, recordings):
    scope = program(source, expression)
    f = amp.compile(scope["f"])
    for _ in range(3):
        np.testing.assert_allclose(f(X), scope["f"](X), rtol=1e-6)
        exec(change, scope)
    assert len(recordings) == 1


def test_a_closure_and_the_class_of_an_argument_are_followed_under_a_gradient():
    class Net:
        train = False

        def __init__(self):
            self.w, self.loader = X.copy(), itertools.count()

    beta = 0.0
    gradient = amp.grad(amp.compile(lambda w, net: beta * w.sum() * (3 if net.train else 1)))
    found = []
    for beta, Net.train in [(0.0, False), (0.5, False), (0.5, True)]:  # noqa: B007
        found.append(gradient(X, Net())[0])
    assert found == [0, 0.5, 1.5]


def test_the_state_of_a_large_library_is_left_alone(recordings):
    @amp.compile
    def f(x):
        assert len(x) == pytest.approx(3)  # pytest rewrites this into calls of its own
        return x + 1

    assert ([f(X)[0], f(X + 1)[0]], len(recordings)) == ([1, 2], 1)


def test_a_buffer_that_outlived_a_gradient_can_be_captured():
    kept = []

    def fill(w):
        kept.append(np.zeros(3))
        kept[0][:] = w
        return kept[0].sum()

    amp.grad(fill)(X)
    assert kept[0].base is not kept[0]
    np.testing.assert_array_equal(amp.compile(lambda x: x + kept[0])(X), 2 * X)


def test_a_captured_npz_file_is_a_constant(tmp_path, recordings):
    np.savez(tmp_path / "w.npz", w=X)
    with np.load(tmp_path / "w.npz") as weights:
        f = amp.compile(lambda x: x @ weights["w"])
        assert ([f(X), f(2 * X)], len(recordings)) == ([5, 10], 1)


def test_a_module_that_the_function_imports_is_followed(monkeypatch):
    def function(x):
        from settings import gain

        return x * gain

    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    f = amp.compile(function)
    assert [f(X)[1] for settings.gain in (1, 2)] == [1, 2]


def test_a_counter_of_the_callers_ends_in_one_warning_and_compiles_again_at_rest(recordings):
    step = 0
    f = amp.compile(lambda x: x[1] * step)

    def advance():
        nonlocal step
        step += 1
        return f(X)

    results, message = warned(advance, 100)
    assert results == list(range(1, 101))
    assert "step, which is not an argument, changed" in message
    assert len(recordings) == budget.WARN_AT
    assert {f(X) for _ in range(5 * budget.PATIENCE)} == {100}
    assert len(recordings) == budget.WARN_AT + 1


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        ("n = 0\ndef g():\n global n\n n += 1\n return n", "x * g()"),
        ("n = 0\ndef g():\n global n\n n = 1 - n\n return n", "x * g()"),
        ("log = []", "log.append(0) or x * len(log)"),
        ("todo = list(range(99))", "x * todo.pop()"),
        ("n = np.zeros(1)", "x * np.add(n, 1, out=n)"),
        ("class A:\n n = 0\n def g(a): a.n += 1; return a.n\na = A()", "x * a.g()"),
    ],
)
def test_so_does_one_that_the_function_keeps(source, expression, recordings):
    f, eager = amp.compile(program(source, expression)["f"]), program(source, expression)["f"]
    results, message = warned(lambda: f(X)[1], 60)
    assert results == [eager(X)[1] for _ in range(60)]
    assert "and also reads it" in message
    assert len(recordings) == budget.MOST_SPENT


def test_so_does_one_on_self(recordings):
    class Counter:
        n = 0

        @amp.compile
        def times(self, x):
            self.n += 1
            return x[1] * self.n

    counter = Counter()
    assert warned(lambda: counter.times(X), 99)[0] == list(range(1, 100))
    assert len(recordings) == budget.STOP_AT


def test_a_flag_that_leads_to_code_that_cannot_be_compiled_runs_it_eagerly():
    step, seen = 0, []

    @amp.compile
    def f(x):
        nonlocal step
        step += 1
        if step == 2:
            seen.append(float(x.sum()))
        return x[1] * step

    results, message = warned(lambda: f(X), 3)
    assert (results, seen) == ([1, 2, 3], [3])
    assert "becomes a Python number" in message


def test_a_cache_that_evicts_its_tables_causes_no_recording(recordings):
    table = functools.lru_cache(2)(np.arange)
    f = amp.compile(lambda x: x @ (table(len(x)) + 1))
    assert [f(np.ones(n)) for n in (1, 2, 3, 4) * 2] == [1, 3, 6, 10] * 2
    assert len(recordings) == 4


def test_a_counter_in_a_cache_is_not_frozen():
    state = functools.cache(lambda: types.SimpleNamespace(n=0))

    @amp.compile
    def f(x):
        state().n += 1
        return x[1] * state().n

    assert warned(lambda: f(X), 6)[0] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "source",
    [
        "h = None\ndef g(x):\n global h\n h = x if h is None else h + x\n return h",
        "s = {}\ndef g(x):\n s['h'] = s['h'] + x if 'h' in s else x + 0\n return s['h']",
        "h = None\ndef g(x):\n global h\n if h is None: h = np.zeros(3)\n h += x\n return h + 0",
        "s = {}\ndef g(x):\n h = s.setdefault('h', np.zeros(3))\n h[0] += x[1]\n return x * h",
        "s = []\ndef g(x):\n s.append(x + 1)\n return sum(s)",
        "def g(x):\n g.h = g.h + x if hasattr(g, 'h') else x + 0\n return g.h",
    ],
)
def test_state_that_leaked_from_a_recording_is_not_replayed_stale(source):
    f = amp.compile(program(source, "g(x)")["f"])
    f(X)
    with pytest.raises(amp.TracingError, match="has no value"):
        f(X)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("model.h = x + 1; return x + 1", 1),
        ("cache['h'] = x + 1; return x + 1", 1),
        ("model.h = x + 1; return model.h", 2),
        ("model.h = h = np.zeros(3); h[:] = x + 1; return h", 1),
        ("model.h = np.zeros(3); model.h[:] = x + 1; return model.h", 2),
        ("model.h = np.ones(3) if model.h is None else model.h; return x + model.h", 2),
        (
            "\n if model.h is None: model.h = np.zeros(3); model.h[:] = np.ones_like(x)"
            "\n return x + model.h",
            2,
        ),
        ("model.h = {'h': (x + 1, 3)}; return model.h['h'][0]", 2),
        ("model.h = np.ones_like(x) if model.h is None else model.h; return x + model.h", 2),
    ],
)
def test_a_cache_that_is_overwritten_or_constant_settles(body, count, recordings):
    source = f"model, cache = types.SimpleNamespace(h=None), {{}}\ndef g(x): {body}"
    f = amp.compile(program(source, "g(x)")["f"])
    assert [f(X * n)[1] for n in range(20)] == list(range(1, 21))
    assert len(recordings) == count
