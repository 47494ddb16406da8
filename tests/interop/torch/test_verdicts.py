"""What the audit takes, and that a PASS holds with PyTorch alone on either device."""

import functools

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import amp
from amp.interop.torch import apply_policy
from tests.interop.torch.models import Projection, linear, relative_error, under_autocast

LARGE = torch.tensor([[200.0, 200]])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Projection()

    def forward(self, x):
        return self.layer(x)

    @torch.no_grad()
    def generate(self, x, steps=3):
        return torch.stack([self(x + step).argmin(-1) for step in range(steps)])


MODEL = Decoder()


def through_a_global(x):
    return [MODEL(row).sum() for row in x]


def closure(model):
    criterion = nn.MSELoss()
    return torch.no_grad()(lambda x: criterion(model(x), x * 0))


class Pipeline:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model(x)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "function",
    [
        MODEL.forward,
        MODEL.generate,
        through_a_global,
        lambda x: through_a_global(x),
        closure(MODEL),
        functools.partial(lambda model, x: model(x), MODEL),
        Pipeline(MODEL).predict,
    ],
)
def test_a_method_or_a_function_is_audited_as_the_module_that_it_calls(function, level):
    weight, attributes = MODEL.layer.wo.weight, vars(MODEL)
    report = amp.audit(function, LARGE, level=level)
    assert report.findings[0].name == "layer.wo"
    assert [entry.module for entry in report.policy.sites] == ["layer.wo"]
    assert (MODEL.layer.wo.weight is weight, vars(MODEL) is attributes) == (True, True)
    assert (weight.dtype, "forward" in attributes) == (torch.float32, False)


def test_a_module_among_the_arguments_is_the_model():
    report = amp.audit(lambda model, x: model(x).sum(), MODEL, LARGE, grad=True)
    assert [entry.module for entry in report.policy.sites] == ["layer.wo"]
    assert MODEL.layer.wo.weight.grad is None


def test_a_function_of_two_models_names_each_by_its_variable():
    teacher, student = linear([[1, 0], [0, 1]]), Projection()
    report = amp.audit(lambda x: student(x) - teacher(x) / 400, LARGE)
    apply_policy(nn.ModuleDict({"teacher": teacher, "student": student}), report.policy)
    assert under_autocast(student, LARGE).isfinite().all()


def test_a_function_with_no_module_is_audited():
    report = amp.audit(lambda x: F.normalize(x @ x.T), LARGE)
    assert (report.findings[0].op, report.findings[0].place.file) == ("matmul", __file__)


def test_a_fault_outside_the_model_is_named_but_no_policy_is_promised():
    model = linear([[1, 0], [0, 1]])
    report = amp.audit(lambda x: model(x) @ x.T, LARGE)
    assert (report.findings[0].op, report.policy) == ("matmul", None)


def test_the_model_is_whole_again_after_an_interrupt():
    def interrupted(x):
        MODEL(x)
        raise KeyboardInterrupt

    weight = MODEL.layer.wo.weight
    with pytest.raises(KeyboardInterrupt):
        amp.audit(interrupted, LARGE)
    assert MODEL.layer.wo.weight is weight


class After(nn.Module):
    """Applies a function to values of 300, whose squares overflow float16."""

    def __init__(self, function):
        super().__init__()
        self.scale, self.function = linear([[300, 0], [0, 300]]), function

    def forward(self, x):
        h = self.function(self.scale(x))
        return (h * h).mean()


ONES = torch.ones(1, 1, 2, 2, 2)
WIDENED_ON_ONE_DEVICE = {
    "reflection": lambda h: F.pad(h.squeeze(0), (1, 1, 1, 1), mode="reflect"),
    "replication": lambda h: F.pad(h.squeeze(0), (1, 1, 1, 1), mode="replicate"),
    "max_pool3d": lambda h: F.max_pool3d(h, 2),
    "trace": lambda h: h.view(2, 4).trace(),
    "sum": lambda h: h.sum(-1),
    "cumsum": lambda h: h.cumsum(-1),
}


