"""The search for each matmul's narrowest safe recipe, on models with planted causes."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import amp
from amp.auditor import matmul_survey
from amp.cli import app

SAMPLE = Path(__file__).parents[1] / "data" / "audit_v2.json"
WIDTH = 64


def weights(count, seed=0):
    rng = np.random.default_rng(seed)
    return list(rng.standard_normal((count, WIDTH, WIDTH), np.float32) / WIDTH**0.5)


def inputs(seed):
    return np.random.default_rng(seed).standard_normal((96, WIDTH), np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected)


def with_outlier(w, x):
    """The second product's input has one huge channel, which its weight all but ignores."""
    gains = np.where(np.arange(WIDTH) == 5, 300, 1).astype(np.float32)
    h = x + x @ w[0] / 4
    h = h + (h * gains) @ (w[1] / gains[:, None])
    return h + h @ w[2] / 100


def with_offset(w, x):
    h = x + x @ w[0] / 4
    return h + (h + 100) @ (w[1] - w[1].mean(0))


def audited(model, **options):
    w = weights(3)
    return amp.audit(model, batches=[(w, inputs(seed)) for seed in range(4)], **options)


def formats(report):
    products = json.loads(report.to_json())["matmul"]["products"]
    return {(x["entry"]["source"], x["part"]): x["format"] for x in products}


@pytest.fixture(scope="module")
def report():
    return audited(with_outlier, matmul=["nvfp4", "int8"])


def test_each_product_gets_the_narrowest_format_that_it_can_take(report):
    assert (report.passed, report.status) == (False, "failed")
    assert list(formats(report).values()) == ["int8", "float16", "nvfp4"]
    assert len(report.held_out) == 2


def test_the_written_plan_holds_on_new_inputs_eagerly_and_compiled(report, tmp_path):
    report.policy.save(tmp_path / "plan.yaml")
    planned, w, x = amp.autocast(policy=tmp_path / "plan.yaml")(with_outlier), weights(3), inputs(9)
    exact = with_outlier(w, x)
    for function in (planned, amp.compile(planned)):
        assert 0.002 < relative_error(function(w, x), exact) < 0.01
    assert relative_error(amp.autocast(matmul="int8")(with_outlier)(w, x), exact) > 0.1


def test_a_plan_passes_its_own_audit_and_overrides_the_decorator_that_failed(report):
    again = audited(with_outlier, policy=report.policy)
    assert again.passed
    assert formats(again) == formats(report)
    decorated = amp.autocast(matmul="nvfp4")(with_outlier)
    assert not audited(decorated).passed
    w, x = weights(3), inputs(9)
    planned = amp.autocast(policy=report.policy)
    np.testing.assert_array_equal(planned(decorated)(w, x), planned(with_outlier)(w, x))


def test_a_product_that_stays_wide_has_its_line_and_its_outlier_channel(report):
    (finding,) = report.findings
    assert (finding.kind, finding.phase) == ("outlier", "forward")
    assert "(h * gains) @" in finding.place.text
    assert "its input has an outlier channel: channel 5 is" in finding.message
    assert "nvfp4 (4)  int8 (8)" in str(report)


def test_a_common_offset_is_named():
    (finding,) = audited(with_offset, matmul="int8", rtol=0.05).findings
    assert finding.kind == "offset"
    assert "its input has a common offset: a mean of 100" in finding.message


def test_the_verdict_is_on_the_first_recipe_everywhere():
    report = audited(lambda w, x: x @ w[0], matmul="int8", rtol=0.03)
    w, x = weights(3), inputs(0)
    assert (report.passed, [entry.matmul for entry in report.policy.sites]) == (True, ["int8"])
    error = relative_error(amp.autocast(matmul="int8")(np.matmul)(x, w[0]), x @ w[0])
    assert report.error == pytest.approx(error, rel=0.05)
    assert "with its matmuls in int8 (" in str(report).splitlines()[0]


