import math

import lightning
import pytest
import schedulefree
import torch
from torch import nn

import amp
from amp.interop.lightning import MasterWeights
from amp.interop.torch import wrap_optimizer
from amp.optim.monitor import log
from tests.interop.training import task
from tests.interop.training.ranks import on_two_ranks

formats = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec:FutureWarning",
    "ignore:You're resuming from a checkpoint that ended",
)


def trainer(plugin, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    settings = quiet | {"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False}
    return lightning.Trainer(plugins=plugin and [plugin], **settings | options)


class Linear(lightning.LightningModule):
    """The batch is the gradient, so that a 16-bit run can equal the float32 one."""

    def __init__(self, make=lambda params: torch.optim.SGD(params, lr=0.1)):
        super().__init__()
        self.w, self.make, self.calls = nn.Parameter(torch.tensor([1.001, -2.003])), make, 0

    def training_step(self, batch):
        self.calls += 1
        return None if batch.isinf().any() else (self.w * batch).sum()

    def configure_optimizers(self):
        self.own = self.make(self.parameters())
        return self.own


GRADIENTS = torch.tensor([[3.0, -4], [1, 0.5], [8, 2], [-1, 1], [0.25, 0.5], [0.5, 0], [2, 2]])


def masters(fitted, index=0):
    return fitted.optimizers[index].param_groups[0]["params"]


@formats
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_and_clipping_are_as_in_float32_from_unrounded_weights(dtype, algorithm):
    options = {"gradient_clip_val": 1, "gradient_clip_algorithm": algorithm}
    plugin = MasterWeights(dtype, scaler=amp.LossScaler(256) if dtype == "float16" else "auto")
    low, wide = (trainer(x, accumulate_grad_batches=2, **options) for x in (plugin, None))
    low.fit(model := Linear(), GRADIENTS), wide.fit(Linear(), GRADIENTS)
    torch.testing.assert_close(masters(low), masters(wide), rtol=1e-6, atol=0)
    assert model.w.dtype == model.dtype == getattr(torch, dtype)


def test_the_wrapper_alone_serves_under_true_bfloat16():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1}
    low, wide = trainer(None, precision="bf16-true", **options), trainer(None, **options)
    low.fit(Linear(lambda params: wrap_optimizer(torch.optim.SGD(params, lr=0.1))), GRADIENTS)
    wide.fit(Linear().bfloat16().float(), GRADIENTS)
    torch.testing.assert_close(masters(low), masters(wide), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_an_overflow_or_a_bad_batch_is_skipped_and_not_repeated(tmp_path):
    batches = torch.tensor([[1024, 0], [math.nan, 0], [math.inf, 0], [10, 0]])
    monitor = amp.Monitor(tmp_path / "run.jsonl", every=1)
    fitted = trainer(MasterWeights("float16", scaler=amp.LossScaler(256), monitor=monitor))
    fitted.fit(model := Linear(), batches)
    assert (model.calls, fitted.optimizers[0].scale) == (4, 64)
    assert masters(fitted)[0].tolist() == pytest.approx([0.001, -2.003], abs=1e-6)
    run = log.read(monitor.path)
    assert [(x.skipped, x.nonfinite) for x in run.steps] == [(True, ["w"])] * 2 + [(False, [])] * 2


def test_validating_first_and_replacing_the_optimizer_keep_the_masters():
    class Restart(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 3:
                trainer.strategy.setup_optimizers(trainer)

    def fitted(plugin):
        model, result = Linear(), trainer(plugin, callbacks=[Restart()], gradient_clip_val=1)
        model.validation_step = lambda batch: None
        result.validate(model, GRADIENTS, verbose=False)
        result.fit(model, GRADIENTS)
        return masters(result)

    plugin = MasterWeights("float16", scaler=amp.LossScaler(256))
    torch.testing.assert_close(fitted(plugin), fitted(None), rtol=1e-6, atol=0)


def test_a_backbone_is_thawed_by_lightnings_callback():
    def fitted(plugin):
        torch.manual_seed(0)
        model = Classifier()
        model.backbone = model.net[0]
        model.configure_optimizers = lambda: torch.optim.SGD(model.net[1:].parameters(), lr=1)
        callback = lightning.pytorch.callbacks.BackboneFinetuning(1, backbone_initial_ratio_lr=1)
        trainer(plugin, callbacks=[callback], max_epochs=3).fit(model, GRADIENTS.repeat(3, 1, 1))
        return model.backbone.weight.float()

    torch.testing.assert_close(fitted(MasterWeights()), fitted(None), rtol=0, atol=5e-3)


def test_an_average_that_would_be_rounded_is_warned_of():
    fitted = trainer(MasterWeights(), callbacks=[lightning.pytorch.callbacks.EMAWeightAveraging()])
    with pytest.raises(RuntimeWarning, match="WeightAveraging passes its average through"):
        fitted.fit(Linear(), GRADIENTS)


class Adversaries(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.full((2,), 2.0))
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * ((self.a + 2 * self.b) * batch).sum())
            self.clip_gradients(optimizer, 2, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.NAdam([self.a], 0.1), torch.optim.SGD([self.b], 0.1)


@formats
def test_manual_optimization_with_two_optimizers_is_as_in_float32(dtype, tmp_path):
    monitor = amp.Monitor(tmp_path / "run.jsonl")
    low = trainer(MasterWeights(dtype, scaler=amp.LossScaler(256), monitor=monitor))
    low.fit(Adversaries(), GRADIENTS), (wide := trainer(None)).fit(Adversaries(), GRADIENTS)
    for i, name in enumerate(["run.jsonl", "run.1.jsonl"]):
        torch.testing.assert_close(masters(low, i), masters(wide, i), rtol=1e-6, atol=0)
        assert len(log.read(tmp_path / name).steps) == len(GRADIENTS)


def test_the_optimizer_that_the_module_kept_swaps_the_models_weights():
    def averaged(plugin):
        def make(params):
            (optimizer := schedulefree.SGDScheduleFree(params, lr=1)).train()
            return optimizer

        trainer(plugin).fit(model := Linear(make), GRADIENTS)
        model.own.eval()
        return model.w.bfloat16()

    assert torch.equal(averaged(MasterWeights()), averaged(None))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))

    def training_step(self, batch):
        self.logits = self.net(batch)
        return self.logits.float().square().mean() / 16

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(
    ("policy", "stored", "logits"),
    [
        (None, "hfh", "h"),
        (amp.Policy("float16", level="O2", sites=[{"module": "net.2"}]), "hhf", "f"),
        (amp.Policy("float16", sites=[{"module": "net.0"}]), "fff", "h"),
    ],
)
def test_the_policy_decides_what_is_cast(policy, stored, logits):
    dtypes, model = {"h": torch.float16, "f": torch.float32}, Classifier()
    fitted = trainer(MasterWeights("float16", policy=policy))
    fitted.fit(model, GRADIENTS.repeat(3, 1, 1))
    fitted.validate(model, GRADIENTS[None], verbose=False)
    assert [layer.weight.dtype for layer in model.net] == [dtypes[x] for x in stored]
    assert (model.logits.dtype, fitted.optimizers[0].skipped) == (dtypes[logits], False)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="for float32, use no plugin"):
        MasterWeights(torch.float32)
    with pytest.raises(ValueError, match="the policy is for float16, but dtype is bfloat16"):
        MasterWeights(policy=amp.Policy("float16", framework="torch"))
    with pytest.raises(TypeError, match=r"amp\.Monitor\(path\)"):
        MasterWeights(monitor="run.jsonl")