@pytest.mark.parametrize("function", WIDENED_ON_ONE_DEVICE.values(), ids=WIDENED_ON_ONE_DEVICE)
def test_an_op_that_only_one_device_widens_is_judged_as_the_other_runs_it(function):
    with FakeTensorMode():  # Tensors without values reach PyTorch's CUDA rules without a GPU.
        torch.set_autocast_enabled("cuda", True)
        try:
            on_cuda = function(torch.empty(ONES.shape, dtype=torch.float16, device="cuda")).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert {on_cuda, under_autocast(function, ONES.half()).dtype} == {torch.float16, torch.float32}

    model = After(function)
    report = amp.audit(model, ONES)
    assert not report.passed
    assert amp.audit(model, ONES, policy=report.policy).passed
    assert (
        relative_error(under_autocast(apply_policy(model, report.policy), ONES), model(ONES)) < 1e-2
    )


def test_a_harmless_mask_is_not_reported_as_the_overflow():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))
            self.bias, self.wo = nn.Parameter(torch.randn(1, 1, 4, 4)), nn.Linear(32, 32)
            self.wo.weight.data *= 1e5

        def forward(self, x):
            keep = torch.ones(4, 4, dtype=torch.bool).tril()
            mask = torch.where(keep, self.bias, torch.finfo(torch.float32).min)
            x = x + F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
            for layer in self.layers:
                x = F.rms_norm(x + layer(x), (32,))
            return F.rms_norm(self.wo(x), (32,))

    report = amp.audit(Deep(), torch.randn(1, 1, 4, 32), rtol=4e-4)
    assert "spread out" in str(report)
    assert [f.name for f in report.findings if f.kind == "overflow"] == ["wo"]


def test_logits_with_an_offset_fail_by_the_answers_that_change():
    head, x = nn.Linear(16, 100), torch.randn(256, 16)
    nn.init.constant_(head.bias, -100)
    low = under_autocast(head, x, dtype="bfloat16")
    changed = float((low.argmax(-1) != head(x).argmax(-1)).float().mean())
    assert f"argmax of output changes in {changed:.0%}" in str(amp.audit(head, x, dtype="bfloat16"))
    report = amp.audit(head, x, dtype="bfloat16", metric="top1")
    assert (report.passed, report.error) == (False, pytest.approx(changed, abs=0.01))


def test_frozen_parameters_get_no_gradient():
    report = amp.audit(nn.Linear(2, 2), LARGE, grad=True, frozen="bias")
    assert [output.name for output in report.given.errors] == ["output", "gradient weight"]
    with pytest.raises(ValueError, match="did you mean 'bias'"):
        amp.audit(nn.Linear(2, 2), LARGE, grad=True, frozen="bais")


class Cubed(nn.Linear):
    def __init__(self, factor):
        super().__init__(1, 1, bias=False)
        self.factor = factor
        nn.init.ones_(self.weight)

    def forward(self, x):
        h = super().forward(x)
        return h * torch.tanh(self.factor * h.pow(3))


@pytest.mark.parametrize("largest", [35.0, 50.0])
@pytest.mark.parametrize(("factor", "is_harmless"), [(0.044715, True), (1e-5, False)])
def test_an_overflow_passes_only_if_a_saturating_op_absorbs_it(factor, is_harmless, largest):
    """As in GPT-2's GELU. The cube of 35 is within the headroom, and that of 50 overflows."""
    beyond = torch.tensor([[1.0], [42.0]])
    real = relative_error(Cubed(factor).half()(beyond.half()), Cubed(factor)(beyond))
    assert (real < 1e-2) == is_harmless
    report = amp.audit(Cubed(factor), torch.tensor([[1.0], [largest]]), level="O2")
    assert (report.passed, "absorbs" in str(report)) == (is_harmless, is_harmless)
