"""Every primitive's first and second derivatives, against finite differences in float64."""

import numpy as np
import pytest

from amp.primitives import PRIMITIVES, Kind
from amp.primitives.accumulation import AT
from amp.primitives.im2col import Geometry
from amp.primitives.movement import OPERAND
from amp.primitives.windows import Window
from tests.numerics import check_gradients

ROWS = np.array([2, 0, 2, 1])
REDUCE = {"axis": (0, 2), "keepdims": False}
NORM = {"axis": (1, 2), "epsilon": 1e-3}
CUBE, SQUARES = (2, 3, 4), (2, 3, 3)
STARTS = np.array([0, 2, 4])
ALONG = (Window(axis=1, size=2, stride=2, dilation=2),)
IMAGE, KERNEL, FEATURES = (2, 4, 5, 6), (6, 2, 3, 2), (2, 6, 3, 5)
GEOMETRY = Geometry(stride=(2, 1), dilation=(1, 2), before=(1, 0), groups=2)

# The shapes of the operands that hold values, then any index operands, then the attributes.
CASES = {
    "broadcast_to": ([(3, 1)], [], {"to": CUBE}),
    "concatenate": ([(2, 3), (2, 1), (2, 2)], [], {"axis": 1}),
    "copy": ([CUBE], [], {"order": "F"}),
    "cross_entropy": ([(4, 3)], [ROWS, ROWS > 0], {"reduction": "mean"}),
    "cumprod": ([CUBE], [], {"axis": 1}),
    "cumsum": ([CUBE], [], {"axis": 1}),
    "diagonal": ([CUBE], [], {"offset": 1}),
    "fft": ([(2, 5)], [], {"inverse": True, "norm": "ortho"}),
    "getitem": ([CUBE], [ROWS], {"index": (slice(None), OPERAND, slice(1, None, 2))}),
    "identity": ([CUBE], [], {}),
    "layer_norm": ([CUBE, (3, 4), (3, 4)], [], NORM),
    "log_softmax": ([CUBE], [], {"axis": (1,)}),
    "logsumexp": ([CUBE], [], REDUCE),
    "matmul": ([(2, 1, 3, 4), (5, 4, 2)], [], {}),
    "overlap_add": ([(2, 2, 2)], [], {"along": ALONG, "to": (2, 6)}),
    "polygamma": ([CUBE], [], {"order": 1}),
    "recurrence": ([CUBE, CUBE], [], {"axis": 2}),
    "reshape": ([CUBE], [], {"to": (4, -1)}),
    "rms_norm": ([CUBE, (3, 4)], [], NORM),
    "scatter_add": ([(4, 2)], [ROWS], {"index": (OPERAND,), "to": (3, 2)}),
    "setitem": ([(3, 2), (4, 1)], [ROWS], {"index": (OPERAND,)}),
    "dropout": ([CUBE], [], {}),
    "softmax": ([CUBE], [], {"axis": (1,)}),
    "solve": ([(2, 3, 3), (3, 2)], [], {}),
    "transpose": ([CUBE], [], {"axes": (1, 2, 0)}),
    "windows": ([(2, 6)], [], {"along": ALONG}),
    "addmm": ([(2, 3), (3, 4), (4,)], [], {"alpha": 2.0, "beta": -0.5}),
    "attention_scores": ([CUBE, (4, 3)], [], {"scale": 0.3}),
    "attention_values": ([CUBE, (2, 4, 3)], [], {}),
    "clip_by_norm": ([CUBE], [], {"max_norm": 1.0}),
    "conv": ([IMAGE, KERNEL, (6,)], [], {"geometry": GEOMETRY, "to": FEATURES[2:]}),
    "conv_transpose": ([FEATURES, KERNEL, (4,)], [], {"geometry": GEOMETRY, "to": IMAGE[2:]}),
    "conv_weight": ([IMAGE, FEATURES], [], {"geometry": GEOMETRY, "to": KERNEL[2:]}),
    **{op.name: ([(3, 2), (4, 1)], [ROWS], {"index": (OPERAND,)}) for op in AT.values()},
    "checked": ([CUBE], [np.False_], {"problem": "", "remedy": "", "fatal": True}),
    **{name: ([CUBE], [], {"axis": 1}) for name in ("cummax", "cummin", "logcumsumexp")},
    **{name: ([SQUARES], [], {}) for name in ("cholesky", "cofactors", "det", "expm", "slogdet")},
    "eigh": ([SQUARES], [], {"lower": True}),
    "eigvalsh": ([SQUARES], [], {"lower": False}),
    "pinv": ([CUBE], [], {"rcond": 1e-15}),
    "qr": ([CUBE], [], {"mode": "reduced"}),
    "solve_triangular": ([SQUARES, (3, 2)], [], {"lower": True}),
    "sparse_matmul": ([(4,), (2, 5)], [ROWS, STARTS], {"of": (2, 3), "transposed": True}),
    "svd": ([CUBE], [], {"full": True}),
    "svdvals": ([CUBE], [], {}),
    "multi_dot": ([(2, 3), (3, 4), (4, 2)], [], {}),
    **{name: ([CUBE], [], REDUCE) for name in ("max", "mean", "min", "norm", "prod", "sum")},
    **{name: ([CUBE], [], {**REDUCE, "ddof": 1}) for name in ("std", "var")},
    **{name: ([CUBE], [], {}) for name in ("imag", "real")},
}
POSITIVE_ONLY = """
    entr float_power gammaln log log10 log2 logit ndtri polygamma power psi rel_entr sqrt xlogy
"""
COMPLEX_TOO = """
    absolute add concatenate conjugate cos cumprod cumsum divide exp fft getitem imag log matmul
    mean multiply negative power prod real reciprocal reshape setitem sin solve sqrt square
    subtract sum tanh
"""
# The gradient of fake_quantize is by design not its derivative, and the other two take complex.
DIFFERENTIABLE = [
    name
    for name, op in PRIMITIVES.items()
    if any(op.gradients) and name not in ("fake_quantize", "imag", "real")
]


def case(name, rng):
    op = PRIMITIVES[name]
    if name not in CASES:
        assert op.kind is Kind.ELEMENTWISE, f"add a case for {name}"
    shapes, indices, attrs = CASES.get(name) or (
        [(3, 4), (4,), (3, 1), ()][: len(op.operands)],
        [],
        {},
    )
    values = [rng.uniform(0.1, 0.9, shape) + (name == "arccosh") for shape in shapes]
    if name not in (*POSITIVE_ONLY.split(), "arccosh"):
        values = [x * rng.choice([-1, 1], x.shape) for x in values]
    if name == "cholesky":
        values[0] += 3 * np.eye(3)
    if name == "where":
        return lambda x, y: op(values[0] > 0, x, y), values[1:]
    if name == "dropout":
        return lambda x: op(x, 1.5, np.uint64(7), threshold=2**31), values
    return lambda *xs: op(*xs, *indices, **attrs), values


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_match_finite_differences(name):
    function, values = case(name, np.random.default_rng(0))
    check_gradients(function, *values, order=2)


@pytest.mark.parametrize("name", COMPLEX_TOO.split())
def test_complex_derivatives_match_finite_differences(name):
    rng = np.random.default_rng(0)
    function, values = case(name, rng)
    check_gradients(function, *(x + 1j * rng.uniform(0.1, 1, x.shape) for x in values), order=2)


@pytest.mark.parametrize("name", ["cumprod", "prod"])
def test_products_are_differentiable_at_zero(name):
    function, (x,) = case(name, np.random.default_rng(0))
    x[0, 0, 0] = x[1, 1, :2] = 0
    check_gradients(function, x, order=2)
