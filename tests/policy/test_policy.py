import os

import numpy as np
import pytest

import amp
from amp.policy.lists import built_in
from amp.primitives import PRIMITIVES, Kind
from tests.numerics import DATA

SAMPLE = amp.Policy(
    "bfloat16",
    level="O2",
    allow=["add"],
    deny=["sin", "cos"],
    follow=["square"],
    sites=[
        {"function": "rotary", "op": "matmul", "source": "positions @ frequencies"},
        {"function": "Router.choose"},
    ],
)
X = np.ones((2, 2), np.float32)


def load(tmp_path, contents):
    path = tmp_path / "policy.yaml"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return amp.Policy.load(path)


def test_version_1_loads():
    assert amp.Policy.load(DATA / "policy_v1.yaml") == SAMPLE


def test_a_saved_policy_loads_whole(tmp_path):
    awkward = {"function": "on", "source": "x[a: b] # 'q' \"é\" {}"}
    for policy in (SAMPLE, amp.Policy(), amp.Policy(sites=[awkward, {"function": "null"}])):
        policy.save(tmp_path / "p.yaml")
        assert amp.Policy.load(tmp_path / "p.yaml") == policy


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    SAMPLE.save(tmp_path / "p.yaml")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*p\.yaml"):
        amp.Policy().save(tmp_path / "p.yaml")
    assert os.listdir(tmp_path) == ["p.yaml"]
    assert amp.Policy.load(tmp_path / "p.yaml") == SAMPLE


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffdtype: BF16\r\ndeny: tanh\r\n",
        "Dtype: bfloat16\nlevel: o1\nallow:\nsites:\ndeny:\n- np.tanh  # a reason\n",
        "dtype: bf16\ndeny: {saturates: tanh}\n".encode("utf-16"),
        '{"version": 1, "dtype": "bfloat16", "deny": ["tanh", "tanh"]}',
    ],
)
def test_policies_as_people_type_them(tmp_path, text):
    assert load(tmp_path, text) == amp.Policy("bfloat16", deny=["tanh"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("- exp", "top level"),
        ("deny: [exp", "line 1: not valid YAML"),
        ("deny: exp\ndeny: log", "line 2: 'deny' is given twice"),
        ("denny: exp", "unknown key 'denny'; did you mean 'deny'"),
        ("dtype: flaot16", "did you mean 'float16'"),
        ("level: O3", "unknown level 'O3'.*OD, O1, O2"),
        ("deny: [matmull]", "did you mean 'matmul'"),
        ("allow: exp\ndeny: exp", "'exp' is in two lists, allow and deny"),
        ("deny:\n  exp:", "lists no ops"),
        ("version: 3", "version 3"),
        ("sites: [f]", "a site is a mapping"),
        ("sites: [{op: exp}]", "names no function"),
        ("sites: [{function: f, line: 3}]", "unknown site key 'line'"),
        ("sites:\n- function: f\n  source: [a]", "must be text"),
        ("dtype: !!python/object/apply:os.getcwd []", "tags and aliases"),
        ("deny: &a [exp]\nallow: *a", "tags and aliases"),
        ("deny: " + "[" * 5000, "nested more than 8"),
        ("#" * 2**21, "larger than"),
        (b"\x80\x04\x95", "not UTF-8"),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_a_malformed_policy_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"policy.yaml: .*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float64"}, "unknown dtype 'float64'"),
        ({"dtype": "bfloat"}, "did you mean 'bfloat16'"),
        ({"level": "02"}, "did you mean 'O2'"),
        ({"deny": ["sofmax"]}, "did you mean 'softmax'"),
        ({"allow": ["exp"], "deny": ["exp"]}, "two lists"),
    ],
)
def test_a_bad_argument_fails_at_decoration(options, message):
    with pytest.raises(ValueError, match=message):
        amp.autocast(**options)


def test_a_policys_settings_apply_unless_given(tmp_path):
    amp.Policy("bfloat16", level="O2", deny="add").save(tmp_path / "p.yaml")

    def dtypes(**options):
        function = amp.autocast(policy=tmp_path / "p.yaml", **options)(lambda x: (x @ x, -x, x + x))
        return [result.dtype.name for result in function(X)]

    assert dtypes() == ["bfloat16", "bfloat16", "float32"]
    assert dtypes(dtype="float16", level="O1", allow="add") == ["float16", "float32", "float16"]


def projections(x):
    first, second = x @ x, x @ x.T  # a comment
    return first, second, [x @ x for _ in range(1)][0]  # noqa: RUF015


@pytest.mark.parametrize(
    ("entry", "wide"),
    [
        ({"op": "matmul", "source": "x@x.T"}, [False, True, False]),
        ({"source": "first, second = x @ x, x @ x.T"}, [True, True, False]),
        ({"source": "x @ x"}, [True, False, True]),
    ],
)
def test_a_site_entry_keeps_just_its_ops_in_float32(entry, wide):
    policy = amp.Policy(sites=[{"function": "projections", **entry}])
    assert [y.dtype == np.float32 for y in amp.autocast(policy=policy)(projections)(X)] == wide


def test_a_site_entry_that_matches_nothing_warns():
    policy = amp.Policy(sites=[{"function": "projections", "source": "x @ w"}])
    with pytest.warns(amp.PrecisionWarning, match="x @ w.*matched no op"):
        amp.autocast(policy=policy)(projections)(X)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_lists_hold_every_op_whose_precision_can_be_chosen(dtype):
    internal = {
        "cast",
        "checked",
        "cofactors",
        "conv_weight",
        "fft",
        "if_greater",
        "overlap_add",
        "polygamma",
        "recurrence",
        "scatter_add",
    }
    choosable = {
        op.listed_name
        for op in PRIMITIVES.values()
        if op.kind is not Kind.MOVEMENT and not op.discrete
    }
    assert set(built_in(dtype)) == choosable - internal
