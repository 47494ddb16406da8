"""A conversion claims only what its inputs have shown."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import amp
from amp.interop.onnx import ConversionError, audit, convert, run
from tests.interop.onnx.graphs import X, eye, f32, ops, stored

OVERFLOWS = """g (float[1,2] x) => (float[1,2] y) {
    [first] a = MatMul(x, one) [second] h = MatMul(a, w) y = LpNormalization(h) }"""
BIG = {"one": eye(2), "w": f32([200, 1], [150, 1])}


def test_inputs_keep_what_overflows_and_without_them_nothing_is_claimed(model, out):
    source, feeds = model(OVERFLOWS, **BIG), {"x": f32([200, 200])}
    blind = convert(source, out)
    assert (blind.error, blind.report, "NOT VERIFIED" in str(blind)) == (None, None, True)
    assert np.isnan(run(out, feeds)["y"]).any()

    result = convert(source, out, [{"x": f32([1, 1])}, feeds])
    assert ([x.node for x in result.policy.sites], result.low_products) == (["second"], 1)
    assert_allclose(run(out, feeds)["y"], [[0.99998, 0.005714]], rtol=1e-3)


def test_headroom_keeps_what_is_close_to_the_limit(model, out):
    source, feeds = model(OVERFLOWS, **BIG), {"x": f32([100, 100])}
    assert [convert(source, out, feeds, headroom=h).low_products for h in (2, 1)] == [1, 2]


def test_nothing_is_written_if_no_policy_passes(model, out, tmp_path):
    source = model("g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", w=BIG["w"])
    out.write_text("before")
    with pytest.raises(ConversionError, match="16-bit input or output") as caught:
        convert(source, out, {"x": f32([200, 200])}, keep_io_types=False)
    assert caught.value.report.status == "unfixable"
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("before", 2)


def test_verification_judges_the_file_and_not_the_plan(model, out, monkeypatch):
    monkeypatch.setattr("amp.interop.onnx.planner.Planner.plan_to_write", _without_sites)
    with pytest.raises(ConversionError, match="unlike its plan"):
        convert(model(OVERFLOWS, **BIG), out, {"x": f32([200, 200])})
    assert not out.exists()


def _without_sites(planner, policy):
    return planner.plan(amp.Policy(framework="onnx"))


def test_converting_twice_changes_nothing(model, out, tmp_path):
    feeds = {"x": f32([200, 200])}
    convert(model(OVERFLOWS, **BIG), out, feeds)
    assert audit(out, feeds).passed
    convert(out, tmp_path / "again.onnx", feeds)
    assert (ops(tmp_path / "again.onnx"), stored(tmp_path / "again.onnx")) == (
        ops(out),
        stored(out),
    )


def test_a_branch_that_no_batch_enters_is_not_called_verified(model, out):
    source = model(
        """g (float[1,2] x, bool c) => (float[1,2] y) {
            y = If(c) <then_branch = a () => (float[1,2] t) { [first] t = MatMul(x, w) },
                       else_branch = b () => (float[1,2] u) { [later] u = MatMul(x, v) }> }""",
        w=eye(2),
        v=6e4 * eye(2),
    )
    taken, other = (X | {"c": np.array(c)} for c in (True, False))
    for said in (audit(source, taken), convert(source, out, taken)):
        (warning,) = [line for line in str(said).splitlines() if "NOT VERIFIED" in line]
        assert "'later'" in warning
        assert "'first'" not in warning
    assert np.isinf(run(out, other)["y"]).any()
    assert "NOT VERIFIED" not in str(convert(source, out, [taken, other]))
    assert_array_equal(run(out, other)["y"], [[6e4, 12e4]])


def choosing(skipped):
    return f"""[pick] z = If(c) <then_branch = a () => (float[1,2] t) {{ t = Neg(x) }},
                                else_branch = b () => (float[1,2] u) {{ {skipped} }}>"""


@pytest.mark.parametrize(
    ("body", "is_affected"),
    [
        (f"h = MatMul(x, w) {choosing('u = Softmax(h)')} y = Neg(z)", True),
        (f"h = MatMul(x, w) e = Softmax(h) {choosing('u = Log(e)')} y = Neg(z)", True),
        (f"{choosing('u = Mul(x, w0)')} y = MatMul(z, v)", True),
        (
            """h = MatMul(x, w) n = Not(c) [pick] y = Loop(once, n, h) <body = b
               (int64 i, bool go, float[1,2] s) => (bool on, float[1,2] u)
               { on = Identity(go) u = Softmax(s) }>""",
            True,
        ),
        (f"h = MatMul(x, w) s = Shape(h) {choosing('u = Reshape(x, s)')} y = Neg(z)", False),
    ],
    ids=["reads", "reads-later", "feeds", "loop", "shape"],
)
def test_a_skipped_float32_branch_is_unverified_if_16_bits_reach_it(body, is_affected, model, out):
    weights = {"w": eye(2) + 100, "v": eye(2), "w0": np.float32([1e5, 1e5]), "once": np.array(1)}
    source = model(f"g (float[1,2] x, bool c) => (float[1,2] y) {{ {body} }}", **weights)
    taken = X | {"c": np.array(True)}
    gaps = convert(source, out, taken).unverified
    assert ["'pick." in gap for gap in gaps] == [True] * is_affected
    assert not convert(source, out, [taken, X | {"c": np.array(False)}], strict=True).unverified


@pytest.mark.parametrize("op", ["ScatterElements", "ScatterND"])
def test_a_scatter_that_adds_does_not_stall(op, model, out):
    indices = np.zeros((3000, 1), np.int64)
    source = model(
        f"""g (float[3000,1] x) => (float[1,1] y) {{
            h = MatMul(x, w) [total] y = {op}<reduction = "add">(zero, i, h) }}""",
        w=eye(1),
        zero=f32([0]),
        i=indices,
    )
    feeds = {"x": np.ones((3000, 1), np.float32)}

    def stepwise():
        return ReferenceEvaluator(str(out)).run(None, feeds)[0].item()

    assert "NOT VERIFIED" not in str(convert(source, out, feeds))
    assert stepwise() == 3000
    forced = convert(source, out, feeds, policy=amp.Policy(follow=["CumSum"], framework="onnx"))
    assert stepwise() == 2048
    assert "16-bit state of 'total'" in str(forced)
    assert "16-bit state of 'total'" in str(audit(out, feeds))


def test_empty_outputs_verify_nothing(model, out):
    source = model("g (float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }", w=eye(2))
    with pytest.raises(ValueError, match="every output is empty"):
        convert(source, out, {"x": np.ones((0, 2))})
    assert not out.exists()


@pytest.mark.parametrize(("opset", "ending"), [(11, "0% of its FLOPs can be 16-bit."), (13, ").")])
def test_bfloat16_is_not_praised_where_the_opset_lacks_it(opset, ending, model):
    text = "g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }"
    (advice,) = audit(model(text, opset=opset, w=6e4 * eye(2)), X).notes
    assert advice.startswith("In bfloat16")
    assert advice.endswith(ending)
