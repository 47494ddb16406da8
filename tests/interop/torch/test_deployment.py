"""A fix must hold in the graph that is compiled or exported, and under the wrappers of trainers."""

import copy
import io
import json
import sys
import types
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import amp
import amp.interop.onnx
from amp.interop.torch import apply_policy
from tests.interop.torch.models import linear, relative_error


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = linear([[1, 1], [1, 2]])

    def forward(self, x):
        q = self.project(x)
        return Norm()(q @ q.T) @ x[[0]]


def overflowing():
    """Module "1" writes 80000."""
    layers = linear([[1, 1], [1, 1]]), linear([[200, 200], [200, 100]]), Norm()
    return nn.Sequential(*layers, linear([[1, 2], [3, 4]]))


MODELS = {
    "a layer": overflowing,
    "an op": lambda: nn.Sequential(Scores()),
    "only the lists": lambda: nn.Sequential(linear([[2, 2], [2, 1]]), Norm()),
}
X = torch.full((1, 2), 100.0)


class Served(nn.Module):
    def __init__(self, model, level):
        super().__init__()
        self.model, self.level = model, level

    def forward(self, x):
        if self.level == "O2":
            return self.model(x.half())
        with torch.autocast("cpu", torch.float16):
            return self.model(x)


def compiled(served, folder):
    torch.compiler.reset()
    return torch.compile(served, backend="aot_eager", fullgraph=True)(X)


def exported(served, folder):
    torch.export.save(torch.export.export(served, (X,)), folder / "model.pt2")
    return torch.export.load(folder / "model.pt2").module()(X)


def in_onnx(served, folder):
    """onnxruntime's CPU provider hides most overflows, so the file also runs with true rounding."""
    path = folder / "model.onnx"
    torch.onnx.export(served.eval(), (X,), path, verbose=False)
    (native,) = onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})
    (rounded,) = amp.interop.onnx.run(path, {"x": X.numpy()}).values()
    torch.testing.assert_close(torch.tensor(rounded), torch.tensor(native), rtol=1e-2, atol=0)
    return torch.tensor(rounded)


def with_amp(model, report):
    apply_policy(model, report.policy)


