"""A converted file loads, computes what its source does, and has few casts."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

import amp
from amp.interop.onnx import convert, run
from tests.interop.onnx.graphs import X, eye, f32, noise, ops, stored

F16, F32 = TensorProto.FLOAT16, TensorProto.FLOAT


W = "w = Constant<value = float[2,2] {1, 2, 3, 4}>()"
SEVEN_TEN = [[[7, 10]]]

# Each is the graph, its inputs, and its right outputs.
CASES = {
    "if": (
        f"""g (float[1,2] x, bool c) => (float[1,2] y) {{
            y = If(c) <then_branch = a () => (float[1,2] t) {{ {W} t = MatMul(x, w) }},
                       else_branch = b () => (float[1,2] t) {{ t = Identity(x) }}> }}""",
        X | {"c": np.array(True)},
        SEVEN_TEN,
    ),
    "loop": (
        f"""g (float[1,2] x, int64 n) => (float[1,2] y, float[N,1,2] all) {{
            y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[1,2] s)
                => (bool d, float[1,2] t, float[1,2] u) {{
                {W} d = Identity(c) t = MatMul(s, w) u = MatMul(x, w) }}> }}""",
        X | {"n": np.array(2)},
        [[[37, 54]], [[[7, 10]], [[7, 10]]]],
    ),
    "scan": (
        f"""g (float[1,2] x, float[2,1,2] rows) => (float[1,2] y, float[1,2,2] all) {{
            y, all = Scan(x, rows) <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_axes = [1], body = b (float[1,2] s, float[1,2] r)
                => (float[1,2] t, float[1,2] u) {{ {W} t = MatMul(x, w) u = Add(s, r) }}> }}""",
        X | {"rows": f32([[10, 20]], [[30, 40]])},
        [[[7, 10]], [[[31, 42], [17, 30]]]],
    ),
    "function": (
        f"""g (float[1,2] x) => (float[1,2] y) {{ y = local.project(x) }}
            <domain: "local", opset_import: ["" : 17]>
            project (a) => (b) {{ {W} b = MatMul(a, w) }}""",
        X,
        SEVEN_TEN,
    ),
    "resize": (
        """g (float[1,1,1,2] x) => (float[1,1,1,4] y) {
            s = Constant<value = float[4] {1, 1, 1, 2}>()
            w = Constant<value = float[1,1,1,1] {1}>()
            h = Conv(x, w) y = Resize<mode = "nearest">(h, "", s) }""",
        {"x": f32([[[1, 2]]])},
        [[[[[1, 1, 2, 2]]]]],
    ),
    "random": (
        """g (float[2] x) => (float[2] y) {
            w = Constant<value = float[2,2] {1, 0, 0, 1}>() h = MatMul(x, w)
            r = RandomNormalLike<dtype = 1, mean = 1.0, scale = 1e-9>(h) y = Add(h, r) }""",
        {"x": f32(1, 2)},
        [[2, 3]],
    ),
    "cast": (
        """g (int64[2] x) => (float[2] y) {
            w = Constant<value = float[2] {0.5, 0.25}>() h = Cast<to = 1>(x) y = Mul(h, w) }""",
        {"x": np.array([1, 2])},
        [[0.5, 0.5]],
    ),
    "large constant": (
        """g (float[1,1] x) => (float[1,1] y) {
            w = Constant<value = float[1,1] {1}>() c = Constant<value = float {32768}>()
            h = MatMul(x, w) y = Div(h, c) }""",
        {"x": f32([16384])},
        [[[0.5]]],
    ),
    "constant beyond the range": (
        """g (float[1,1] x) => (float[1,1] y) {
            w = Constant<value = float[1,1] {1}>() c = Constant<value = float[1] {131072}>()
            zero = Constant<value_ints = [0]>()
            h = MatMul(x, w) d = Unsqueeze(c, zero) y = Div(h, d) }""",
        {"x": f32([16384])},
        [[[0.125]]],
    ),
    "weight beyond the range": (
        """g (float[1,1] x) => (float[1,1] y) {
            w = Constant<value = float[1,1] {1e6}>() y = MatMul(x, w) }""",
        {"x": f32([2**-10])},
        [[[976.5625]]],
    ),
    "epsilon": (
        """g (float[2] x) => (float[2] y) {
            w = Constant<value = float[2,2] {1, 0, 0, 1}>() e = Constant<value = float {1e-12}>()
            h = MatMul(x, w) q = Mul(h, h) s = ReduceSum(q) t = Add(s, e) n = Sqrt(t)
            y = Div(h, n) }""",
        {"x": f32(3e-4, 4e-4)},
        [[0.6, 0.8]],
    ),
    "an output that is used": (
        """g (float[2] x) => (float[2] y, float[2] z) {
            w = Constant<value = float[2,2] {1, 0, 0, 1}>() two = Constant<value = float {2}>()
            h = MatMul(x, w) y = Relu(h) z = Mul(y, two) }""",
        {"x": f32(-1, 3)},
        [[0, 3], [0, 6]],
    ),
    "outputs that are inputs and weights": (
        f"""g (float[1,2] x) => (float[1,2] y, float[1,2] x, float[2,2] w) {{
            {W} y = MatMul(x, w) }}""",
        X,
        [[[7, 10]], [[1, 2]], [[1, 2], [3, 4]]],
    ),
    "contrib op": (
        f"""g (float[1,2] x) => (float[1,2] y) {{
            {W} h = MatMul(x, w) r = com.microsoft.FusedMatMul(h, w) y = MatMul(r, w) }}""",
        X,
        [[[199, 290]]],
    ),
    "sequence": (
        f"""g (float[1,2] x) => (float[2,2] y) {{
            {W} h = MatMul(x, w) s = SequenceConstruct(x, h)
            t = SequenceMap(s) <body = b (float[1,2] a) => (float[1,2] c) {{ c = MatMul(a, w) }}>
            y = ConcatFromSequence<axis = 0>(t) }}""",
        X,
        [[[7, 10], [37, 54]]],
    ),
}


@pytest.mark.parametrize("how", ["lists", "search", "16-bit edges"])
@pytest.mark.parametrize("case", CASES)
def test_what_other_converters_break_loads_and_is_right(case, how, model, out, checked_run):
    text, feeds, expected = CASES[case]
    source, keep = model(text), how != "16-bit edges"
    result = convert(source, out, feeds if how == "search" else (), keep_io_types=keep)
    assert result.low_products == result.products - (case == "weight beyond the range")

    before, after = onnx.load(source).graph, onnx.load(out).graph
    if keep:
        assert [*before.input, *before.output] == [*after.input, *after.output]
    else:
        assert [x.name for x in before.output] == [x.name for x in after.output]
        assert after.output[0].type.tensor_type.elem_type == F16
        feeds = {k: x.astype(np.float16) if x.dtype.kind == "f" else x for k, x in feeds.items()}
    for outputs in (checked_run(out, feeds), run(out, feeds).values()):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-3)


PROJECT = "g (float[N,32] x) => (float[N,32] y) { [project] y = MatMul(x, w) }"


def test_external_data_is_halved_into_a_new_file(model, out, checked_run, tmp_path):
    source = model(PROJECT, w=2 * eye(32), external=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    convert(source, out, feeds := {"x": np.ones((1, 32), np.float32)})
    assert_array_equal(checked_run(out, feeds)[0], np.full((1, 32), 2))
    assert (tmp_path / "out.onnx.data").read_bytes() == (2 * np.eye(32, dtype="<f2")).tobytes()
    assert {path: path.read_bytes() for path in before} == before
    assert len(list(tmp_path.iterdir())) == 4


def test_the_result_does_not_need_the_sources_data_file(model, out, checked_run, tmp_path):
    text = "g (float[2] x) => (float[2] y) { s = Shape(x) c = ConstantOfShape(s) y = Add(c, b) }"
    proto = onnx.load(model(text, b=f32(1, 2)))
    fill = onnx.numpy_helper.from_array(f32(5), "fill")
    proto.graph.node[1].attribute.append(onnx.helper.make_attribute("value", fill))
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, **options)
    convert(tmp_path / "model.onnx", out, feeds := {"x": f32(0, 0)})
    (tmp_path / "weights").unlink()
    assert_array_equal(checked_run(out, feeds)[0], [6, 7])


def test_the_written_file_gives_the_numbers_that_the_audit_measured(model, out):
    source = model(
        """g (float[N,32] x) => (float[N,32] y) {
            h = MatMul(x, w) b = Add(h, bias) t = Tanh(b) p = Softmax(t) y = MatMul(p, w) }""",
        w=noise(32, 32),
        bias=noise(32),
    )
    result = convert(source, out, {"x": noise(5, 32)})
    assert 0 < result.error == result.report.error


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_true_rounding_rounds_each_value_once(dtype, model, out):
    x, w, b = noise(5, 32).round(), noise(32, 32), noise(32)
    text = "g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, w) y = Add(h, b) }"
    convert(model(text, w=w, b=b), out, dtype=dtype)

    def low(values):
        return values.astype(dtype).astype(float)

    assert_array_equal(run(out, {"x": x})["y"], low(low(x @ low(w)) + low(b)))


def test_weights_are_narrowed_only_if_every_user_allows(model, out):
    source = model(
        """g (int64[N] ids) => (float[N,100] y, float[100,100] z) {
            e = Gather(table, ids) t = Transpose(table) h = MatMul(e, t) y = MatMul(h, shared)
            z = Exp(shared) }""",
        table=noise(100, 64),
        shared=noise(100, 100),
    )
    assert convert(source, out).low_products == 2
    assert stored(out) == {"table": F16, "shared": F32}


def test_a_kept_node_has_its_weight_unrounded(model, out):
    text = "g (float[N,80] x) => (float[N,80] y) { t = Transpose(w) [keep] y = MatMul(x, t) }"
    convert(model(text, w=noise(80, 80)), out, policy=amp.Policy(sites=[{"node": "k*"}]))
    assert (stored(out), ops(out)) == ({"w": F32}, ["Transpose", "MatMul"])


@pytest.mark.parametrize(
    ("body", "casts"),
    [
        # One cast serves all of a value's users.
        ("a = MatMul(x, w) b = MatMul(x, w) y = Add(a, b)", 2),
        # Nothing between two float32 nodes is rounded.
        ("a = Exp(x) b = Transpose(a) c = Neg(b) y = Softmax(c)", 0),
        # The transpose moves the 16-bit copy that there is already.
        ("t = Transpose(x) y = MatMul(x, t)", 2),
        # The negation reads the float32 copy that there is already.
        ("h = MatMul(x, w) e = Exp(h) n = Neg(h) y = Add(e, n)", 2),
        # The model's own casts are merged with the new ones, or dropped.
        ("i = Cast<to = 7>(x) f = Cast<to = 1>(i) y = MatMul(f, w)", 3),
        ("h = MatMul(x, w) f = Cast<to = 1>(h) y = MatMul(f, w)", 2),
        ("h = MatMul(x, w) f = CastLike(w, h) y = MatMul(h, f)", 2),
        # Neither a mask nor its exact threshold widens anything.
        (
            """h = MatMul(x, w) zero = Constant<value = float {0}>() m = Greater(h, zero)
               f = Cast<to = 1>(m) r = Mul(h, f) y = MatMul(r, w)""",
            3,
        ),
    ],
)
def test_casts_are_few(body, casts, model, out, checked_run):
    source = model(f"g (float[2,2] x) => (float[2,2] y) {{ {body} }}", w=f32([1, 2], [3, -4]))
    feeds = {"x": f32([1, 0], [-1, 1])}
    assert convert(source, out).casts == ops(out).count("Cast") == casts
    assert_allclose(checked_run(out, feeds), checked_run(source, feeds), rtol=1e-3)


def test_a_comparison_does_not_round_its_threshold(model, out):
    text = "g (float[1,1] x) => (bool[1,1] y) { h = MatMul(x, w) y = GreaterOrEqual(h, c) }"
    convert(model(text, w=eye(1), c=np.float32(0.1)), out)
    assert not run(out, {"x": f32([0.09999])})["y"]


def test_a_models_own_16_bit_cast_is_obeyed(model, out):
    text = """g (float[1,1] x) => (float[1,1] y) {
        h = Cast<to = 16>(x) f = Cast<to = 1>(h) y = MatMul(f, w) }"""
    convert(model(text, w=eye(1)), out)
    assert run(out, {"x": f32([257])})["y"] == 256


def test_level_o2_narrows_the_inputs_but_not_their_declared_types(model, out, checked_run):
    source = model("g (float[1,1] x) => (float[1,1] y) { y = Relu(x) }")
    convert(source, out, policy=amp.Policy(level="O2"))
    assert checked_run(out, {"x": f32([1])}) == [1]
    assert run(out, {"x": f32([2049])})["y"] == 2048


def test_old_models_list_their_weights_as_inputs(model, out, checked_run):
    text = "g (float[1,80] x, float[80,80] w) => (float[1,80] y) { y = MatMul(x, w) }"
    feeds = {"x": np.ones((1, 80), np.float32)}
    convert(model(text, w=eye(80), ir_version=3, opset=8), out, feeds)
    assert stored(out) == {"w": F16}

    # From version 4 on, it means that a caller may replace them.
    assert "'w'" in str(convert(model(text, w=eye(80)), out, feeds))
    assert checked_run(out, feeds | {"w": 3 * eye(80)})[0].max() == 3


def test_bfloat16_goes_only_where_the_opset_takes_it(model, out):
    text = "g (float[1,1,2] x) => (float[1,1,2] y) { h = Conv(x, k) y = MatMul(h, w) }"
    for opset, low in [(17, 1), (22, 2)]:
        source = model(text, opset=opset, k=f32([[2]]), w=eye(2))
        result = convert(source, out, {"x": f32([[1e6, 1]])}, dtype="bfloat16")
        onnx.checker.check_model(out, full_check=True)
        assert (result.low_products, "no bfloat16 for Conv" in str(result)) == (low, low == 1)


def test_quantised_weights_are_carried_over(model, out, checked_run):
    text = """g (float[1,2] x) => (float[1,2] y) {
        s = Constant<value = float {0.5}>() w = DequantizeLinear(q, s) y = MatMul(x, w) }"""
    source = model(text, opset=21, q=np.array([[2, 4], [6, -8]], ml_dtypes.int4))
    assert convert(source, out, X).low_products == 1
    assert_array_equal(checked_run(out, X)[0], [[7, -6]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_io_types": False}, "16-bit inputs and outputs"),
        ({"policy": amp.Policy("bfloat16")}, "bfloat16"),
    ],
)
def test_what_a_converted_model_cannot_become_is_refused(options, message, model, out, tmp_path):
    convert(model("g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", w=eye(2)), out)
    with pytest.raises(ValueError, match=f"already in float16.* for {message}"):
        convert(out, tmp_path / "again.onnx", **options)


def test_a_folder_in_the_data_files_place_costs_no_old_model(model, out):
    source = model(
        "g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", external=True, w=eye(2)
    )
    out.write_text("old")
    out.with_name("out.onnx.data").mkdir()
    with pytest.raises(ValueError, match="must be a file"):
        convert(source, out)
    assert out.read_text() == "old"


def test_a_map_is_refused_by_name(model, out):
    source = model("""g (float[1,2] x) => (seq(map(int64, float)) scores) {
        scores = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }""")
    with pytest.raises(ValueError, match="maps are not supported, and 'scores'"):
        convert(source, out)
