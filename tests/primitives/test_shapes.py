"""Each primitive's shape rule is held to the array that NumPy really returns."""

import numpy as np
import pytest

import amp
from amp import backends
from amp.backends import reference
from amp.base.formats import is_inexact
from amp.compiling import placeholders
from amp.primitives import PRIMITIVES, Kind, normalisation
from amp.primitives.movement import OPERAND
from amp.primitives.tf32 import IN_TF32
from amp.primitives.windows import Window
from tests.primitives.test_gradients import CASES as GRADIENT_CASES
from tests.primitives.test_gradients import CUBE, GEOMETRY, IMAGE, KERNEL, NORM, REDUCE, ROWS
from tests.tracing import test_lowerings as lowerings

PARTS = [
    op
    for op in vars(normalisation).values()
    if isinstance(op, type(normalisation.softmax)) and not op.gradients
]
OPS = {op.name: op for op in (*PRIMITIVES.values(), *IN_TF32.values(), *PARTS)}
POOL = {"along": (Window(2, 2, 2), Window(3, 3)), "sides": ((1, 0), (1, 1))}
CASES = {
    **GRADIENT_CASES,
    **{name: ([CUBE], [], REDUCE) for name in ("all", "any")},
    **{name: ([CUBE], [], {"axis": 1, "keepdims": False}) for name in ("argmax", "argmin")},
    **{name: ([CUBE, CUBE], [], {"axis": (1,)}) for name in ("softmax_vjp", "log_softmax_vjp")},
    **{f"{name}_norm_vjp": ([CUBE, CUBE, (3, 4)], [], NORM) for name in ("layer", "rms")},
    **{f"{name}_norm_weight_vjp": ([CUBE, CUBE], [], NORM) for name in ("layer", "rms")},
    "argpartition": ([CUBE], [], {"axis": 1, "kth": 1}),
    "argsort": ([CUBE], [], {"axis": 0, "kind": "stable"}),
    "checked_index": ([CUBE], [], {"count": 9, "names": ("label", "classes")}),
    "dropout": ([CUBE], [1.5, np.uint64(7)], {"threshold": 2**31}),
    "pool_argmax": ([IMAGE], [], POOL),
    "row_losses": ([(4, 3)], [ROWS, ROWS > 0], {}),
    "row_losses_vjp": ([(4,), (4, 3)], [ROWS, ROWS > 0], {}),
    "searchsorted": ([(5,), CUBE], [], {"side": "left"}),
    "slice_start": ([], [np.int64(1), np.int64(3)], {"extent": 2, "size": 4}),
    "stop_gradient": ([CUBE], [], {}),
    "topk": ([CUBE], [], {"k": 2, "largest": True}),
}


