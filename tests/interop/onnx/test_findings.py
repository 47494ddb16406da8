import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import amp
from amp.interop.onnx import audit, convert, run


def f32(*rows):
    return np.array(rows, np.float32)


def found(report):
    return [(finding.site, finding.kind) for finding in report.findings]


CONVERTED_NORM = """g (float[1,4] x) => (float[1,4] y) {
    h = Cast<to = 10>(x) m = ReduceMean<axes = [-1]>(h) d = Sub(h, m)
    [Pow] q = Pow(d, two) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) s = Sqrt(e)
    n = Div(d, s) y = Cast<to = 1>(n) }"""


def test_another_tools_conversion_is_judged_with_true_rounding(model, out, checked_run):
    source = model(CONVERTED_NORM, two=np.float16(2), eps=np.float16(1e-3))
    feeds = {"x": f32([800, -800, 0, 0])}
    assert not run(source, feeds)["y"].any()

    report = audit(source, feeds)
    assert (found(report), report.error) == ([("Pow", "overflow")], 1)
    assert "already in float16" in str(report)

    convert(source, out, feeds)
    for repaired in (run(out, feeds)["y"], checked_run(out, feeds)[0]):
        assert_allclose(repaired, [[1.4142, -1.4142, 0, 0]], rtol=1e-3)
    with pytest.raises(ValueError, match="already in float16"):
        audit(source, feeds, dtype="bfloat16")


def test_a_mask_that_fits_float16_hides_no_later_overflow(model):
    text = """g (float16[1,2] x, bool[2] seen) => (float16[1,2] y) {
        m = Where(seen, x, lowest) s = Add(m, x) p = Softmax(s) [big] h = MatMul(p, w)
        b = Add(h, h) y = Sigmoid(b) }"""
    source = model(text, lowest=np.float16(-65504), w=np.full((2, 2), -5e4, np.float16))
    rows = json.loads(audit(source, {"x": f32([1, 2]), "seen": [True, False]}).to_json())["ops"]
    assert [row["largest"] for row in rows if row["op"] == "Add"] == [2, 2 * 49984]


def test_what_a_contrib_op_makes_of_16_bits_is_rounded_too(model):
    text = """g (float16[1,1] x) => (float16[1,1] y) {
        h = MatMul(x, w) a = com.microsoft.FusedMatMul(h, h)
        y = com.microsoft.FusedMatMul(a, s) }"""
    source = model(text, w=np.ones((1, 1), np.float16), s=np.full((1, 1), 0.01, np.float16))
    assert np.isinf(run(source, {"x": f32([300])})["y"])


def test_merged_positions_are_blamed_on_the_matmul(model):
    text = "g (float[1,1] x) => (float[1,4] y) { [angles] h = MatMul(x, w) y = Cos(h) }"
    source = model(text, opset=22, w=f32([256, 257, 258, 259]))
    report = audit(source, {"x": f32([1])}, dtype="bfloat16")
    assert found(report) == [("angles", "precision")]
    assert audit(source, {"x": f32([1])}, policy=report.policy).passed


def test_an_output_that_changes_its_shape_is_a_finding(model):
    text = """g (float[1] x) => (float[N] y) {
        [duration] d = MatMul(x, w) c = Ceil(d) n = Cast<to = 7>(c) y = Expand(one, n) }"""
    report = audit(model(text, w=f32([3.0005]), one=f32(1)), {"x": f32(1)})
    assert (report.error, found(report)) == (np.inf, [("duration", "choice")])
    assert "y, which has the shape (3,) in place of (4,)" in str(report)


def test_a_node_that_fails_only_in_16_bits_is_a_finding(model):
    text = """g (float[1] x) => (float[1] y) {
        [index] d = MatMul(x, w) i = Cast<to = 7>(d) y = Gather(table, i) }"""
    report = audit(model(text, w=f32([2.9999]), table=f32(1, 2, 3)), {"x": f32(1)})
    assert (report.status, report.findings[0].site) == ("failed", "index")
    assert "cannot run the node" in str(report)


def test_random_ops_draw_the_same_in_every_run_and_in_the_written_file(model, out):
    text = """g (float[8,8] x) => (float[8,8] y, float[2,8,8] all) {
        h = MatMul(x, x) a = RandomNormalLike(h) b = RandomNormalLike(h) d = Sub(a, b)
        k = Dropout(h, half, yes) y = Add(k, d)
        all = Loop(two, yes) <body = b (int64 i, bool c) => (bool e, float[8,8] r) {
            e = Identity(c) r = RandomUniformLike(h) }> }"""
    source = model(text, half=np.float32(0.5), yes=np.array(True), two=np.array(2))
    result = convert(source, out, {"x": np.eye(8) / 3})
    assert (result.report.passed, result.error < 1e-3) == (True, True)
    y, draws = run(out, {"x": np.zeros((8, 8))}).values()
    assert y.all()
    assert (draws[0] != draws[1]).all()