def without_amp(model, report):
    exec(report.plain_fix.code, {"model": model, "torch": torch})


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("fix", [with_amp, without_amp])
@pytest.mark.parametrize(
    "deploy", [compiled, exported, pytest.param(in_onnx, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", MODELS)
def test_a_fix_survives(name, level, deploy, fix, tmp_path):
    model = MODELS[name]()
    expected, broken = model(X), copy.deepcopy(model)
    broken = Served(broken.half() if level == "O2" else broken, level)
    assert not relative_error(broken(X), expected) < 0.5
    fix(model, amp.audit(model, X, level=level))
    assert relative_error(deploy(Served(model, level), tmp_path), expected) < 1e-2


def fixed(level="O1"):
    model = overflowing()
    return apply_policy(model, amp.audit(model, X, level=level).policy)


def test_a_model_that_is_exported_outside_autocast_keeps_its_fix_inside_it():
    expected, graph = overflowing()(X), torch.export.export(fixed(), (X,)).module()
    assert torch.equal(graph(X), expected)
    assert relative_error(Served(graph, "O1")(X), expected) < 1e-2


def test_a_compiled_model_follows_a_change_of_policy():
    torch.compiler.reset()
    served = torch.compile(Served(model := fixed(), "O1"), backend="eager", fullgraph=True)
    assert served(X).isfinite().all()
    apply_policy(model, amp.Policy())
    assert served(X).isnan().all()


def test_a_fix_holds_across_a_graph_break():
    class Printing(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    torch.compiler.reset()
    model = overflowing().insert(1, Printing())
    apply_policy(model, amp.audit(model, X).policy)
    with torch.no_grad():
        actual = torch.compile(Served(model, "O1"), backend="eager")(X)
    assert relative_error(actual, overflowing()(X)) < 1e-2


def test_attention_and_batch_norm_compile_under_a_policy():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.norm = nn.MultiheadAttention(4, 1), nn.BatchNorm1d(4)

        def forward(self, x):
            return F.gelu(self.norm(self.attention(x, x, x)[0]))

    torch.compiler.reset()
    model, x = Block(), torch.randn(3, 4) * 2000
    apply_policy(model, amp.audit(model, x).policy)
    actual = torch.compile(Served(model, "O1"), backend="eager", fullgraph=True)(x)
    assert relative_error(actual, model(x)) < 1e-2


@pytest.fixture
def _process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def with_adapters(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["0", "1"]))


@pytest.mark.usefixtures("_process_group")
@pytest.mark.parametrize(
    ("wrap", "level"),
    [(DistributedDataParallel, "O1"), (with_adapters, "O1"), (with_adapters, "O2")],
)
def test_a_policy_fits_its_model_before_and_after_it_is_wrapped(wrap, level):
    expected, policy = overflowing()(X), amp.audit(overflowing(), X, level=level).policy
    of_wrapped = amp.audit(wrap(overflowing()), X, level=level).policy
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for model in (
            wrap(apply_policy(overflowing(), policy)),
            apply_policy(wrap(overflowing()), policy),
            apply_policy(wrap(overflowing()), of_wrapped),
            apply_policy(overflowing(), of_wrapped),
        ):
            assert relative_error(Served(model, level)(X), expected) < 1e-2


@pytest.mark.usefixtures("_process_group")
def test_a_policy_that_casts_must_come_before_ddp():
    policy = amp.audit(late := DistributedDataParallel(overflowing()), X, level="O2").policy
    for model in (late, late.module):
        with pytest.raises(ValueError, match="Apply the policy first"):
            apply_policy(model, policy)
    assert torch.equal(late(X), overflowing()(X))

    def reduce(state, bucket):
        reduced.append(bucket.buffer().numel())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    early, reduced = DistributedDataParallel(apply_policy(overflowing(), policy)), []
    apply_policy(early, policy).register_comm_hook(None, reduce)  # which casts nothing more
    (y := early(X.half())).sum().backward()
    assert relative_error(y, overflowing()(X)) < 1e-2
    assert sum(reduced) == sum(x.numel() for x in early.parameters())


def with_large_adapters(model):
    wrapped = with_adapters(model)
    nn.init.constant_(model[1].lora_A.default.weight, 1)
    nn.init.constant_(model[1].lora_B.default.weight, 200)
    nn.init.zeros_(model[0].lora_A.default.weight)
    return wrapped


@pytest.mark.parametrize("run", [lambda served, _: served(X), exported])
def test_a_policy_covers_an_adapter_that_is_added_later(run, tmp_path):
    expected, model = with_large_adapters(overflowing())(X), fixed()
    model(X)
    served = Served(with_large_adapters(model), "O1")
    assert relative_error(run(served, tmp_path), expected) < 1e-2


def test_a_policy_for_an_adapter_blames_the_adapter_that_is_missing():
    policy = amp.audit(with_large_adapters(overflowing()), X).policy
    with pytest.raises(ValueError, match=r"'1\.lora_B\.default'.*add the adapters first"):
        apply_policy(overflowing(), policy)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_copy_of_a_model_with_the_plain_fix_has_its_own_weights(level, monkeypatch):
    script, file = types.ModuleType("script"), io.BytesIO()
    monkeypatch.setitem(sys.modules, "script", script)
    script.torch, script.model, changed = torch, overflowing(), overflowing()
    exec(amp.audit(script.model, X, level=level).plain_fix.code, vars(script))
    torch.save(script.model, file)
    file.seek(0)
    changed[1].weight.data[0] *= -1
    for duplicate in (copy.deepcopy(script.model), torch.load(file, weights_only=False)):
        duplicate[1].weight.data[0] *= -1
        assert relative_error(Served(duplicate, level)(X), changed(X)) < 1e-2
    assert relative_error(Served(script.model, level)(X), overflowing()(X)) < 1e-2


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("fix", [with_amp, without_amp])
def test_a_model_that_casts_exports_to_onnx_with_autocast_in_its_forward(fix, tmp_path):
    class Casting(Norm):
        def forward(self, x):
            return super().forward(x.to(torch.float32))

    model = overflowing()
    model[2] = Casting()
    fix(model, amp.audit(model, X))
    assert relative_error(in_onnx(Served(model, "O1"), tmp_path), overflowing()(X)) < 1e-2


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_trace_warns_that_it_must_run_outside_autocast():
    model = fixed().requires_grad_(False)
    with torch.autocast("cpu", torch.float16), pytest.warns(amp.PrecisionWarning, match="outside"):
        trace = torch.jit.trace(model, X, check_trace=False)
    assert relative_error(trace(X), overflowing()(X)) < 1e-2


def test_a_policy_is_audited_and_removed_through_a_wrapper():
    wrapped = apply_policy(with_adapters(overflowing()), amp.audit(overflowing(), X).policy)
    assert amp.audit(wrapped, X).passed
    assert Served(apply_policy(wrapped, None), "O1")(X).isnan().all()


def test_the_report_shows_the_call_that_restores_a_fix():
    text = str(amp.audit(overflowing(), X))
    assert "from_pretrained drops it" in text
    assert 'apply_policy(model, "policy.yaml")' in text


def test_a_fault_in_the_outermost_module_gets_an_edit_and_no_wrapper():
    report = amp.audit(Scores(), X)
    assert "has not been verified" in report.plain_fix.heading
    assert "q @ q.T" in report.plain_fix.code
    assert json.loads(report.to_json())["fix"]["code"] is None


def test_a_modules_name_stays_text_in_the_plain_fix():
    model = nn.Sequential()
    for i, layer in enumerate(overflowing()):
        model.add_module(f"{i}', 'x\"\n) + 1/0 #, " * 9, layer)
    without_amp(model, amp.audit(model, X, level="O2"))
    assert relative_error(model(X.half()), overflowing()(X)) < 1e-2


@pytest.mark.parametrize("fix", [with_amp, without_amp])
def test_a_cast_model_exports_when_a_buffer_is_a_view_as_after_from_pretrained(fix, tmp_path):
    model = overflowing().append(nn.BatchNorm1d(2)).eval()
    model[4].running_mean = torch.zeros(1, 2).view(2)
    expected = model(X)
    fix(model, amp.audit(model, X, level="O2"))
    assert model[4].running_mean.dtype == torch.float16
    assert relative_error(exported(Served(model, "O2"), tmp_path), expected) < 1e-2
