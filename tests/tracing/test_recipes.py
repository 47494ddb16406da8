"""`autocast(matmul=...)` and `round_to`: eagerly, compiled, in graphs and under the optimizer."""

import numpy as np
import pytest

import amp
from amp import ops
from amp.base.formats import BFLOAT16, FLOAT16, FLOAT32
from tests.recipes import CASES, ORACLE, RECIPES, along_rows, assert_rounded_once, products

each_recipe = pytest.mark.parametrize("recipe", RECIPES)
each_mode = pytest.mark.parametrize("mode", [lambda f: f, amp.compile], ids=["eager", "compiled"])


def arrays(*shapes, dtype=BFLOAT16):
    rng = np.random.default_rng(0)
    return [rng.standard_t(4, shape).astype(dtype) for shape in shapes]


def three_products(function, x, w, g):
    result, pullback = amp.vjp(function, x, w)
    return result, *pullback(g)


def exactly(x, w, g):
    x, w, g = (a.astype(float) for a in (x, w, g))
    return x @ w, g @ w.T, x.reshape(-1, len(w)).T @ g.reshape(-1, w.shape[1])


def assert_products(actual, expected):
    for result, exact in zip(actual, expected, strict=True):
        assert_rounded_once(result, exact)


def layer(x, w):
    return x @ w


@each_recipe
def test_round_to_gives_torchaos_bits(backend, recipe):
    for case in CASES:
        result = ops.round_to(ORACLE[f"{case}/x"], recipe)
        assert result.tobytes() == ORACLE[f"{case}/{recipe}"].tobytes()


@each_mode
def test_round_to_is_float32_under_autocast_and_has_the_gradient_one(mode):
    x, g = arrays((3, 40), (3, 40), dtype=FLOAT16)
    rounding = mode(amp.autocast("float16")(lambda x: ops.round_to(x + 0, " NVFP4 ")))
    result, pullback = amp.vjp(rounding, x)
    assert result.dtype == FLOAT32
    np.testing.assert_array_equal(result, along_rows(x, "nvfp4"))
    np.testing.assert_array_equal(pullback(g.astype(FLOAT32))[0], g)


@pytest.mark.parametrize(
    ("recipe", "spoilt"),
    [("mxfp8", np.s_[1, 32:64]), ("int8", np.s_[1]), ("float8", ...), ("nvfp4", ...)],
)
def test_an_inf_makes_its_group_nan_and_no_other(backend, recipe, spoilt):
    x, expected = np.ones((3, 70)), np.zeros((3, 70), bool)
    x[1, 40], expected[spoilt] = np.inf, True
    np.testing.assert_array_equal(np.isnan(ops.round_to(x, recipe)), expected)


@each_recipe
def test_a_short_block_acts_as_if_padded_and_zeros_stay_zeros(backend, recipe):
    x = ORACLE["normal/x"].copy()
    x[:, 150:] = 0
    np.testing.assert_array_equal(
        ops.round_to(x[:, :150], recipe), ops.round_to(x, recipe)[:, :150]
    )
    assert not ops.round_to(0 * x, recipe).any()
    assert ops.round_to(x[:0], recipe).shape == (0, 256)
    assert ops.round_to(0.0, recipe).shape == ()


@each_recipe
@each_mode
def test_all_three_products_are_rounded_as_the_recipe_says(backend, recipe, mode):
    x, w, g = arrays((2, 70, 150), (150, 130), (2, 70, 130))
    actual = three_products(mode(amp.autocast("bfloat16", matmul=recipe)(layer)), x, w, g)
    assert [x.dtype for x in actual] == [BFLOAT16] * 3
    assert_products(actual, products(x, w, g, recipe))


def test_operands_are_cast_before_they_are_rounded():
    x, w = arrays((40, 64), (64, 30), dtype=FLOAT32)
    for dtype in (FLOAT16, FLOAT32):
        result = amp.autocast(dtype, matmul="int8")(layer)(x, w)
        assert result.dtype == dtype
        assert_rounded_once(result, products(x.astype(dtype), w.astype(dtype), result, "int8")[0])


