import copy
import json
import threading

import numpy as np
import pytest
import torch
from torch import nn

import amp
from amp.interop.torch import apply_policy
from tests.interop.torch import models
from tests.interop.torch.models import Projection, relative_error, under_autocast

LARGE = torch.tensor([[200.0, 200]])


def real_errors(module, args, policy, scale=None):
    """Of the real torch.autocast against float32, under the audit's names."""

    def run(module, scale, dtype=None):
        torch.manual_seed(0)
        result = under_autocast(module, *args, dtype=dtype) if dtype else module(*args)
        is_tuple = isinstance(result, tuple)
        found = {f"output.{i}": x for i, x in enumerate(result)} if is_tuple else {"output": result}
        if scale:
            (next(iter(found.values())).float() * scale).backward()
            found |= {f"gradient {name}": p.grad / scale for name, p in module.named_parameters()}
        return found

    expected = run(copy.deepcopy(module), scale)
    actual = run(apply_policy(copy.deepcopy(module), policy), scale, policy.dtype)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


@pytest.mark.parametrize("name", models.FAULTS)
def test_a_fault_is_named_and_its_policy_passes_under_real_autocast(name):
    dtype, (module, *args), expected = models.FAULTS[name]()
    report = amp.audit(module, *args, dtype=dtype, grad=expected[1] == "backward")
    (finding,) = report.findings
    assert (finding.kind, finding.phase, finding.name, finding.op) == expected
    assert finding.place.file == models.__file__
    assert finding.place.text.endswith("# fault")
    assert len(report.policy.sites) == 1
    errors = real_errors(module, args, report.policy, report.loss_scale)
    assert max(errors.values()) <= report.given.rtol


@pytest.mark.parametrize("name", ["overflow", "rotary", "router", "total", "steep"])
def test_real_autocast_fails_as_the_audit_says(name):
    dtype, (module, *args), expected = models.FAULTS[name]()
    report = amp.audit(module, *args, dtype=dtype, grad=expected[1] == "backward")
    errors = real_errors(module, args, amp.Policy(dtype), report.loss_scale and 1)
    worst = max(np.nan_to_num(list(errors.values()), nan=np.inf, posinf=np.inf))
    assert worst == pytest.approx(report.error, rel=1e-3)
    assert worst > report.given.rtol


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", models.ORDINARY)
def test_the_emulation_predicts_the_error_of_every_output_and_gradient(name, dtype):
    module, *args = models.ORDINARY[name]()
    report = amp.audit(module, *args, dtype=dtype, grad=True)
    assert report.passed
    assert report.low_precision_share == 1
    real = real_errors(module, args, report.policy, report.loss_scale)
    predicted = {output.name: output.error for output in report.given.errors}
    assert predicted.keys() == real.keys()
    del real["output.0"]  # the error of one number is mostly luck
    # The kernels sum in other orders, and so round a few values the other way.
    ratios = [predicted[name] / error for name, error in real.items()]
    assert 0.8 < np.median(ratios) < 1.25
    assert 1 / 3 < min(ratios) <= max(ratios) < 3


def test_every_value_is_matched_with_its_float32_twin():
    for make in models.ORDINARY.values():
        rows = json.loads(amp.audit(*make(), grad=True).to_json())["ops"]
        assert {row["phase"] for row in rows} == {"forward", "backward"}
        assert [row for row in rows if row["error"] is None or row["error"] > 0.02] == []


def test_only_the_layer_at_fault_is_kept_in_float32():
    module = nn.Sequential(Projection([[1, 2], [2, 1]]), Projection([[6e4, 6e4], [1, 1]]))
    report = amp.audit(module, torch.ones(1, 2))
    assert [entry.fields() for entry in report.policy.sites] == [{"module": "1.wo", "op": "linear"}]
    assert report.fixed.low_share == 0.5
    assert "1.wo (models.py:" in str(report)
    assert "1.wo" in report.to_html()
    assert json.loads(report.to_json())["findings"][0]["name"] == "1.wo"


def test_every_op_that_refuses_16_bits_is_found():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = models.Masked(), models.Masked()

        def forward(self, x, mask):
            return self.second(self.first(x, mask), mask)

    args = torch.rand(2, 2), torch.eye(2).bool()
    with pytest.raises(RuntimeError, match="overflow"):
        under_autocast(Twice(), *args)
    report = amp.audit(Twice(), *args)
    assert {finding.name for finding in report.findings} == {"first", "second"}
    assert "it stops with RuntimeError" in str(report)
    assert real_errors(Twice(), args, report.policy)["output"] < 1e-2