def test_the_gradients_get_recipes_of_their_own():
    def balanced(w, x):
        """Two rows' huge gradients cancel in the weight gradient, and leave only the small ones."""
        x = np.concatenate([x[:48], x[:1], x[49:]])
        signs = np.where(np.arange(96) % 48, 1e-3, np.where(np.arange(96), -1, 1))
        return np.sum((x @ w[0]) * signs[:, None].astype("f")) + 1e3

    report = audited(balanced, matmul="int8", grad=True, rtol=0.1, frozen=["1", "2"])
    assert formats(report) == {
        ("x @ w[0]", "forward"): "int8",
        ("x @ w[0]", "weight_gradient"): "float16",
    }
    (finding,) = report.findings
    assert (finding.kind, finding.phase) == ("range", "backward")
    assert "98% of its nonzero elements are rounded to zero" in finding.message


def test_one_line_gives_each_shape_of_weight_its_own_recipe():
    def linear(x, w):
        return x @ w

    def model(w, x):
        return linear(x + linear(x, w[0]) / 50, w[1][:, :32])

    report = audited(model, matmul="nvfp4")
    entries = {(entry.shape, entry.matmul) for entry in report.policy.sites}
    assert entries == {("64x64", "nvfp4"), ("64x32", "none")}


def test_many_products_are_measured_in_groups_and_the_fragile_one_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(matmul_survey, "MOST_RUNS", 12)
    lines = [f"    x = x + x @ w[{i}] * {1 if i == 9 else 0.01}" for i in range(20)]
    (path := tmp_path / "deep.py").write_text(
        "\n".join(["def model(w, x):", *lines, "    return x"])
    )
    exec(compile(path.read_text(), str(path), "exec"), scope := {})
    report = amp.audit(scope["model"], weights(20), inputs(0), matmul="nvfp4")
    products = json.loads(report.to_json())["matmul"]["products"]
    assert [x["format"] for x in products] == ["nvfp4"] * 9 + ["float16"] + ["nvfp4"] * 10
    assert (products[0]["estimated"], products[9]["estimated"]) == (True, False)


def test_a_batch_that_breaks_the_plan_joins_the_search():
    def model(w, x, gains):
        return x + (x * gains) @ (w[0] / gains[:, None]) + x @ w[1] * (2 / gains.max())

    plain, spiked = np.ones(WIDTH, "f"), np.where(np.arange(WIDTH), 1, 15).astype("f")
    calls = [(weights(2), inputs(0), gains) for gains in (plain, spiked)]
    report = amp.audit(model, batches=calls, matmul="nvfp4,int8", rtol=0.02)
    assert report.held_out == []
    assert "none was left to verify it on" in str(report)
    for call in calls:
        assert relative_error(amp.autocast(policy=report.policy)(model)(*call), model(*call)) < 0.02


def test_a_fix_that_16_bits_need_comes_first():
    def model(w, x):
        return (300 * x) @ (300 * w[0]) / 9e4 + x @ w[1] / 10

    report = audited(model, matmul="int8")
    assert [entry.matmul for entry in report.policy.sites] == [None, "int8"]
    assert report.findings[0].kind == "overflow"


def test_top1_ranks_products_by_their_divergence():
    report = audited(with_outlier, matmul="int8", metric="top1", rtol=0.05)
    assert list(formats(report).values()) == ["int8", "float16", "int8"]


def nested(block):
    def model(w, x):
        h = x + x @ w[0] / 4
        with block:
            return h @ w[1]

    return model