@each_mode
@pytest.mark.parametrize("recipe", ["float8", "float8_blockwise", "int8"])
@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w: (w.T @ x.mT).mT,
        lambda x, w: np.einsum("btk,kn->btn", x, w),
        lambda x, w: np.einsum("kn,...k->...n", w, x),
        lambda x, w: np.tensordot(x, w, 1),
        lambda x, w: ops.matmul_with_flatten(x, w, x_num_col_dims=2),
        lambda x, w: ops.addmm(np.zeros(130), x.reshape(-1, 150), w).reshape(2, 70, 130),
        amp.recompute(layer),
    ],
    ids=["left", "einsum", "einsum from the left", "tensordot", "flatten", "addmm", "recompute"],
)
def test_every_spelling_takes_the_recipe(spelling, recipe, mode):
    x, w, g = arrays((2, 70, 150), (150, 130), (2, 70, 130))
    function = mode(amp.autocast("bfloat16", matmul=recipe)(spelling))
    assert_products(three_products(function, x, w, g), products(x, w, g, recipe))


@each_mode
@pytest.mark.parametrize("part", [0, 1, 2])
def test_each_product_can_have_a_recipe_of_its_own(mode, part):
    x, w, g = arrays((40, 64), (64, 48), (40, 48))
    name = ["forward", "input_gradient", "weight_gradient"][part]
    expected = list(exactly(x, w, g))
    expected[part] = products(x, w, g, "mxfp4")[part]
    function = mode(amp.autocast("bfloat16", matmul={name: "mxfp4"})(layer))
    assert_products(three_products(function, x, w, g), expected)


@each_mode
@pytest.mark.parametrize(
    "spelling", [np.matmul, np.matvec, np.inner, lambda *xs: np.einsum("nk,k", *xs)]
)
def test_a_matrix_beside_a_vector_is_the_weight(mode, spelling):
    w, h, g = arrays((130, 150), (150,), (130,))
    matmul = {"forward": "float8_blockwise", "weight_gradient": "mxfp4"}
    function = mode(amp.autocast("bfloat16", matmul=matmul)(lambda w, h: spelling(w, h)))
    y, dw, dh = three_products(function, w, h, g)
    assert_rounded_once(y, products(h, w.T, g, "float8_blockwise")[0])
    assert_rounded_once(dw, products(h, w.T, g, "mxfp4")[2].T)
    assert_rounded_once(dh, exactly(h, w.T, g)[1])


def attend(q, k):
    return q @ k.mT


@each_mode
def test_a_product_with_no_weight_is_rounded_only_if_a_site_names_it(mode):
    q, k = arrays((2, 9, 32), (2, 11, 32))

    def under(**site):
        policy = amp.Policy("bfloat16", matmul="mxfp4", sites=[site] if site else [])
        return mode(amp.autocast(policy=policy)(attend))(q, k)

    assert_rounded_once(under(), q.astype(float) @ k.astype(float).mT)
    named = under(function="attend", source="q @ k.mT", matmul="mxfp4")
    assert_rounded_once(named, along_rows(q, "mxfp4") @ along_rows(k, "mxfp4").mT)
    with pytest.warns(amp.PrecisionWarning, match="matched no op"):
        np.testing.assert_array_equal(under(function="attend", matmul="mxfp4"), under())


@each_mode
def test_attention_and_dot_products_keep_16_bits_unless_named(mode):
    def model(q, k):
        return ops.attention(q, k, k).sum() + q[0, 0] @ k[0, 0] + np.einsum("ij,ij", q[0], q[1])

    def under(**options):
        function = mode(amp.autocast(policy=amp.Policy("bfloat16", **options))(model))
        return amp.value_and_grad(function)(*arrays((2, 9, 32), (2, 11, 32)))

    plain = under()
    np.testing.assert_equal(under(matmul="nvfp4"), plain)
    named = under(sites=[{"function": "model", "op": "attention", "matmul": "mxfp8"}])
    error = np.linalg.norm((named[1] - plain[1]).astype(float)) / np.linalg.norm(plain[1])
    assert 0.02 < error < 0.3


def two_layers(x, w, v):
    return layer(x, w), layer(x, v)


@each_mode
def test_a_site_gets_its_own_recipe_by_the_shape_of_its_weight(mode):
    x, w, v = arrays((8, 64), (64, 32), (64, 16))
    sites = [{"function": "layer", "matmul": None}]
    sites += [{"function": "layer", "shape": "64x16", "matmul": "nvfp4"}]
    policy = amp.Policy("bfloat16", matmul="int8", sites=sites)
    first, second = mode(amp.autocast(policy=policy)(two_layers))(x, w, v)
    assert first.dtype == BFLOAT16
    assert_rounded_once(first, exactly(x, w, first)[0])
    assert_rounded_once(second, products(x, v, second, "nvfp4")[0])


