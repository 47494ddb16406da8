import copy
import inspect
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import amp
from amp.interop.torch import apply_policy
from amp.interop.torch.calls import TorchCall
from amp.policy.lists import built_in
from tests.interop.torch.models import ORDINARY, under_autocast

X = torch.ones(2, 2)
HALF, SINGLE = torch.float16, torch.float32


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x, *, unused=None):
        h = x @ x
        return h, x @ x.T, self.fc(x), F.gelu(h), h.softmax(-1)


def wide(module):
    return [int(y.dtype == SINGLE) for y in under_autocast(module, X)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 1]),
        ({"sites": [{"module": "0"}]}, [1, 1, 1, 1, 1]),
        ({"sites": [{"module": "*.fc"}]}, [0, 0, 1, 0, 1]),
        ({"sites": [{"module": "0", "op": "gelu"}]}, [0, 0, 0, 1, 1]),
        ({"sites": [{"module": ".", "source": "x@x.T"}]}, [0, 1, 0, 0, 1]),
        ({"deny": ["linear"], "allow": "softmax"}, [0, 0, 1, 0, 0]),
        ({"follow": ["linear", "softmax"]}, [0, 0, 1, 0, 0]),
    ],
)
def test_a_policy_moves_just_its_ops(options, expected):
    policy = amp.Policy(framework="torch", **options)
    assert wide(apply_policy(nn.Sequential(Block()), policy)) == expected


OPS = [
    *(lambda h, x: h + x, lambda h, x: h * 2, lambda h, x: 2 / h, lambda h, x: h**2),
    *(lambda h, x: 2**h, lambda h, x: h / 2, lambda h, x: 1 - h, lambda h, x: x @ x),
    *(lambda h, x: h.sum(), lambda h, x: h.mean(), lambda h, x: h.var(), lambda h, x: h.exp()),
    *(lambda h, x: h.square(), lambda h, x: h.norm(), lambda h, x: h.sigmoid()),
    *(lambda h, x: h.cumsum(0), lambda h, x: h.rsqrt(), lambda h, x: h.sqrt()),
    *(lambda h, x: F.softmax(h, -1), lambda h, x: F.layer_norm(h, (2,)), lambda h, x: F.gelu(h)),
    *(lambda h, x: F.normalize(h), lambda h, x: F.mse_loss(h, h), lambda h, x: F.linear(x, x)),
    *(lambda h, x: torch.cat([h, x]), lambda h, x: torch.tensordot(h, x), lambda h, x: h.add_(x)),
    *(lambda h, x: torch.einsum("ij,jk", x, x), lambda h, x: torch.linalg.vector_norm(h)),
    *(
        lambda h, x: torch.mv(x, x.sum(0)),
        lambda h, x: h.exp_(),
        lambda h, x: torch.special.expm1(h),
    ),
]


@pytest.mark.parametrize("function", OPS)
def test_the_lists_give_the_dtypes_of_cudas_autocast(function):
    """Tensors without values reach PyTorch's CUDA rules without a GPU."""
    with FakeTensorMode():
        h, x = (torch.empty(2, 2, dtype=dtype, device="cuda") for dtype in (HALF, SINGLE))
        torch.set_autocast_enabled("cuda", True)
        try:
            expected = function(h, x).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
    module = apply_policy(Function(function), amp.Policy())
    assert under_autocast(module, X.half(), X).dtype == expected


def test_every_public_op_that_autocast_touches_is_listed():
    touched = {
        name.removeprefix("aten::").partition(".")[0]
        for key in ("AutocastCPU", "AutocastCUDA")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
        if name.startswith("aten::")
    }
    assert {"linear", "softmax"} < touched
    places = (torch, F, torch.linalg, torch.fft)
    public = [
        getattr(place, short)
        for name in touched
        for place in places
        if hasattr(place, short := name.removeprefix("linalg_").removeprefix("fft_"))
        and not short.startswith(("_", "mkldnn", "native", "upsample", "cudnn", "miopen"))
    ]
    ops = {TorchCall(function, (), {}).op for function in public if inspect.isroutine(function)}
    assert ops - set(built_in("float16", "torch")) == set()


def test_outside_autocast_nothing_changes():
    module, tokens = ORDINARY["transformer"]()
    applied = apply_policy(copy.deepcopy(module.eval()), amp.Policy(sites=[{"module": "head"}]))
    assert torch.equal(applied(tokens)[1], module(tokens)[1])
    assert applied.state_dict().keys() == module.state_dict().keys()
    assert inspect.signature(applied.forward) == inspect.signature(module.forward)