@pytest.mark.parametrize("matmul", [None, "int8", "nvfp4,int8"])
@pytest.mark.parametrize(
    "model",
    [
        nested(amp.autocast(matmul="nvfp4")),
        nested(amp.autocast("float32", matmul="nvfp4")),
        amp.autocast(matmul="nvfp4")(nested(amp.autocast())),
        amp.autocast(policy=amp.Policy(sites=[{"function": "model", "matmul": "nvfp4"}]))(
            nested(amp.autocast())
        ),
    ],
    ids=["block", "float32 block", "decorator", "site"],
)
def test_a_plan_holds_around_a_model_that_has_recipes_of_its_own(model, matmul):
    report, w, x = audited(model, matmul=matmul, rtol=0.03), weights(3), inputs(9)
    assert matmul or (not report.passed and "nvfp4" in str(report).splitlines()[0])
    exact = (x + x @ w[0] / 4) @ w[1]
    assert relative_error(amp.autocast(policy=report.policy)(model)(w, x), exact) < 0.03


def test_no_plan_narrows_what_the_user_has_left_wide():
    report = audited(nested(amp.autocast(matmul="none")), matmul="int8", rtol=0.03)
    assert formats(report) == {("x @ w[0]", "forward"): "int8"}
    spared = amp.Policy(sites=[{"function": "with_outlier", "source": "h @ w[2]", "matmul": None}])
    report = audited(with_outlier, matmul="int8", policy=spared)
    assert list(formats(report).values()) == ["int8", "float16", "float16"]
    assert "has `none` for 33% of the FLOPs" in str(report)


def test_a_plan_for_weights_on_the_left_does_not_depend_on_the_batch_size():
    def model(w, x):
        for weight in (w[0][:32], w[1][:, :32], w[2]):
            x = np.tanh(weight @ x)
        return x

    report = amp.audit(model, weights(3), inputs(0).T, matmul="int8", rtol=0.05)
    assert [(entry.shape, entry.matmul) for entry in report.policy.sites] == [(None, "int8")]


def test_the_json_is_version_2_with_every_key_of_the_sample(report):
    def keys(x):
        if isinstance(x, dict):
            return {key: keys(value) for key, value in x.items() if key != "exponents"}
        return [keys(x[0])] if isinstance(x, list) and x else None

    written, sample = json.loads(report.to_json()), json.loads(SAMPLE.read_text())
    assert written["version"] == sample["version"] == 2
    assert keys(written) == keys(sample)
    assert json.loads(audited(with_outlier).to_json())["version"] == 1


def test_the_page_draws_each_product_against_bits(report, tab, tmp_path):
    report.to_html(path := tmp_path / "page.html")
    tab.open(path)
    heights = tab.evaluate(
        "[...document.querySelectorAll('#bits g')].map(g => [g.classList[0], g.getBBox().y])"
    )
    assert [kind for kind, _ in heights] == ["low", "wide", "low"]
    assert heights[1][1] < heights[0][1] < heights[2][1]
    assert tab.evaluate("document.querySelectorAll('#products tr').length") == 4


@pytest.mark.parametrize(
    ("matmul", "message"),
    [
        ("fp4", "unknown recipe 'fp4'"),
        ("int8,nvfp4", "from narrowest to widest: nvfp4,int8"),
        ([], "lists no recipe"),
    ],
)
def test_a_bad_list_is_refused_before_the_model_runs(matmul, message):
    with pytest.raises(ValueError, match=message):
        amp.audit(lambda x: 1 / 0, np.ones(1), matmul=matmul)


def test_a_model_with_no_weight_is_refused():
    with pytest.raises(ValueError, match="no matmul that a recipe can reach"):
        amp.audit(lambda x: x @ x, np.ones((2, 3, 3)), matmul="int8")


def test_the_command_writes_the_plan_with_its_reasons(tmp_path):
    np.savez(tmp_path / "in.npz", x=inputs(0), **{f"w.{i}": w for i, w in enumerate(weights(3))})
    options = ["--inputs", tmp_path / "in.npz", "--write-policy", tmp_path / "p.yaml"]
    arguments = ["audit", f"{__file__}:with_outlier", "--matmul", "NVFP4, int8", *options]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    assert "outlier" in (tmp_path / "p.yaml").read_text()
    recipes = [entry.matmul for entry in amp.Policy.load(tmp_path / "p.yaml").sites]
    assert recipes == ["int8", "none", "nvfp4"]