@each_mode
@pytest.mark.parametrize(
    ("block", "is_rounded"),
    [
        (amp.keep_fp32(), False),
        (amp.autocast("float32"), False),
        (amp.autocast(matmul="none"), False),
        (amp.autocast(deny="matmul"), False),
        (amp.autocast(enabled=False), False),
        (amp.autocast("bfloat16"), True),
        (amp.autocast(level="OD", tf32=True), True),
    ],
)
def test_a_block_inherits_the_recipe_unless_it_asks_for_more_bits(mode, block, is_rounded):
    def model(x, w):
        with block:
            inner = x @ w
        return inner, x @ w

    x, w, g = arrays((8, 64), (64, 32), (8, 32))
    inner, outer = mode(amp.autocast("bfloat16", matmul="mxfp4")(model))(x, w)
    assert_rounded_once(outer, rounded := products(x, w, g, "mxfp4")[0])
    assert_rounded_once(inner, rounded if is_rounded else exactly(x, w, g)[0])


def test_a_graph_shows_the_recipe_of_each_product():
    loss = amp.autocast("bfloat16", matmul="float8")(lambda w, x: (x @ w).sum())
    text = str(amp.make_graph(amp.grad(loss))(*arrays((4, 4), (4, 4))))
    assert "rounded=float8)" in text
    assert "rounded=float8 @ float8_e5m2 for the weight gradient" in text


def test_insert_casts_gives_a_graph_its_recipe_and_can_change_it():
    x, w, g = arrays((8, 64), (64, 32), (8, 32))
    plain = amp.make_graph(layer)(x, w)
    narrow = amp.insert_casts(plain, amp.Policy("bfloat16", matmul="nvfp4"))
    assert_products(three_products(narrow, x, w, g), products(x, w, g, "nvfp4"))
    site = {"function": "layer", "matmul": "int8"}
    changed = amp.insert_casts(narrow, amp.Policy("bfloat16", sites=[site]))
    assert_rounded_once(changed(x, w), products(x, w, g, "int8")[0])


def test_insert_casts_refuses_to_round_a_product_whose_gradient_is_in_the_graph():
    loss = amp.autocast("bfloat16")(lambda x, w: (x @ w).sum())
    graph = amp.make_graph(amp.grad(loss))(*arrays((4, 4), (4, 4)))
    with pytest.raises(amp.TracingError, match="the policy changes matmul"):
        amp.insert_casts(graph, amp.Policy("bfloat16", matmul="int8"))


@each_mode
def test_the_optimizer_steps_on_the_rounded_gradient(mode):
    x, w, g = arrays((40, 64), (64, 48), (40, 48))
    loss = mode(amp.autocast("bfloat16", matmul="nvfp4")(lambda p, x: np.sum(x @ p["w"] * g)))
    opt = amp.MixedPrecision(amp.optim.SGD(1.0), {"w": w.astype(FLOAT32)}, dtype="bfloat16")
    opt.minimize(loss, x)
    step = (w.astype(FLOAT32) - opt.master["w"]).astype(BFLOAT16)
    assert_rounded_once(step, products(x, w, g, "nvfp4")[2])


@each_recipe
def test_an_overflow_of_the_scaled_gradient_still_skips_the_step(recipe):
    loss = amp.autocast("float16", matmul=recipe)(lambda p, x: 10 * np.sum(x @ p["w"]))
    opt = amp.MixedPrecision(amp.optim.SGD(1.0), {"w": np.ones((4, 4))}, dtype="float16")
    assert opt.minimize(loss, np.ones((4, 4))).skipped


def test_a_rounded_gradient_can_be_differentiated():
    x, w = arrays((40, 64), (64, 48), dtype=FLOAT32)

    def curvature(**options):
        loss = amp.autocast("bfloat16", **options)(lambda w: np.sum((x @ w) ** 2))
        return amp.grad(lambda w: np.sum(amp.grad(loss)(w) * w))(w)

    exact = 4 * x.T @ x @ w
    assert 0.01 < np.linalg.norm(curvature(matmul="mxfp8") - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.parametrize(
    ("matmul", "message"),
    [
        ("fp8", "unknown recipe 'fp8'"),
        (8, "unknown recipe 8"),
        (["int8", "nvfp4"], "only an audit takes a list"),
        ({"backward": "int8"}, "unknown product 'backward'"),
    ],
)
def test_a_bad_recipe_is_named(matmul, message):
    with pytest.raises(ValueError, match=message):
        amp.autocast(matmul=matmul)