def test_a_policy_is_replaced_removed_copied_and_saved():
    module = Block()
    plain = wide(module)
    apply_policy(
        apply_policy(module, amp.Policy(deny="matmul")), amp.Policy(sites={"module": "fc"})
    )
    torch.save(module, file := io.BytesIO())
    copies = [copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    assert wide(apply_policy(module, None)) == plain
    module.fc = None
    assert [wide(twin) for twin in copies] == [[0, 0, 1, 0, 1]] * 2


def test_a_forward_set_on_the_instance_is_kept():
    module = Block()
    module.forward = own = lambda x: (x.half().exp(),)
    assert wide(apply_policy(module, amp.Policy())) == [1]
    assert apply_policy(module, None).forward is own


def test_nothing_lingers_after_an_interrupt():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        under_autocast(apply_policy(Function(interrupted), amp.Policy(deny="matmul")), X)
    assert wide(Block())[0] == 0


def test_threads_share_a_module():
    module = apply_policy(Block(), amp.Policy(sites=[{"module": "fc"}]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wide, [module] * 40)) == [[0, 0, 1, 0, 1]] * 40


def test_16_bit_statistics_are_updated_by_a_float32_batch_norm():
    module = apply_policy(nn.BatchNorm1d(2, momentum=1).half(), amp.Policy(sites={"module": "."}))
    assert under_autocast(module, X.half() * 3).dtype == SINGLE
    assert module.running_mean.tolist() == [3, 3]


def test_a_policy_that_does_not_fit_is_never_ignored():
    module = nn.Sequential(Block())
    with pytest.raises(ValueError, match=r"unknown module '0\.fd'; did you mean '0\.fc'"):
        apply_policy(module, amp.Policy(sites=[{"module": "0.fd"}]))
    assert "forward" not in vars(module)
    apply_policy(module, amp.Policy(sites=[{"module": "0", "source": "x @ w"}]))
    with pytest.raises(ValueError, match=r"policy is for float16, but torch\.autocast is in bf"):
        under_autocast(module, X, dtype="bfloat16")
    with pytest.warns(amp.PrecisionWarning, match="x @ w.*matched no op"):
        wide(module)
    for other in (module[0], nn.Sequential(module)):
        with pytest.raises(ValueError, match="a larger or a smaller model"):
            apply_policy(other, amp.Policy())
    with pytest.raises(TypeError, match="not function"):
        apply_policy(wide, amp.Policy())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_is_recomputed_as_it_first_ran(reentrant):
    seen = []

    def inner(x):
        seen.append((y := (x @ x).softmax(-1)).dtype)
        return y

    module = Function(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
    apply_policy(module, amp.Policy(sites=[{"module": ".", "op": "matmul"}]))
    warns = pytest.warns(amp.PrecisionWarning, match="Checkpoint a module")
    with warns, set_checkpoint_early_stop(False):
        y = under_autocast(module, X.clone().requires_grad_())
    y.sum().backward()
    assert seen == [HALF, HALF]


def test_a_policy_is_replaced_after_someone_has_wrapped_forward():
    module = apply_policy(Block(), amp.Policy(deny="matmul"))
    inner = module.forward
    module.forward = lambda x: inner(x)
    assert wide(apply_policy(module, amp.Policy(sites={"module": "fc"}))) == [0, 0, 1, 0, 1]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2)])

    def forward(self, x):
        return self.layers[0](x)


def test_a_saved_model_loads_with_its_policy_though_a_module_has_no_forward(tmp_path):
    policy = amp.Policy("float16", sites=[{"module": "layers.0"}])
    torch.save(apply_policy(Stack(), policy), tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    with torch.autocast("cpu", torch.float16):
        assert loaded(torch.ones(2)).dtype == torch.float32
        assert apply_policy(loaded, None)(torch.ones(2)).dtype == torch.float16


def test_a_module_that_the_first_release_saved_keeps_its_policy():
    sample = Path(__file__).parents[2] / "data" / "module_with_policy_v1.pt"
    loaded = torch.load(sample, weights_only=False)
    with torch.autocast("cpu", torch.float16):
        assert (loaded[0](X).dtype, loaded(X).dtype) == (HALF, SINGLE)