class LanguageModel(lightning.LightningModule):
    def __init__(self, steps):
        super().__init__()
        self.net, self.steps = task.transformer(), steps

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        optimizer, schedule = task.adamw(self.parameters(), self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(dtype, steps, epochs, checkpoint=None, ranks=1, is_restless=False, **options):
    """Train for `epochs` of the two that make up `steps`. A restless scale keeps overflowing."""
    scaler = amp.LossScaler(2**19, incr_every_n_steps=5) if is_restless else "auto"
    plugin = dtype and MasterWeights(dtype, scaler=scaler)
    options |= {"accumulate_grad_batches": task.ACCUMULATE, "gradient_clip_val": task.CLIP}
    fitted, model = trainer(plugin, max_epochs=epochs, **options), LanguageModel(steps)
    fitted.fit(model, task.loader(task.examples(steps // 2, ranks)), ckpt_path=checkpoint)
    return fitted, model.net


def resumed_and_whole(dtype, steps, folder, **options):
    fit(dtype, steps, 1, **options)[0].save_checkpoint(folder / "half.ckpt")
    runs = fit(dtype, steps, 2, folder / "half.ckpt", **options), fit(dtype, steps, 2, **options)
    task.assert_same_state(*(fitted.optimizers[0].state_dict() for fitted, _ in runs))
    return runs[1][1]


@formats
def test_a_resumed_run_is_the_same_bit_for_bit(dtype, tmp_path):
    model = resumed_and_whole(dtype, 12, tmp_path, is_restless=dtype == "float16")
    assert model.dtype == getattr(torch, dtype)


@pytest.mark.slow
@formats
def test_a_transformer_ends_within_a_percent_of_float32(dtype, tmp_path):
    expected = task.held_out_loss(fit(None, 300, 2)[1])
    assert expected < 2.6
    found = task.held_out_loss(resumed_and_whole(dtype, 300, tmp_path))
    assert found == pytest.approx(expected, rel=0.01)


def under_ddp(rank, folder):
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Started(LightningEnvironment):
        creates_processes_externally = True

        def local_rank(self):
            return rank

    def strategy():
        return {"strategy": DDPStrategy(cluster_environment=Started()), "devices": 2, "ranks": 2}

    return {
        dtype: task.held_out_loss(fit(dtype, 200, 2, **strategy())[1])
        for dtype in (None, "float16", "bfloat16")
    }


@pytest.mark.slow
def test_two_ranks_end_within_a_percent_of_float32(tmp_path):
    first, second = on_two_ranks(under_ddp, tmp_path)
    assert first == second
    assert first == pytest.approx(dict.fromkeys(first, first[None]), rel=0.01)
