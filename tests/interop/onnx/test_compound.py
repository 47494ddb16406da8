"""Rounding inside a node. Attention is held to onnxruntime's own float16 kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from amp.interop.onnx import audit, convert, run

TYPES = {"float16": "float16", "float32": "float", "bool": "bool", "int64": "int64"}


def normal(*shape, scale=1.0, dtype=np.float16):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def graph(body, feeds, rank):
    """Return a graph that takes `feeds` and gives `y`, in the type of the first of them."""
    types = {name: TYPES[x.dtype.name] for name, x in feeds.items()}
    inputs = ", ".join(f"{types[k]}{list(x.shape) or ''} {k}" for k, x in feeds.items())
    axes = f"[{','.join('ABCD'[:rank])}]" if rank else ""
    return f"g ({inputs}) => ({next(iter(types.values()))}{axes} y) {{ {body} }}"


def test_attention_whose_scores_overflow_stays_in_float32(model, out, assert_agrees):
    feeds = {"q": normal(1, 1, 8, 64, scale=120, dtype="f"), "v": normal(1, 1, 8, 32, dtype="f")}
    source = model(graph("[attend] y = Attention(q, q, v)", feeds, 4), opset=23)
    report = audit(source, feeds)
    assert [(x.site, x.kind) for x in report.findings] == [("attend", "overflow")]
    assert "(Attention > scores)" in str(report)
    assert convert(source, out, feeds).low_products == 0
    assert_agrees(source, out, feeds)

    feeds["q"] /= 120
    assert convert(source, out, feeds, strict=True).low_products == 1
    assert_agrees(source, out, feeds)


def test_attention_whose_scores_are_too_coarse_stays_in_float32(model, out, plain_run):
    """Scores near 8,192 have steps of 4 or 8 in float16, though each operand is exact."""
    feeds = {x: normal(1, 1, n, 64).astype("f") for x, n in [("q", 7), ("k", 8)]}
    feeds["q"][..., 0] = feeds["k"][..., 0] = 256
    feeds["v"] = normal(1, 1, 8, 4).astype("f")
    source = model(graph("y = Attention(q, k, v)", feeds, 4), opset=23)
    (expected,) = plain_run(source, feeds)
    convert(source, out)
    assert np.linalg.norm(plain_run(out, feeds)[0] - expected) > 0.05 * np.linalg.norm(expected)
    assert convert(source, out, feeds).low_products == 0


KEEP = np.random.default_rng(0).random((5, 6)) < 0.5
KEEP[0] = False
HEADS = "q_num_heads = 4, kv_num_heads = 2"
ATTENTIONS = {
    "plain": ("y = Attention(q, k, v)", {}),
    "causal": ("y = Attention<is_causal = 1, scale = 0.1>(q, k, v)", {}),
    "capped": ("y = Attention<softcap = 300.0>(q, k, v, m)", {"m": KEEP}),
    "boolean mask": ("y = Attention(q, k, v, m)", {"m": KEEP}),
    "lowest mask": ("y = Attention(q, k, v, m)", {"m": np.where(KEEP, 0, -65504).astype("f2")}),
    "infinite mask": ("y = Attention(q, k, v, m)", {"m": np.where(KEEP, 0, -np.inf).astype("f2")}),
    "bias": ("y = Attention(q, k, v, m)", {"m": normal(5, 6, scale=3)}),
    "padded": ('y = Attention(q, k, v, "", "", "", n)', {"n": np.array([3, 6])}),
    "cached": ('y, a, b = Attention<is_causal = 1>(q, k, v, "", k, v)', {}),
    "probabilities": ('r, "", "", y = Attention<qk_matmul_output_mode = 3>(q, k, v)', {}),
    "packed": (f"y = Attention<{HEADS}>(q, k, v)", {}),
}


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.5, 16), (150, 0)])
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_rounds_as_the_float16_kernel_does(case, scale, offset, model, plain_run):
    body, others = ATTENTIONS[case]
    q, k = (normal(2, *shape, 16, scale=scale) + offset for shape in [(4, 5), (2, 6)])
    feeds = {"q": q, "k": k, "v": normal(2, 2, 6, 8)}
    if case == "packed":
        feeds = {name: x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for name, x in feeds.items()}
    feeds |= others
    source = model(graph(body, feeds, feeds["q"].ndim), opset=24)
    assert_allclose(run(source, feeds)["y"], plain_run(source, feeds)[0], rtol=0, atol=4e-3)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = LayerNormalization(x, g, g)", 17),
        ("y = RMSNormalization(x, g)", 23),
    ],
)
def test_a_norms_float16_kernel_keeps_its_squares_in_float32(body, opset, model, plain_run):
    feeds = {"x": normal(4, 64, scale=8000), "g": normal(64)}
    source = model(graph(body, feeds, 2), opset=opset)
    assert_allclose(run(source, feeds)["y"], plain_run(source, feeds)[0], rtol=2e-3)


def filled(**values):
    return {name: np.full(shape, value, np.float32) for name, (value, shape) in values.items()}


# Each node's operands and result fit float16. What onnxruntime's CUDA kernel holds inside does not.
HIDDEN = {
    "Einsum of three": (
        'y = Einsum<equation = "ij,jk,kl->il">(a, b, c)',
        filled(a=(300, (1, 1)), b=(300, (1, 1)), c=(0.01, (1, 1))),
        900,
    ),
    "Einsum that sums one operand": (
        'y = Einsum<equation = "ij,k->ik">(a, b)',
        filled(a=(3e4, (1, 4)), b=(0.01, 1)),
        1200,
    ),
    "Einsum that underflows": (
        'y = Einsum<equation = "...j,jk,kl">(a, b, c)',
        filled(a=(1e-4, (1, 1)), b=(1e-4, (1, 1)), c=(3e4, (1, 1))),
        3e-4,
    ),
    "Conv": (
        "y = Conv(a, b, c)",
        filled(a=(300, (1, 1, 1)), b=(300, (1, 1, 1)), c=(-6e4, 1)),
        3e4,
    ),
    "Sum": (
        "y = Sum(a, a, a, b, b)",
        filled(a=(3e4, 1), b=(-3e4, 1)),
        3e4,
    ),
    "Gemm": (
        "y = Gemm<alpha = 1e-8>(a, a)",
        filled(a=(1e4, (1, 1))),
        1,
    ),
    "Elu": ("y = Elu(a)", filled(a=(-1e-4, 1)), -1e-4),
    "Selu": ("y = Selu(a)", filled(a=(-1e-4, 1)), -1.758e-4),
}


@pytest.mark.parametrize("case", HIDDEN)
def test_a_value_inside_a_node_is_rounded_blamed_and_repaired(case, model, out):
    body, feeds, expected = HIDDEN[case]
    feeds = {name: x.astype(np.float16) for name, x in feeds.items()}
    source = model(graph(f"[node] {body}", feeds, feeds["a"].ndim))
    assert run(source, feeds)["y"].item() in (0, np.inf)
    assert [finding.site for finding in audit(source, feeds, headroom=1).findings] == ["node"]
    convert(source, out, feeds, headroom=1)
    assert_allclose(run(out, feeds)["y"].item(), expected, rtol=2e-3)


def test_a_gemm_whose_factor_is_out_of_range_stays_in_float32_without_inputs(model, out):
    body, feeds, _ = HIDDEN["Gemm"]
    assert convert(model(graph(body, feeds, 2)), out).low_products == 0


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl,lm->mi", [(2, 3), (3, 4), (4, 2), (2, 3)]),
        ("...ij,...jk,k", [(5, 2, 2, 3), (5, 1, 3, 4), (4,)]),
        ("iij,jk,kl->l", [(2, 2, 3), (3, 4), (4, 2)]),
        ("ab, cd -> ", [(2, 3), (3, 2)]),
        ("bi,bj,bij->b", [(2, 3), (1, 4), (2, 3, 4)]),
    ],
)
def test_an_einsum_in_steps_is_exact_on_small_whole_numbers(equation, shapes, model):
    feeds = {f"x{i}": normal(*shape).round() for i, shape in enumerate(shapes)}
    expected = np.einsum(equation, *(x.astype(float) for x in feeds.values()))
    body = f'y = Einsum<equation = "{equation}">({", ".join(feeds)})'
    assert_array_equal(run(model(graph(body, feeds, expected.ndim)), feeds)["y"], expected)


def test_a_gemm_in_steps_transposes_and_scales(model):
    feeds = {"a": normal(3, 2).round(), "b": normal(4, 3).round(), "c": normal(4).round()}
    body = "y = Gemm<alpha = 0.5, beta = 2.0, transA = 1, transB = 1>(a, b, c)"
    a, b, c = feeds.values()
    assert_array_equal(run(model(graph(body, feeds, 2)), feeds)["y"], a.T @ b.T / 2 + 2 * c)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("[total] y = CumSum(x, axis)", "16-bit state of 'total'"),
        ("h = Neg(x) y = com.microsoft.FastGelu(h)", "FastGelu (1) are not standard"),
    ],
)
def test_a_node_whose_inside_is_not_emulated_is_named(body, named, model):
    feeds = {"x": normal(4)}
    report = audit(model(graph(body, feeds, 1), axis=np.array(0)), feeds)
    assert [named in note for note in report.notes if "NOT VERIFIED" in note] == [True]
