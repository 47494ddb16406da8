"""Recipes below 16 bits in PyTorch: `apply_policy` simulates them, and the audit plans them."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import amp
from amp.base import rounding
from amp.base.recipes import ROUNDINGS
from amp.interop.torch import apply_policy, products
from amp.interop.torch.arrays import to_numpy
from tests import recipes
from tests.recipes import CASES, ORACLE, RECIPES, assert_rounded_once


class Product(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling

    def forward(self, x, w):
        return self.spelling(x, w)


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def assert_three_products(function, recipe):
    x, w, g = tensors((2, 70, 150), (150, 130), (2, 70, 130))
    with torch.autocast("cpu", torch.bfloat16):
        y = function(x.requires_grad_(), w.requires_grad_())
    y.backward(g)
    expected = recipes.products(*map(to_numpy, (x, w, g)), recipe)
    for actual, exact in zip((y, x.grad, w.grad), expected, strict=True):
        assert actual.dtype == torch.bfloat16
        assert_rounded_once(to_numpy(actual), exact)


def under(recipe, spelling=torch.matmul):
    return apply_policy(Product(spelling), amp.Policy("bfloat16", matmul=recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_pytorchs_own_ops_give_torchaos_bits(recipe):
    for case in CASES:
        result = rounding.round_to(torch, torch.from_numpy(ORACLE[f"{case}/x"]), ROUNDINGS[recipe])
        assert result.numpy().tobytes() == ORACLE[f"{case}/{recipe}"].tobytes()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kernels", [True, False], ids=["amp's kernels", "PyTorch's ops"])
def test_all_three_products_are_rounded(recipe, kernels, monkeypatch):
    if not kernels:  # as on a GPU
        monkeypatch.setattr(products, "_PLAIN", ())
    assert_three_products(under(recipe), recipe)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, w: x @ w,
        lambda x, w: w.__rmatmul__(x),
        lambda x, w: (w.T @ x.mT).mT,
        lambda x, w: F.linear(x, weight=w.T, bias=torch.zeros(130)),
        lambda x, w: torch.addmm(w[0], x.view(-1, 150), w, beta=0).view(2, 70, 130),
        lambda x, w: x.view(-1, 150).mm(w).view(2, 70, 130),
    ],
)
def test_every_spelling_takes_the_recipe(spelling):
    assert_three_products(under("float8_blockwise", spelling), "float8_blockwise")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_is_simulated_too():
    compiled = torch.compile(under("mxfp8"), backend="aot_eager", fullgraph=True)
    assert_three_products(compiled, "mxfp8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize(
    "policy", [amp.Policy("float32", matmul="nvfp4"), amp.Policy(sites=[{"module": "self_attn"}])]
)
def test_a_policy_survives_a_graph_break(policy):
    torch.compiler.reset()
    layer = apply_policy(nn.TransformerEncoderLayer(32, 4, 64, 0.0), policy)
    x = torch.randn(5, 2, 32)
    with torch.autocast("cpu", torch.float16, enabled=not policy.matmul):
        torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x), layer(x))


def test_a_batched_product_and_a_kept_module_take_no_recipe():
    q, k = tensors((2, 8, 32), (2, 32, 8))
    kept = amp.Policy("bfloat16", matmul="nvfp4", sites=[{"module": "."}])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(under("nvfp4")(q, k), q @ k)
        wide = apply_policy(Product(torch.matmul), kept)(q, k[0])
    torch.testing.assert_close(wide, q.float() @ k[0].float())


def test_a_recipe_that_cannot_act_says_so():
    with pytest.warns(amp.PrecisionWarning, match="act only under torch.autocast"):
        under("int8")(torch.ones(2, 2), torch.ones(2, 2))
    with pytest.raises(ValueError, match="scaled_dot_product_attention cannot take a recipe"):
        amp.Policy(sites=[{"module": "a", "op": "scaled_dot_product_attention", "matmul": "int8"}])


class Net(nn.Module):
    """The input of `fragile` has one huge channel, which its weight all but ignores."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fragile, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.register_buffer("gains", torch.where(torch.arange(64) == 5, 300.0, 1))
        self.fragile.weight.data /= self.gains

    def forward(self, x):
        x = x + self.first(x) / 2
        x = x + self.fragile(x * self.gains)
        return x + self.last(x) / 100


