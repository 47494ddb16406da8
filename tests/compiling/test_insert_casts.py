"""A graph with a policy's casts must compute what eager execution does under that policy."""

import contextlib
import random
import warnings

import gpt
import numpy as np
import pytest

import amp
from amp.ir.check import check
from tests.compiling import programs
from tests.compiling.programs import assert_identical
from tests.models import test_models as models
from tests.tracing import test_random_programs as mutating

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore:no op in:amp.PrecisionWarning"),
]

FLOAT16 = amp.Policy("float16")
POLICIES = [
    FLOAT16,
    amp.Policy("bfloat16"),
    amp.Policy("float16", level="OD"),
    amp.Policy("bfloat16", allow=["add", "multiply"], deny=["subtract"]),
    amp.Policy("float32"),
]
BLOCKS = [
    *[contextlib.nullcontext()] * 5,
    amp.keep_fp32(),
    amp.autocast(enabled=False),
    amp.autocast("bfloat16"),
    amp.autocast(deny=["matmul"]),
    amp.autocast(allow=["add"]),
    amp.autocast("float32", tf32=True),
]
# The first has a shape that depends on the data, and the second reads a dtype.
DOCUMENTED_LIMITS = ("a[a > 0]", "a.astype(a.dtype")
X, W = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)


def with_casts(function, policy, *args):
    graph = amp.make_graph(function)(*args)
    before = str(graph)
    check(result := amp.insert_casts(graph, policy))
    assert str(graph) == before
    return result


def assert_as_under_autocast(function, policy, make_arguments, note=""):
    """Compare the results, and what is left in the arguments. The graph is made with others."""
    graph = with_casts(function, policy, *make_arguments(0))
    ours, theirs = make_arguments(1), make_arguments(1)
    expected = amp.autocast(policy=policy)(function)(*theirs)
    assert_identical([graph(*ours), ours], [expected, theirs], note)


def fresh(*arrays):
    return lambda n: [x * x.dtype.type(n + 1) for x in arrays]


@pytest.mark.parametrize("policy", [*POLICIES, amp.Policy("bfloat16", level="O2")], ids=str)
def test_the_gpt_and_its_gradient(policy):
    def arguments(seed):
        rng = np.random.default_rng(seed)
        return gpt.init(rng), *rng.integers(gpt.VOCAB, size=(2, 1, 8))

    graph = with_casts(gpt.loss, policy, *arguments(0))
    expected = amp.value_and_grad(amp.autocast(policy=policy)(gpt.loss))(*arguments(1))
    assert_identical(graph(*arguments(1)), expected[0])
    assert_identical(amp.value_and_grad(graph)(*arguments(1)), expected)


def in_blocks(seed, count):
    """Return, for each step of a program, a function that runs it within two random blocks."""
    choose = random.Random(seed)

    def runner(outer, inner):
        def run(step, *args):
            with outer, inner:
                return step(*args)

        return run

    return [runner(*choose.choices(BLOCKS, k=2)) for _ in range(count)]


@pytest.mark.parametrize("kind", [programs.WHOLE, programs.REAL], ids=["whole", "real"])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 600), marks=pytest.mark.slow)], ids=str
)
def test_random_programs_with_regions_and_nested_autocasts(kind, seeds):
    for seed in seeds:
        program, given, weights, _ = programs.random_program(seed, kind)
        runners = in_blocks(seed, len(weights))

        def function(arrays, weights, steps=program.steps, runners=runners):
            for step, w, run in zip(steps, weights, runners, strict=True):
                arrays = run(programs.execute, [step], arrays, [w])
            return arrays[2:]

        def arguments(n, given=given, weights=weights):
            return [x * np.float32(1 - 2 * n) for x in given], weights

        policy = [*POLICIES, amp.Policy(level="O2")][seed % 6]
        assert_as_under_autocast(function, policy, arguments, f"seed {seed}\n{program.text}")


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)], ids=str
)
def test_random_programs_with_views_and_writes(seeds):
    for seed in seeds:
        steps = mutating.random_program(seed)
        if any(text in step[0] for step in steps for text in DOCUMENTED_LIMITS):
            continue
        runners = in_blocks(seed, len(steps))

        def function(arrays, steps=steps, runners=runners):
            for step, run in zip(steps, runners, strict=True):
                arrays = run(mutating.execute, [step], arrays)
            return [x.copy() for x in arrays]

        def arguments(n, seed=seed):
            arrays = mutating.arguments(seed)
            for x in arrays:
                x *= 2 * n - 1
            return [arrays]

        policy = POLICIES[seed % 5]
        try:
            amp.autocast(policy=policy)(function)(*arguments(1))
        except amp.TracingError:
            continue
        if "amp has no rule for" in amp.make_graph(function)(*arguments(0)).why_not_callable:
            continue
        note = "\n".join([f"seed {seed}", *(f"{3 + n}: {s}" for n, s in enumerate(steps))])
        assert_as_under_autocast(function, policy, arguments, note)