def test_a_fault_inside_multi_head_attention_is_seen():
    attention = nn.MultiheadAttention(4, 1).eval()
    x = torch.randn(3, 4) * 2000
    report = amp.audit(attention, x, x, x)
    assert (report.findings[0].kind, report.findings[0].op) == ("overflow", "bmm")
    assert report.findings[0].site == "."


def test_the_module_the_arguments_and_the_random_state_are_left_alone():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
            self.calls, self.last = 0, self.layers[0].weight * 2

        def forward(self, x):
            self.calls += 1
            h = self.layers(x.mul_(2)) * self.calls
            return {"logits": h, "loss": (h + torch.randn_like(h)).square().mean()}

    module, x = Stateful(), torch.randn(64, 4)
    before = copy.deepcopy((module.state_dict(), x, torch.get_rng_state()))
    with torch.inference_mode():
        report = amp.audit(module, x, grad=True)
    assert report.passed
    torch.testing.assert_close((module.state_dict(), x, torch.get_rng_state()), before)
    assert (module.calls, module.layers[0].weight.grad) == (0, None)
    assert "forward" not in vars(module)


def test_a_module_that_has_a_policy_is_audited_under_it():
    module = Projection()
    apply_policy(module, amp.audit(module, LARGE).policy)
    assert amp.audit(module, LARGE).passed


def test_the_models_own_float32_region_and_dtype_branch_are_obeyed():
    class Careful(Projection):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                h = super().forward(x)
            h = h @ torch.eye(2)
            return h.clamp(max=1) if h.dtype == torch.float16 else h

    report = amp.audit(Careful(), LARGE)
    assert report.error == pytest.approx(1 - 2**-0.5, rel=1e-2)
    assert [finding.op for finding in report.findings] == ["matmul"]


def test_a_module_in_16_bits_is_compared_with_itself_widened():
    report = amp.audit(Projection().half(), LARGE.half())
    assert report.findings[0].name == "wo"
    assert "stored in 16 bits" in str(report)


def test_gradients_without_a_loss_and_numpy_arguments_by_name():
    report = amp.audit(nn.Linear(4, 4), batches=[{"input": np.ones((3, 4))}], grad=True)
    assert [e.name for e in report.given.errors] == ["output", "gradient weight", "gradient bias"]
    assert "no scalar loss" in str(report)


def test_an_entry_that_matches_no_op_is_noted():
    policy = amp.Policy(sites=[{"module": "wo", "op": "conv2d"}])
    assert "(module: wo, op: conv2d) matched no op" in str(
        amp.audit(Projection(), LARGE, policy=policy)
    )


def patched():
    module = Projection()
    module.forward = lambda x: module.wo(x)
    return module


def locked():
    module = Projection()
    module.lock = threading.Lock()
    return module


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Projection, {"level": "OD"}, "only level O1"),
        (Projection, {"grad": True, "keep_fp32": ["wo"]}, "does not apply"),
        (Projection, {"policy": amp.Policy(sites=[{"module": "w0"}])}, "did you mean 'wo'"),
        (Projection, {"policy": amp.Policy(sites=[{"function": "f"}])}, "for numpy models"),
        (lambda: Projection().requires_grad_(False), {"grad": True}, "requires a gradient"),
        (lambda: Projection().to("meta"), {}, "without values"),
        (lambda: nn.LazyLinear(2), {}, "without values"),
        (patched, {}, "the original's weights"),
        (locked, {}, "runs copies of Projection"),
    ],
)
def test_bad_input_is_named(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        amp.audit(make(), LARGE, **options)


def test_a_pass_that_autocast_alone_would_not_give_says_so():
    class Blend(nn.Linear):
        def forward(self, x):
            return torch.lerp(super().forward(x), x, 0.5)

    model, x = Blend(4, 4), torch.ones(2, 4)
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError, match="dtype"):
        model(x)
    assert "This holds under apply_policy" in str(amp.audit(model, x))
    assert "apply_policy" not in str(amp.audit(nn.Linear(4, 4), x))


@pytest.mark.parametrize("leave", [lambda y: y.numpy(), lambda y: y.numpy()[0, 0]])
def test_a_result_that_is_numpys_is_compared_too(leave):
    class Detector(nn.Module):
        def forward(self, x):
            return x, leave((x @ torch.ones(1, 1)).float() - 1)

    report = amp.audit(Detector(), torch.tensor([[1 + 2.0**-12]]))  # which float16 rounds to 1
    assert [finding.op for finding in report.findings] == ["matmul"]


def test_the_matmul_inside_a_covariance_does_not_overflow():
    class Spread(nn.Module):
        def forward(self, x):
            return torch.cov(x)

    x = torch.tensor([[-1000.0, 1000]])
    with torch.autocast("cpu", torch.float16):
        assert Spread()(x).isinf()
        assert apply_policy(Spread(), amp.audit(Spread(), x).policy)(x).item() == 2e6
