"""Level O2: the model is cast to 16 bits, and runs with no autocast."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import amp
from amp.interop.torch import apply_policy
from tests.interop.torch import models
from tests.interop.torch.models import Projection, linear, relative_error
from tests.numerics import DATA

X = torch.full((1, 2), 100.0)


def squaring():
    """Its norm squares 400, which autocast on CUDA does in float32 and a cast model does not."""
    return nn.Sequential(Projection([[2, 2], [2, 1]]), linear([[1, 0], [0, 1]]))


def dtypes(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: x.dtype for name, x in tensors if x.is_floating_point()}


def wide(model):
    return [name for name, dtype in dtypes(model).items() if dtype == torch.float32]


def test_a_half_model_that_gives_zeros_fails_and_its_policy_fixes_it():
    model = squaring().half()
    assert (model(X.half()) == 0).all()
    report = amp.audit(model, X.half())
    assert (report.passed, report.error, report.findings[0].op) == (False, 1, "pow")
    assert "level O2" in str(report)
    assert "as it stands" in str(report)
    assert relative_error(apply_policy(model, report.policy)(X.half()), squaring()(X)) < 1e-2
    assert wide(model) == []


class PartlyCast(nn.Module):
    """As from_pretrained(dtype=float16) loads T5: `wo` stays float32."""

    def __init__(self):
        super().__init__()
        self.wi, self.out = linear([[1, 1], [1, 1]]).half(), Projection()

    def forward(self, x):
        return self.out(self.wi(x).to(self.out.wo.weight.dtype))


def test_a_partly_cast_model_that_works_passes_and_its_policy_casts_alike():
    model = PartlyCast()
    report = amp.audit(model, X.half())
    assert report.passed
    assert dtypes(apply_policy(PartlyCast().float(), report.policy)) == dtypes(model)
    under_autocast = amp.audit(model, X.half(), level="O1")
    assert (under_autocast.passed, "under torch.autocast" in str(under_autocast)) == (False, True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", models.ORDINARY)
def test_the_error_is_that_of_the_cast_model(name, dtype):
    model, x = models.ORDINARY[name]()
    report = amp.audit(model.eval(), x, dtype=dtype, level="O2")
    low = getattr(torch, dtype)
    actual = copy.deepcopy(model).to(low)(x.to(low) if x.is_floating_point() else x)[1]
    assert report.passed
    assert report.given.errors[1].error == pytest.approx(
        relative_error(actual, model(x)[1]), rel=0.3
    )
    assert set(dtypes(model).values()) == {torch.float32}


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("rates", 10000 ** -(torch.arange(8) / 8), persistent=False)
        self.register_buffer("causal", torch.ones(8, 8).tril())

    def forward(self, x, positions):
        a, b = self.project(x).chunk(2, -1)
        angles = positions[:, None].float() * self.rates.float()
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return self.causal @ self.out(torch.cat([a * cos - b * sin, a * sin + b * cos], -1))


class Standardised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.eval()[0].running_var.fill_(1e6)


BUFFERS = {
    "rates": lambda: (Rotary(), (torch.randn(8, 16), torch.arange(8000, 8008)), "bfloat16"),
    "0.running_var": lambda: (Standardised(), (torch.randn(8, 4) * 1000,), "float16"),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_only_the_buffer_at_fault_stays_in_float32(name, tmp_path):
    model, args, dtype = BUFFERS[name]()
    expected, low = model(*args), getattr(torch, dtype)
    cast = [x.to(low) if x.is_floating_point() else x for x in args]
    assert relative_error(copy.deepcopy(model).to(low)(*cast), expected) > 0.2
    report = amp.audit(model, *args, dtype=dtype, level="O2")
    assert f"the buffer {name.split('.')[-1]}" in report.findings[0].message
    assert f"keeps in float32:\n    {name}\n" in str(report)

    report.policy.save(tmp_path / "policy.yaml")
    applied = apply_policy(copy.deepcopy(model), tmp_path / "policy.yaml")
    assert wide(applied) == [name]
    exec(report.plain_fix.code, {"model": model, "torch": torch})
    for result in (applied(*cast), applied(*args), model(*cast)):
        assert relative_error(result, expected) < report.given.rtol


def test_the_buffers_that_a_cast_may_have_ruined_are_named():
    model, (x, positions), _ = BUFFERS["rates"]()
    policy = amp.audit(model, x, positions, dtype="bfloat16", level="O2").policy
    text = str(amp.audit(model.bfloat16(), x.bfloat16(), positions))
    assert "may have ruined these buffers: 'rates'." in text
    with pytest.warns(amp.PrecisionWarning, match="'rates' in float32, but a cast has rounded"):
        apply_policy(model, policy)


def test_a_policy_that_cannot_act_says_so():
    model = apply_policy(squaring().half(), amp.Policy(sites=[{"module": "0"}]))
    with pytest.warns(amp.PrecisionWarning, match="does nothing"):
        model(X.half())
    model = apply_policy(squaring(), amp.Policy(level="O2", sites=[{"module": "0"}])).half()
    with pytest.warns(amp.PrecisionWarning, match="'0.wo.weight' in float32, but .* cast again"):
        model(X.half())


def test_a_model_that_crashes_when_it_is_cast_does_not_pass():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(2))

    with pytest.raises(RuntimeError, match="dtype"):
        Shifted(2, 2).half()(X.half())
    model = Shifted(2, 2)
    report = amp.audit(model, X, level="O2")
    assert (report.passed, "it stops with RuntimeError" in str(report)) == (False, True)
    assert relative_error(apply_policy(copy.deepcopy(model), report.policy)(X), model(X)) < 1e-2


def test_a_kept_value_meets_the_ops_that_refuse_mixed_dtypes():
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept, self.other, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)

        def forward(self, x):
            a, b = self.kept(x), self.other(x)
            rows = torch.arange(3)
            b[rows] = a
            b.index_add_(0, rows, a)
            attended = F.scaled_dot_product_attention(a[None], b[None], b[None])[0]
            return self.norm(a) + torch.lerp(a, b, 0.5) + attended + a @ b.T @ b

    model, x = Mixing(), torch.randn(3, 4)
    expected = model(x)
    apply_policy(model, amp.Policy(level="O2", sites=[{"module": "kept"}]))
    assert relative_error(model(x.half()), expected) < 1e-2


def test_a_tied_weight_stays_tied():
    model, tokens = models.ORDINARY["transformer"]()
    expected = model.eval()(tokens)[1]
    apply_policy(model, amp.Policy("bfloat16", level="O2", sites=[{"module": "head"}]))
    assert (model.head.weight is model.embed.weight, wide(model)) == (True, ["embed.weight"])
    assert relative_error(model(tokens)[1], expected) < 5e-2


def test_the_gradients_of_a_cast_model_are_checked():
    model, x = models.Steep(), torch.ones(1, 2)
    report = amp.audit(model, x, level="O2", grad=True)
    assert not report.passed
    (expected,) = torch.autograd.grad(model(x), model.small.weight)
    apply_policy(model, report.policy)
    (actual,) = torch.autograd.grad(model(x.half()) * report.loss_scale, model.small.weight)
    assert relative_error(actual / report.loss_scale, expected) < 1e-2


def test_an_argument_that_the_cast_ruins_is_named():
    model, x = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)), torch.randn(8, 4) * 1e5
    report = amp.audit(model, x, level="O2")
    assert (report.status, report.findings[0].name) == ("failed", "argument 0")
    assert "Pass the float arguments in float32" in str(report)
    assert "in float32" in json.loads(report.to_json())["fix"]["condition"]

    expected = model(x)
    apply_policy(model, report.policy)
    assert relative_error(model(x), expected) < report.given.rtol
    assert not model(x.half()).isfinite().all()


def test_arrays_take_the_dtype_of_a_cast_model():
    report = amp.audit(nn.Linear(2, 2).bfloat16(), np.ones((1, 2)))
    assert (report.passed, json.loads(report.to_json())["dtype"]) == (True, "bfloat16")


def test_the_sample_of_a_policy_with_a_tensor_loads():
    model = apply_policy(Rotary(), DATA / "policy_v1_torch_cast.yaml")
    assert wide(model) == ["out.weight", "out.bias", "rates"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "O2", "sites": {"module": ".", "tensor": "rate"}}, "did you mean 'rates'"),
        (
            {"level": "O2", "sites": {"module": ".", "tensor": "rates", "op": "mul"}},
            "only a module",
        ),
        ({"sites": {"module": ".", "tensor": "rates"}}, "needs level O2"),
    ],
)
def test_a_bad_policy_casts_nothing(options, message):
    model = Rotary()
    with pytest.raises(ValueError, match=message):
        apply_policy(model, amp.Policy(**options))
    assert set(dtypes(model).values()) == {torch.float32}


class Passed(nn.Module):
    """Its overflow is in a side branch, so a wrapper widens its result and a policy does not."""

    def forward(self, x):
        return x.clone().mul_((x * 300).square().mean(-1, keepdim=True).rsqrt())


def test_the_plain_fix_narrows_what_a_wrapper_has_widened_for_a_later_layer():
    model, x = nn.Sequential(Passed(), nn.Linear(4, 2, bias=False)), torch.randn(8, 4)
    expected, report = model(x), amp.audit(model, x, level="O2")
    assert report.plain_fix.is_verified
    exec(report.plain_fix.code, {"model": model, "torch": torch})
    assert relative_error(model(x.half()), expected) < report.given.rtol