@models.every_model
def test_other_peoples_models_agree_or_name_the_line_that_read_a_value(model):
    function, args = models.build(model)
    with warnings.catch_warnings(action="ignore"):
        graph = with_casts(function, FLOAT16, *args)
        if graph.why_not_callable:
            with pytest.raises(amp.TracingError, match=rf"^{models.name_of(model)}.py:\d+ in "):
                graph(*args)
            return
    graph.function, args = models.build(model)
    function, theirs = models.build(model)
    assert_identical(graph(*args), amp.autocast("float16")(function)(*theirs))


@amp.autocast("bfloat16", level="O2")
def in_bfloat16(h, w):
    return h + w


def writes_outside_autocast(x, w):
    h = x @ w
    with amp.autocast(enabled=False):
        h += x
        return h, np.full_like(h, 0.1)


def widens_a_half(x, w):
    h = x.astype(np.float16)
    h += w
    h[0] += w[1]
    return h, np.full_like(x.astype(np.float16), 0.1)


def writes_through_a_reshape(x, w):
    h = x.copy()
    h.reshape(-1)[1] = 4
    return h


@pytest.mark.parametrize("policy", POLICIES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w).astype(np.float32, copy=False) + x @ w,
        lambda x, w: np.add(x @ w, x @ w, dtype=np.float32),
        lambda x, w: (x @ w) * np.sqrt(2) + (x @ w) * 1e-9,
        lambda x, w: in_bfloat16(in_bfloat16(x, w) * 3, w),
        lambda x, w: amp.autocast("float16")(lambda h: h @ w + h)(x @ w),
        lambda x, w: amp.ops.layer_norm(x @ w, w[0], w[1]),
        lambda x, w: amp.ops.attention(*[x @ w] * 3, mask=x),
        lambda x, w: {"same": x, "constant": np.ones(3), "index": (x @ w).argmax(), "n": 3},
        writes_outside_autocast,
        widens_a_half,
        writes_through_a_reshape,
    ],
)
def test_code_whose_casts_depend_on_the_dtypes_around_it(function, dtype, policy):
    assert_as_under_autocast(function, policy, fresh(X.astype(dtype), W.astype(dtype)))


def writes_through_a_cast(x, w):
    h = x @ w
    h.astype(np.float32, copy=False)[0] += 1
    return h


def writes_behind_a_cast(x, w):
    h = x @ w
    y = h.astype(np.float32, copy=False)
    h += 1
    return y


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (writes_through_a_cast, np.float32),
        (writes_behind_a_cast, np.float32),
        (lambda x, w: x * np.finfo(x.dtype).eps, np.float16),
        (lambda x, w: np.nan_to_num(x / 0), np.float64),
        (lambda x, w: amp.grad(lambda h: 1.0)(x @ w), np.float32),
    ],
)
def test_a_dtype_that_the_code_relied_on_is_not_changed_in_silence(function, dtype):
    with pytest.raises(amp.TracingError, match=r"^test_insert_casts.py:\d+ .* relies on an array"):
        with_casts(function, FLOAT16, X.astype(dtype), W.astype(dtype))


def test_code_may_read_a_dtype_that_autocast_reports_alike():
    def masked(x, w):
        scores = x @ w / np.sqrt(4)  # NumPy makes this float64
        return scores + np.tri(4, dtype=scores.dtype) + np.eye(4, dtype=x.dtype)

    assert_as_under_autocast(masked, FLOAT16, fresh(X, W))


def project(x, w):
    h = x @ w
    return h @ w


def test_a_policy_file_with_a_site_entry(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text("version: 1\ndtype: bfloat16\nsites:\n  - {function: project, source: h @ w}\n")
    graph = with_casts(project, path, X, W)
    assert [(n.op.name, n.output.dtype.name) for n in graph.nodes] == [
        *[("cast", "bfloat16")] * 2,
        ("matmul", "bfloat16"),
        ("matmul", "float32"),
    ]
    with pytest.warns(amp.PrecisionWarning, match="matched no op"):
        with_casts(lambda x: x @ x, path, X)


def test_the_rules_own_casts_are_made_afresh():
    once = with_casts(project, FLOAT16, X, W)
    assert str(amp.insert_casts(once, FLOAT16)) == str(once)
    pinned = amp.insert_casts(once, amp.Policy(deny=["matmul"]))
    assert [node.op.name for node in pinned.nodes] == ["matmul", "matmul"]


def test_backward_nodes_are_kept_or_refused():
    def loss(x, w):
        return project(x, w).sum()

    def step(x, w):
        return amp.grad(amp.autocast("bfloat16")(loss))(x, w) @ w

    assert_as_under_autocast(step, FLOAT16, fresh(X, W))
    with pytest.raises(amp.TracingError, match=r"(?s)changes matmul, whose gradient.*x @ w"):
        with_casts(amp.grad(loss), FLOAT16, X, W)


@pytest.mark.parametrize(
    ("graph", "policy", "message"),
    [(project, FLOAT16, "make_graph"), (None, None, "not None"), (None, 16, "not int")],
)
def test_wrong_arguments_are_named(graph, policy, message):
    with pytest.raises(TypeError, match=message):
        amp.insert_casts(graph or amp.make_graph(project)(X, W), policy)
