"""Policies that hold recipes, and their files."""

from pathlib import Path

import pytest

import amp

SAMPLE = Path(__file__).parents[1] / "data" / "policy_v2.yaml"
PARTS = {"forward": "nvfp4", "weight_gradient": "none"}
LINEAR = {"function": "Linear.__call__", "op": "matmul", "source": "x @ self.weight"}
SITES = [
    {"function": "rotary", "op": "matmul"},
    {"function": "Model.head", "matmul": "none"},
    LINEAR | {"shape": "768x3072", "matmul": PARTS},
]


def test_the_sample_of_version_2_loads_and_is_written_again_as_it_is(tmp_path):
    policy = amp.Policy.load(SAMPLE)
    assert policy == amp.Policy("bfloat16", matmul="float8", sites=SITES)
    assert (policy.matmul, [entry.fields() for entry in policy.sites]) == ("float8", SITES)
    policy.save(tmp_path / "again.yaml")
    assert (tmp_path / "again.yaml").read_text() == SAMPLE.read_text()


def test_a_policy_without_recipes_is_still_written_as_version_1(tmp_path):
    amp.Policy(sites=SITES[:1]).save(tmp_path / "old.yaml")
    assert (tmp_path / "old.yaml").read_text().startswith("version: 1\n")


@pytest.mark.parametrize("none", ["none", "None", "null", "~", ""])
def test_any_spelling_of_no_recipe_leaves_a_site_in_16_bits(tmp_path, none):
    (path := tmp_path / "p.yaml").write_text(
        f"Matmul: INT8\nsites:\n- function: f\n  matmul: {none}"
    )
    expected = amp.Policy(matmul="int8", sites=[{"function": "f", "matmul": "none"}])
    assert amp.Policy.load(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmul: int4", "unknown recipe 'int4'"),
        ("matmul: [int8, nvfp4]", "one recipe here"),
        ("matmul: {fwd: int8}", "unknown product 'fwd'"),
        ("matmul: {forward: [int8]}", "unknown recipe"),
        ("sites: [{function: f, shape: 2x2}]", "needs function and matmul"),
        ("sites: [{function: f, shape: big, matmul: int8}]", "ROWSxCOLUMNS"),
        ("sites: [{module: m, tensor: w, matmul: int8}]", "takes only a module"),
        ("version: 3", r"version 3 is not one that this release reads \(1 and 2\)"),
    ],
)
def test_a_malformed_recipe_is_named_with_its_file(tmp_path, text, message):
    (path := tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"p.yaml: .*{message}"):
        amp.Policy.load(path)