def test_a_node_in_a_loop_is_one_finding(model):
    text = """g (float[1,1] x, int64 n) => (float[1,1] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1,1] s) => (bool d, float[1,1] t) {
            d = Identity(c) [grow] t = MatMul(s, w) }> }"""
    report = audit(model(text, w=f32([10])), {"x": f32([1]), "n": 8})
    assert found(report) == [("grow", "overflow")]
    assert json.loads(report.to_json())["ops"][-2]["count"] == 8


def test_a_counter_that_stalls_does_not_hang_the_audit(model):
    text = """g (float[1,1] x) => (float[1,1] y) {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float[1,1] s) => (bool d, float[1,1] t) {
            [copy] h = MatMul(s, one) t = Add(h, one) l = Less(t, end) d = Squeeze(l) }> }"""
    source = model(text, yes=np.array(True), one=f32([1]), end=f32([2060]))
    report = audit(source, {"x": f32([2040])})
    assert "does not end" in str(report)
    assert [entry.node for entry in report.policy.sites] == ["copy"]


def test_an_error_that_blame_cannot_see_is_found_by_experiment(model):
    """The first layers set a phase. Their errors are the smallest, and the only ones to matter."""
    rng, lines, weights = np.random.default_rng(0), [], {}
    for i in range(120):
        weights[f"w{i}"] = np.linalg.qr(rng.standard_normal((8, 8)))[0].astype(np.float32)
        lines.append(f"[layer{i}] h{i + 1} = MatMul({'wave' if i == 30 else f'h{i}'}, w{i})")
    lines.insert(30, "e = Exp(h30) p = Mul(e, fast) wave = Sin(p)")
    text = f"g (float[N,8] h0) => (float[N,8] h120) {{ {' '.join(lines)} }}"
    source = model(text, fast=np.float32(100), **weights)
    seen, unseen = ({"h0": rng.standard_normal((16, 8))} for _ in range(2))

    report = audit(source, seen)
    kept = {entry.node for entry in report.policy.sites}
    assert {f"layer{i}" for i in range(30)} <= kept
    assert (len(kept) <= 45, report.runs < 80, "No few ops" in str(report)) == (True,) * 3
    assert audit(source, unseen, policy=report.policy).passed


EMBEDDING = """g (int64[B,T] ids, int64[B,T] mask) => (float[B,T,4] y) {
    e = Gather(table, ids) m = Cast<to = 1>(mask) u = Unsqueeze(m, last) h = Mul(e, u)
    [project] y = MatMul(h, w) }"""


def test_made_up_inputs_follow_the_signature_and_are_called_synthetic(model):
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    source = model(EMBEDDING, table=table, last=np.array([2]), w=np.eye(4, dtype=np.float32))
    report = audit(source, shapes={"ids": (3, 128)})
    assert "SYNTHETIC ('ids=3,128', 'mask=3,128')" in str(report)
    assert max(row["largest"] for row in json.loads(report.to_json())["ops"]) == 39
    assert "SYNTHETIC" not in str(audit(source, {"ids": [[1]], "mask": [[1]]}))


def test_flops_are_counted_for_each_kind_of_product(model):
    text = """g (float[2,3,5] x) => (float[2,4,7] y) {
        [conv] h = Conv(x, k) [sum] y = Einsum<equation = "...t,tu->...u">(h, w) }"""
    source = model(text, k=np.ones((4, 3, 2), np.float32), w=np.ones((4, 7), np.float32))
    report = audit(source, policy=amp.Policy(sites=[{"node": "conv"}, {"node": "gone"}]))
    conv, einsum = 2 * 4 * 4 * 3 * 2, 2 * 4 * 7 * 4
    assert report.low_precision_share == pytest.approx(einsum / (conv + einsum))
    assert "(node: gone) matched no node" in str(report)


def test_a_model_that_is_broken_in_float32_is_not_blamed_on_precision(model):
    report = audit(model("g (float[1] x) => (float[1] y) { [root] y = Sqrt(x) }"), {"x": f32(-1)})
    assert (report.status, found(report)) == ("float32_nonfinite", [("root", "nonfinite")])


def test_a_rounding_that_a_difference_magnifies_is_a_cancellation(model):
    text = "g (float[1,1] x) => (float[1,2] y) { [near] h = MatMul(x, w) y = Sub(h, offset) }"
    source = model(text, w=f32([1000.2, 1000.3]), offset=f32([1000, 1000]))
    assert found(audit(source, {"x": f32([1])})) == [("near", "cancellation")]