def batches(*seeds):
    return [torch.randn(96, 64, generator=torch.Generator().manual_seed(seed)) for seed in seeds]


@pytest.mark.parametrize("options", [{}, {"level": "O2"}, {"dtype": "float32"}], ids=str)
def test_the_plan_holds_under_apply_policy_and_its_filters_pick_the_same_layers(options):
    net, (new,) = Net(), batches(9)
    report = amp.audit(net, batches=batches(0, 1), matmul="nvfp4,int8", **options)
    assert [(x.kind, x.name) for x in report.findings] == [("outlier", "fragile")]

    planned = apply_policy(copy.deepcopy(net), report.policy)
    with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=not options):
        result = planned(new.half() if "level" in options else new)
    assert 0.002 < (result - net(new)).norm() / net(new).norm() < 0.01

    exec(report.plan.code, filters := {})
    for recipe, layer in (("int8", "first"), ("nvfp4", "last")):
        assert [name for name, x in net.named_modules() if filters[f"in_{recipe}"](x, name)] == [
            layer
        ]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_filter_has_torchao_quantise_the_planned_layers(tmp_path, monkeypatch):
    # It is installed apart, since transformers would import it in every other test.
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, "torchao"]
    subprocess.run(install, check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path)
    from torchao import quantization

    net, (new,) = Net(), batches(9)
    report = amp.audit(net, batches=batches(0, 1), matmul="int8", dtype="float32")
    real = copy.deepcopy(net)
    scope = vars(quantization) | {"model": real}
    code = report.plan.code.replace("# quantize_", "quantize_")
    exec(code.replace("Config()", "Config(set_inductor_config=False)"), scope)
    quantised = [name for name, x in real.named_children() if type(x.weight) is not nn.Parameter]
    assert quantised == ["first", "last"]
    with torch.no_grad():
        assert 0.001 < (real(new) - net(new)).norm() / net(new).norm() < 0.01


def test_a_layer_that_is_called_from_two_places_is_one_site():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64)

        def forward(self, x):
            return self.layer(self.layer(x))

    report = amp.audit(Twice(), *batches(0), matmul="nvfp4,int8", rtol=0.03)
    assert report.plan.shares == {"nvfp4": 0, "int8": 1, "float16": 0}


def test_a_simulation_is_not_exported():
    model = apply_policy(nn.Linear(64, 64), amp.Policy("float32", matmul="int8"))
    with pytest.raises(TypeError, match="only simulated"):
        torch.export.export(model, (*batches(0),))


def test_vmap_rounds_each_item():
    x, w = (t.float() for t in tensors((3, 8, 64), (64, 16)))
    model = apply_policy(Product(torch.matmul), amp.Policy("float32", matmul="mxfp4"))
    torch.testing.assert_close(torch.vmap(model, (0, None))(x, w), model(x, w))


def test_gradients_are_planned_too():
    net = Net()
    report = amp.audit(net, batches=batches(0, 1), matmul="int8", grad=True, rtol=0.03)
    chosen = {(x.matmul.place.name, x.part): report.plan.format_of(x) for x in report.plan.products}
    assert chosen["fragile", "forward"] == "float16"
    assert chosen["last", "weight_gradient"] == chosen["last", "input_gradient"] == "int8"
    assert ("first", "input_gradient") not in chosen

    planned, (x,) = apply_policy(copy.deepcopy(net), report.policy), batches(9)
    g = torch.from_numpy(np.random.default_rng(0).standard_normal((96, 64), np.float32))
    with torch.autocast("cpu", torch.float16):
        planned(x).backward(g)
    net(x).backward(g)
    for actual, exact in zip(planned.parameters(), net.parameters(), strict=True):
        assert (actual.grad - exact.grad).norm() < 0.03 * exact.grad.norm()
