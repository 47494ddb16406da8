import numpy as np
import pytest

import amp
from amp.policy.policy import entries_at, listing, resolve
from tests.numerics import DATA

ONNX = amp.Policy(
    deny="tanh", sites=[{"node": "/block.7/wo/MatMul"}, {"node": "/decoder/*", "op": "gemm"}]
)
TORCH = amp.Policy(
    deny="F.gelu",
    sites=[
        {"module": "encoder.block.7.wo"},
        {"module": "*.attention", "op": "matmul", "source": "q @ k.mT"},
    ],
)


@pytest.mark.parametrize(("name", "policy"), [("onnx", ONNX), ("torch", TORCH)])
def test_version_1_loads_and_saves_whole(tmp_path, name, policy):
    assert amp.Policy.load(DATA / f"policy_v1_{name}.yaml") == policy
    policy.save(tmp_path / "p.yaml")
    assert amp.Policy.load(tmp_path / "p.yaml") == policy
    assert policy.framework == name


@pytest.mark.parametrize(
    ("entry", "op", "name", "kept"),
    [
        ({"node": "a[0]?"}, "MatMul", "a[0]?", True),
        ({"node": "a[0]*"}, "MatMul", "a[0]/b", True),
        ({"node": "a[0]*"}, "MatMul", "a0/b", False),
        ({"node": "a"}, "MatMul", "a.b", False),
        ({"node": "*", "op": "Gemm"}, "MatMul", "a", False),
        ({"module": "block.1"}, "linear", "block.1.wo", True),
        ({"module": "block.1"}, "linear", "block.10", False),
        ({"module": "*.wo", "op": "linear"}, "linear", "block.1.wo", True),
        ({"module": "."}, "linear", "block", True),
        ({"module": ".", "source": "x @ w"}, "matmul", "block", False),
    ],
)
def test_entries_match_by_name(entry, op, name, kept):
    assert bool(entries_at(amp.Policy(sites=[entry]), op, name=name)) == kept


def test_a_file_that_names_no_framework_is_read_in_that_of_the_model(tmp_path):
    (path := tmp_path / "p.yaml").write_text("deny: [gemm]")
    policy = resolve(path, "onnx")
    assert [listing(policy, op).list for op in ("Gemm", "MatMul", "Mine")] == [
        "deny",
        "allow",
        "deny",
    ]
    with pytest.raises(ValueError, match="an op of `framework: onnx`"):
        amp.Policy.load(path)


@pytest.mark.parametrize("policy", [ONNX, TORCH, DATA / "policy_v1_torch.yaml"])
def test_a_numpy_function_refuses_the_policy_of_another_framework(policy):
    with pytest.raises(ValueError, match="models, not numpy ones"):
        amp.autocast(policy=policy)
    with pytest.raises(ValueError, match="models, not numpy ones"):
        amp.audit(np.square, np.ones(2), policy=policy)


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ([{"function": "f"}], r"\(function: f\) is for numpy models, not torch"),
        ([{"module": "a"}, {"node": "b"}], "is for onnx models"),
        ([{"module": "a", "node": "b"}], "both a node and a module"),
        ([{"node": "b", "source": "x"}], "a node has none"),
        ([{"module": "a", "op": "liner"}], "did you mean 'linear'"),
    ],
)
def test_an_entry_that_cannot_apply_is_an_error(sites, message):
    with pytest.raises(ValueError, match=message):
        resolve(amp.Policy(sites=sites), "torch")