def scrambled(rng, shape, dtype):
    """Return an array with its axes in a random order in memory, some reversed or with gaps."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
    roomy = rng.uniform(1, 8, [shape[i] * abs(steps[i]) for i in order]).astype(dtype)
    return roomy.transpose(np.argsort(order))[..., *(slice(None, None, s) for s in steps)]


def layout(x):
    """Return the axes longer than 1 in memory order."""
    long = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.size]
    return sorted(long, key=lambda axis: -abs(x.strides[axis]))


def assert_described(op, operands, attrs, dtype, real):
    (result,) = op.results(operands, attrs, dtype)
    assert (result.shape, result.dtype) == (real.shape, real.dtype), op
    if op.kind is not Kind.MOVEMENT or result.copies:  # a view is taken for real
        made = placeholders.like_result(op, list(operands), attrs, dtype)
        assert type(made) is type(real), op
        # These references are several NumPy calls, which settle a conflict of layouts in pairs.
        # The rule settles it among all operands at once, as the kernels and `np.clip` do.
        in_pairs = op.name in ("batch_norm", "clip", "fake_quantize", "if_greater")
        may_conflict = in_pairs and sum(np.ndim(x) > 1 for x in operands) > 1
        # Only decompositions and gradient rules use the parts, and they write to no view.
        assert layout(made) == layout(real) or may_conflict or op in PARTS, op
    if (
        op.kind is Kind.MOVEMENT
        and operands[0].ndim
        and real.ndim
        and real.size
        and op.name != "imag"
    ):
        assert result.copies != np.may_share_memory(real, operands[0]), op


@pytest.mark.parametrize("name", OPS)
def test_the_rule_gives_the_shape_dtype_and_layout_of_the_real_result(name):
    op, rng, ran = OPS[name], np.random.default_rng(0), 0
    if op.plain.name not in CASES:
        assert op.kind is Kind.ELEMENTWISE, f"add a case for {name}"
    floats = ["float32", "float64", "float16", "bfloat16"]
    takes_any = op.kind is not Kind.FUSED and not op.tf32
    for dtype in 5 * [*floats, *takes_any * ["int32", "uint8", "bool", "complex64"]]:
        choices = [CUBE, CUBE, (3, 4), (2, 1, 4), (3, 1), (), ()]
        shapes, indices, attrs = CASES.get(op.plain.name) or (
            [choices[i] for i in rng.integers(len(choices), size=len(op.operands))],
            [],
            {},
        )
        operands = [*(scrambled(rng, shape, dtype) for shape in shapes), *indices]
        if name == "cholesky":
            operands[0][..., range(3), range(3)] = 99
        if name == "checked_index" and dtype not in ("int32", "uint8"):
            continue
        try:
            natural = op.natural_dtype(
                op.values([np.ones((1, 1), dtype) for _ in shapes] + indices)
            )
            asked = natural if is_inexact(natural) or name == "cast" else None
            real = reference.run(op, operands, attrs, asked)
        except (TypeError, np.linalg.LinAlgError, np.exceptions.ComplexWarning):
            continue
        assert_described(op, operands, attrs, asked, real)
        ran += 1
    assert ran


@pytest.mark.parametrize("expression", lowerings.expressions(lowerings.DIFFERENTIABLE))
def test_so_it_does_for_each_op_that_a_numpy_function_and_its_gradient_run(expression, monkeypatch):
    calls, run = [], reference.run

    def watched(*call):
        calls.append((*call, run(*call)))
        return calls[-1][-1]

    def total(*args):
        return sum(x.sum() for x in lowerings.parts(lowerings.compiled(expression)(*args)))

    x, *others = lowerings.arguments(np.float32)
    with monkeypatch.context() as patch, backends.use("reference"):
        patch.setattr(reference, "run", watched)
        for arguments in ((x, *others), (x.T.copy().T, *map(np.asfortranarray, others))):
            amp.grad(total, (0, 1, 2, 3))(*arguments)
    assert calls
    for call in calls:
        assert_described(*call)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("rows", [(), (3,), (2, 3)])
def test_so_it_does_for_each_reduction_of_a_loss(rows, reduction):
    rng, op = np.random.default_rng(0), PRIMITIVES["cross_entropy"]
    for _ in range(10):
        x, targets = scrambled(rng, (*rows, 8), "float32"), scrambled(rng, rows, int)
        call = op, [x, targets, targets > 2], {"reduction": reduction}, x.dtype
        assert_described(*call, reference.run(*call))


def test_so_it_does_for_random_gathers():
    rng, op = np.random.default_rng(0), PRIMITIVES["getitem"]
    for _ in range(500):
        x, index, arrays = scrambled(rng, (3, 4, 1, 5), "float32"), [], []
        for length in x.shape[: rng.integers(1, 5)]:
            kind = rng.integers(6)
            if kind < 2:
                shape = [(2, 3), (3,), (2, 1), ()][rng.integers(4)]
                arrays.append(scrambled(rng, shape, int) % length)
            elif kind == 2:
                arrays.append(np.arange(length) < (3 if length > 1 else 1))
            index += [[OPERAND], [OPERAND], [OPERAND], [0], [slice(None)], [None, slice(2)]][kind]
        attrs = {"index": tuple(index)}
        assert_described(op, [x, *arrays], attrs, None, op(x, *arrays, **attrs))


@pytest.mark.parametrize(
    ("name", "shapes", "attrs"),
    [
        ("add", [(2, 3), (4,)], {}),
        ("argmax", [(0, 3)], {"axis": 0, "keepdims": False}),
        ("argpartition", [(3,)], {"axis": 0, "kth": 3}),
        ("broadcast_to", [(3,)], {"to": (4,)}),
        ("concatenate", [(2, 3), (2, 4)], {"axis": 0}),
        ("conv", [(2, 6, 5, 6), KERNEL, (6,)], {"geometry": GEOMETRY, "to": (3, 5)}),
        ("fft", [(2, 0)], {"inverse": False, "norm": None}),
        ("getitem", [(3,)], {"index": (3,)}),
        ("matmul", [(2, 3), (4, 2)], {}),
        ("matmul", [(3, 2, 2), (4, 2, 2)], {}),
        ("max", [(0, 3)], {"axis": (0,), "keepdims": False}),
        ("reshape", [(2, 3)], {"to": (4,)}),
        ("setitem", [(3, 2), (3,)], {"index": (0,)}),
        ("softmax", [(2, 0)], {"axis": (1,)}),
        ("solve", [(2, 3), (3, 1)], {}),
        ("sum", [(3,)], {"axis": (1,), "keepdims": False}),
    ],
)
def test_what_numpy_refuses_the_rule_refuses_and_a_recording_raises_numpys_error(
    name, shapes, attrs
):
    op, operands = PRIMITIVES[name], [np.ones(shape, np.float32) for shape in shapes]
    with pytest.raises((ValueError, IndexError)) as expected:
        op(*operands, **attrs)
    with pytest.raises((ValueError, IndexError)):
        op.results(operands, attrs)
    with pytest.raises(expected.type) as found:
        placeholders.like_result(op, operands, attrs, None)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"checked_index"}))
def test_a_placeholder_is_made_without_running_any_op_but_a_view(name, monkeypatch):
    (shapes, indices, attrs), op, ran = CASES[name], OPS[name], []
    operands = [*(np.ones(shape, np.float32) for shape in shapes), *indices]
    monkeypatch.setattr(placeholders, "compute", lambda *call: ran.append(call))
    placeholders.like_result(op, operands, attrs, None)
    assert bool(ran) == (op.kind is Kind.MOVEMENT and name not in ("copy", "getitem"))
