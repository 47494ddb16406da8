"""A weight and its transpose train as they do in a model that writes `w.T` itself."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import safetensors.numpy

import amp
from amp.optim import SGD, AdamW, ModelAverage

W = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
IDS = np.array([0, 3, 3, 5])


def loss(p):
    return amp.ops.cross_entropy(np.tanh(p["embedding"][IDS] + p["b"]) @ p["head"], IDS[::-1])


def spelled(p):
    return loss({**p, "head": p["embedding"].T})


def trees():
    """Return the tree of `loss`, and that of `spelled`."""
    plain = {"embedding": W, "b": np.zeros(4, np.float32)}
    return plain | {"head": W.T}, plain


def pair(dtype="bfloat16", **options):
    rule = ModelAverage(AdamW(0.1))
    return [amp.MixedPrecision(rule, p, dtype=dtype, clip_norm=0.5, **options) for p in trees()]


def assert_follows(tied, plain):
    for name in ("params", "master", "averaged"):
        ours, expected = getattr(tied, name), getattr(plain, name)["embedding"]
        np.testing.assert_array_equal(ours["embedding"], expected, strict=True)
        np.testing.assert_array_equal(ours["head"], expected.T, strict=True)
        assert np.shares_memory(ours["embedding"], ours["head"])


@pytest.mark.parametrize("weights", ["master", "kahan", "stochastic", "float32"])
def test_it_trains_bit_for_bit_as_the_model_that_spells_the_transpose(weights):
    tied, plain = pair(weights=weights, accumulate=2)
    for _ in range(6):
        assert tied.minimize(loss) == plain.minimize(spelled)
    assert_follows(tied, plain)


def test_a_compiled_loss_sums_both_gradients():
    (tied, plain), compiled = pair("float32"), amp.compile(loss)
    for _ in range(3):
        assert tied.minimize(compiled).grad_norm == pytest.approx(
            plain.minimize(spelled).grad_norm, 1e-5
        )
    np.testing.assert_allclose(tied.params["head"].T, plain.params["embedding"], atol=1e-5)


def test_step_adds_the_gradients_of_both_places():
    tied, plain = pair("float32")
    step = tied.step(amp.grad(loss)(tied.params))
    assert step.grad_norm == plain.step(amp.grad(spelled)(plain.params)).grad_norm
    assert_follows(tied, plain)
    with pytest.raises(
        ValueError, match=r"'head' has shape \(6, 4\), but the parameter has \(4, 6"
    ):
        tied.step({"embedding": W, "head": W, "b": None})


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 2, 2), (1, 3, 1)])
def test_any_two_orders_of_the_axes_are_tied(shape):
    w = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for axes in itertools.product(itertools.permutations(range(3)), repeat=2):
        opt = amp.MixedPrecision(SGD(1), [w.transpose(a) for a in axes], dtype="float32")
        opt.step([None, w.transpose(axes[1])])
        opt.minimize(lambda p, g=w.transpose(axes[1]): (p[1] * g).sum())  # noqa: B008
        for x, a in zip(opt.params, axes, strict=True):
            np.testing.assert_array_equal(x, -w.transpose(a), strict=True)


def test_a_checkpoint_is_that_of_the_model_that_spells_the_transpose(tmp_path):
    (tied, plain), resumed = pair(), pair()[0]
    tied.minimize(loss), plain.minimize(spelled)
    tied.save(tmp_path / "tied"), plain.save(tmp_path / "plain")
    assert (tmp_path / "tied").read_bytes() == (tmp_path / "plain").read_bytes()
    assert "value/head" not in safetensors.numpy.load_file(tmp_path / "tied")
    resumed.load(tmp_path / "plain")
    assert resumed.minimize(loss) == plain.minimize(spelled)
    assert_follows(resumed, plain)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_keeps_the_tie(clone):
    tied, plain = pair()
    twin = clone(tied)
    assert twin.minimize(loss) == plain.minimize(spelled)
    assert_follows(twin, plain)


def test_keeping_one_place_in_float32_keeps_both():
    tied = amp.MixedPrecision(SGD(), trees()[0], keep_fp32=["head"])
    assert {x.dtype.name for x in tied.params.values()} == {"float32"}


def test_freezing_one_place_freezes_both(tmp_path):
    tied = amp.MixedPrecision(SGD(1), trees()[0], dtype="bfloat16", frozen=["head"])
    assert tied.minimize(loss).applied
    tied.save(tmp_path / "run")
    tied.params["embedding"][...] = 0
    assert not tied.params["head"].any()
    tied.load(tmp_path / "run")
    np.testing.assert_array_equal(tied.params["embedding"], W)
    np.testing.assert_array_equal(tied.master["head"], W.T)


def test_the_audit_checks_the_summed_gradient():
    tied, plain = (
        amp.audit(f, p, grad=True) for f, p in zip((loss, spelled), trees(), strict=True)
    )
    assert (tied.passed, tied.error, tied.loss_scale) == (True, plain.error, plain.loss_scale)
    assert "gradient head" not in tied.to_json()


@pytest.mark.parametrize("view", [W[:3], W[:3].T, W.reshape(4, 6), W[::-1].T])
def test_other_overlapping_views_are_refused(view):
    with pytest.raises(
        ValueError, match=r"not transposes of each other.*take the view in the model"
    ):
        amp.MixedPrecision(SGD(), [W, view])
