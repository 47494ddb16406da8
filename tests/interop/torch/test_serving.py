"""A verdict must be that of the untouched model, run as it is served."""

import copy
import json

import pytest
import torch
from torch import nn

import amp
from amp.interop.torch import apply_policy
from tests.interop.torch.models import Projection, linear, relative_error, under_autocast


@pytest.fixture(autouse=True)
def _fast_path_restored():
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).eval()


def run_plain_fix(model, report):
    exec(report.plain_fix.code, {"model": model, "torch": torch})
    return model


@torch.no_grad()
def test_a_model_that_fails_only_on_its_fused_path_fails_and_both_fixes_hold():
    model, x = encoder_layer().half(), (torch.randn(8, 20, 16) * 400).half()
    expected = copy.deepcopy(model).float()(x.float())
    report = amp.audit(model, x)
    assert model(x).isnan().any()
    assert (report.status, "fused path" in str(report)) == ("failed", True)
    assert relative_error(apply_policy(copy.deepcopy(model), report.policy)(x), expected) < 1e-2
    assert relative_error(run_plain_fix(model, report)(x), expected) < 1e-2


@torch.no_grad()
def test_a_plain_fix_that_the_fused_path_would_skip_turns_that_off():
    model, x = encoder_layer(), torch.randn(2, 5, 16)
    model.linear1.weight.data *= 2e5
    model.linear2.weight.data /= 100
    expected, report = model(x), amp.audit(model, x, level="O2")
    assert "set_fastpath_enabled(False)" in report.plain_fix.code
    assert relative_error(run_plain_fix(model, report)(x.half()), expected) < 1e-2


def test_padding_that_the_fused_path_zeroes_is_no_fault():
    model, x = nn.TransformerEncoder(encoder_layer(), 1).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    batch = {"src": x, "src_key_padding_mask": padding}
    assert amp.audit(model, batches=[batch], level="O2").passed


def test_a_branch_that_only_inference_takes_is_searched():
    class Branching(Projection):
        def forward(self, x):
            return x if torch.is_grad_enabled() else super().forward(x)

    report = amp.audit(Branching(), torch.full((1, 2), 200.0))
    assert [entry.module for entry in report.policy.sites] == ["wo"]


def test_a_model_that_takes_its_own_gradients_is_run_with_them_on():
    class Forces(nn.Linear):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x)

    assert amp.audit(Forces(4, 1), torch.randn(3, 4)).passed


def test_a_fix_that_holds_only_while_it_is_measured_is_withdrawn():
    class Shy(nn.Linear):
        def forward(self, x):
            is_watched = torch._C._len_torch_dispatch_stack() > 0
            h = super().forward(x)
            return h if is_watched or not torch.is_autocast_enabled("cpu") else h * 2

    report = amp.audit(Shy(4, 4), torch.randn(3, 4))
    assert (report.status, report.policy) == ("unfixable", None)


def test_a_kernel_that_this_cpu_lacks_is_a_note():
    model, x = nn.LSTM(8, 8).eval(), torch.randn(5, 2, 8)
    try:
        with torch.no_grad():
            under_autocast(model, x)
        is_lacking = False
    except RuntimeError:
        is_lacking = True
    report = amp.audit(model, x)
    assert (report.passed, "oneDNN has no float16 kernel" in str(report)) == (True, is_lacking)


def test_a_failure_by_cudas_rules_alone_says_so():
    class Spectrum(nn.Linear):
        def forward(self, x):
            return torch.fft.rfft(super().forward(x)).abs()

    model, x = Spectrum(6, 6), torch.randn(4, 6)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::fft_rfft", "AutocastCUDA")
    assert relative_error(under_autocast(model, x), model(x)) < 1e-2
    report = amp.audit(model, x)
    assert (report.passed, "It does pass on this device" in str(report)) == (False, True)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("last", "argument"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_two_formats_that_meet_are_judged_as_they_stand(last, argument, grad):
    model = nn.Sequential(nn.Linear(4, 4).half(), nn.Linear(4, 4).to(last))
    x = torch.randn(3, 4).to(argument)
    expected = copy.deepcopy(model).float()(x.float())
    with pytest.raises(RuntimeError, match="same dtype"):
        model(x)
    report = amp.audit(model, x, grad=grad)
    assert (report.passed, "same dtype" in str(report)) == (False, True)
    assert relative_error(apply_policy(copy.deepcopy(model), report.policy)(x), expected) < 1e-2
    assert relative_error(run_plain_fix(model, report)(x), expected) < 1e-2


def test_two_formats_that_are_kept_apart_pass():
    class Staged(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = linear([[1.0]]).half(), linear([[1024.0]]).bfloat16()

        def forward(self, x):
            return self.last(self.first(x).to(self.last.weight.dtype))

    x = torch.full((1, 1), 1024.0).half()
    assert Staged()(x).item() == 2**20
    assert amp.audit(Staged(), x).passed


@pytest.mark.parametrize(
    ("name", "value"),
    [("1.running_var", 1e5), ("1.running_mean", -1e5), ("0.weight", 1e5), ("0.weight", -1e5)],
)
def test_a_tensor_that_the_cast_made_infinite_fails_and_is_named(name, value):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(3, 4)
    model.state_dict()[name].view(-1)[0] = value
    expected = model(x)
    assert not torch.allclose(model.half()(x.half()).float(), expected, rtol=0.1, atol=1e-4)
    report = amp.audit(model, x.half())
    assert str(report).startswith(f"FAIL: Sequential stores infinities in 16 bits, in '{name}'")
    assert json.loads(report.to_json())["findings"][0]["name"] == name[0]
    assert name in report.to_html()


def test_a_stored_mask_or_bound_may_be_infinite():
    class Masking(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("alibi", torch.tensor([0.3, -0.7, 0, -1e9]))
            self.register_buffer("max_value", torch.tensor(torch.inf))

        def forward(self, x):
            return (super().forward(x).minimum(self.max_value) + self.alibi).softmax(-1)

    assert amp.audit(Masking().half(), torch.randn(3, 4).half()).passed


def test_float64_arguments_are_to_stay_float64():
    class Intervals(nn.Linear):
        def forward(self, times):
            return super().forward(times.diff(dim=0).to(self.weight.dtype))

    model, times = Intervals(1, 4), 1.7e9 + 5 * torch.arange(20, dtype=torch.float64)[:, None]
    expected, report = model(times), amp.audit(model, times, level="O2")
    assert "the float64 ones in float64" in report.condition
    apply_policy(model, report.policy)
    assert (
        relative_error(model(times), expected)
        < 1e-2
        < relative_error(model(times.float()), expected)
    )
