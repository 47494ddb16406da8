"""`assign` and `export`."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import amp
from amp.optim import SGD, Lookahead
from tests.numerics import BF16
from tests.optim.runs import MODES


def new(rule=None, **options):
    w = np.arange(6.0).reshape(2, 3) + 1 / 3
    params = {"embed": w, "head": w.T, "norm": {"gain": np.ones(3), "mean": np.zeros(3)}}
    params |= {"calls": np.array(7), "name": "tiny"}
    return amp.MixedPrecision(rule or SGD(1), params, frozen="*.mean", **options)


@pytest.mark.parametrize(("dtype", "weights"), MODES)
def test_pruned_weights_reach_the_model_and_the_next_step(dtype, weights, backend):
    opt = new(dtype=dtype, weights=weights)
    working, tree = opt.params["embed"], opt.master
    tree["embed"][0] = 0
    opt.assign(tree)
    tree["embed"][0] = 9
    assert working is opt.params["embed"]
    assert not opt.params["head"][:, 0].any()
    opt.step(
        dict.fromkeys(tree) | {"embed": np.ones((2, 3)), "norm": dict.fromkeys(tree["norm"])},
        scaled=False,
    )
    assert opt.master["embed"][0].tolist() == [-1] * 3


def test_a_part_of_the_tree_or_dotted_paths_leave_the_rest():
    opt = new()
    opt.assign({"head": np.full((3, 2), 1.0001), "norm": {"mean": np.arange(1, 4)}, "embed": None})
    opt.assign({"norm.gain": np.full(3, 2, BF16), "calls": 9})
    assert (opt.master["embed"] == np.float32(1.0001)).all()
    np.testing.assert_equal(opt.master["norm"], {"gain": [2, 2, 2], "mean": [1, 2, 3]})
    assert opt.params["calls"] == 9


def test_lookahead_does_not_bring_a_pruned_weight_back():
    opt = amp.MixedPrecision(Lookahead(SGD(1), k=2), np.full(2, 8.0), scaler=None)
    opt.step(np.zeros(2))
    opt.assign(np.array([0.0, 8]))
    opt.step(np.array([0.0, 2]))
    assert opt.master.tolist() == [0, 7]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"embd": np.ones((2, 3))}, "did you mean 'embed'"),
        ({"embed": np.ones((3, 2))}, r"has shape \(2, 3\), but its new value has \(3, 2\)"),
        ({"embed": np.full((2, 3), np.nan)}, "holds an inf or a NaN"),
        ({"embed": np.full((2, 3), 7e4)}, "float16 ends at 65504"),
        ({"embed": np.ones((2, 3)), "head": np.zeros((3, 2))}, "one tied parameter"),
        ({"embed": np.ones((2, 3), complex)}, "cannot take a value of complex128"),
        ({"norm.mean": np.full(3, 1e300)}, "out of the range of float32"),
        ({"calls": np.array(2**63, np.uint64)}, "out of the range of int64"),
        ({"calls": 1.5}, "cannot take a value of float64"),
        ({"name": np.ones(1)}, "not an array that the optimizer keeps"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(bad, message):
    opt = new()
    with pytest.raises(ValueError, match=message):
        opt.assign(bad | {"norm.gain": np.zeros(3)})
    np.testing.assert_equal(opt.master, new().master)


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_pytorch_loads_an_export(dtype, tmp_path):
    layer = torch.nn.Sequential(torch.nn.Linear(3, 2))
    params = [{"weight": np.arange(6.0).reshape(3, 2).T / 3, "bias": np.full(2, 0.1)}]
    amp.MixedPrecision(SGD(), params).export(tmp_path / "model.safetensors", dtype)
    layer.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), assign=True)
    for name, x in params[0].items():
        expected = torch.tensor(x).float().to(getattr(torch, dtype or "float32"))
        torch.testing.assert_close(getattr(layer[0], name).data, expected, rtol=0, atol=0)


def test_an_export_has_every_array_and_can_be_assigned(tmp_path):
    new().export(tmp_path / "weights")
    tensors = safetensors.numpy.load_file(tmp_path / "weights")
    assert set(tensors) == {"embed", "head", "norm.gain", "norm.mean", "calls"}
    other = new()
    other.assign({"embed": np.zeros((2, 3)), "calls": 0})
    other.assign(tensors)
    np.testing.assert_equal(other.master, new().master)


def test_a_weight_that_overflows_the_export_leaves_the_old_file(tmp_path):
    (tmp_path / "weights").write_text("old")
    opt = amp.MixedPrecision(SGD(), {"w": np.full((1, 1), 1e5)}, dtype="bfloat16")
    with pytest.raises(ValueError, match=r"'w' reaches 1e\+05, and float16 ends at 65504"):
        opt.export(tmp_path / "weights", "float16")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
