import peft
import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import amp
from amp.interop.transformers import MasterWeightsMixin
from amp.optim.monitor import log
from tests.interop.training import task
from tests.interop.training.ranks import on_two_ranks

formats = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


class MasterTrainer(MasterWeightsMixin, Trainer):
    pass


class Stop(TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


def trainer(dtype, steps, folder, arguments=(), model=None, **options):
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": task.BATCH,
        "gradient_accumulation_steps": task.ACCUMULATE,
        "learning_rate": task.RATE,
        "lr_scheduler_type": "cosine",
        "max_grad_norm": task.CLIP,
        "save_steps": max(steps // 2, 1),
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = TrainingArguments(folder, **settings | dict(arguments))
    kind = Trainer if dtype == torch.float32 else MasterTrainer
    model = model or task.transformer().to(dtype)
    return kind(model, args, train_dataset=task.examples(steps, args.world_size), **options)


def trained(*args, resume=None, **options):
    (result := trainer(*args, **options)).train(resume)
    return result


def logged(fitted, key):
    return [row[key] for row in fitted.state.log_history if key in row]


@formats
def test_clipping_sees_unscaled_gradients_and_acts(dtype, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    start = task.transformer().to(dtype)
    low = trained(dtype, 1, tmp_path, settings)
    wide = trained(torch.float32, 1, tmp_path, settings)
    assert logged(low, "grad_norm") == pytest.approx(logged(wide, "grad_norm"), rel=0.01)
    assert logged(wide, "grad_norm")[0] > 1.5 * task.CLIP
    names = {p: name for name, p in low.model.named_parameters()}
    moves = [
        p.detach() - start.get_parameter(names[p])
        for group in low.optimizer.param_groups
        for p in group["params"]
    ]
    assert torch.nn.utils.get_total_norm(moves).item() == pytest.approx(0.1 * task.CLIP, rel=1e-3)


def test_a_skipped_step_holds_the_schedule_back_and_is_logged(tmp_path):
    monitor = amp.Monitor(tmp_path / "run.jsonl")
    fitted = trained(torch.float16, 10, tmp_path, scaler=amp.LossScaler(2**22), monitor=monitor)
    run = log.read(monitor.path)
    applied = sum(not step.skipped for step in run.steps)
    assert 0 < fitted.lr_scheduler.last_epoch == applied < len(run.steps) == 10
    assert run.steps[-1].loss == pytest.approx(logged(fitted, "loss")[-1], rel=1e-3)
    assert "lm_head.weight" in run.samples[0].parameters


def test_an_optimizer_that_was_passed_in_is_wrapped_once(tmp_path):
    model = task.transformer().bfloat16()
    pair = task.adamw(model.parameters(), 4)
    fitted = trained(torch.bfloat16, 2, tmp_path, model=model, optimizers=pair)
    fitted.train()
    assert {x["exp_avg"].dtype for x in pair[0].state.values()} == {torch.float32}
    assert pair[1].last_epoch == 4


@pytest.mark.parametrize(
    ("dtype", "flag"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16"), (None, "bf16")]
)
def test_the_trainers_own_flags_may_be_set(dtype, flag, tmp_path):
    fitted = trained(dtype, 6, tmp_path, {flag: True}, model=None if dtype else task.transformer())
    expected = logged(trained(torch.float32, 6, tmp_path), "loss")
    assert logged(fitted, "loss") == pytest.approx(expected, rel=0.01)


def test_float32_adapters_on_a_float16_model_get_a_loss_scale(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(task.transformer().half(), config)
    wrapper = trained(torch.float16, 2, tmp_path, model=model).optimizer.optimizer
    assert {p.dtype for p in wrapper.param_groups[0]["params"]} == {torch.float32}
    assert wrapper.scale > 1


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match=r"class Late\(MasterWeightsMixin, Trainer\)"):

        class Late(Trainer, MasterWeightsMixin):
            pass


def resumed_and_whole(dtype, steps, folder):
    def run(name, **options):
        scaler = amp.LossScaler(2**19, incr_every_n_steps=5) if dtype == torch.float16 else None
        return trained(dtype, steps, folder / name, scaler=scaler, **options)

    run("stopped", callbacks=[Stop()])
    runs = run("stopped", resume=True), run("whole")
    task.assert_same_state(*(fitted.optimizer.state_dict() for fitted in runs))
    return runs[1].model


@formats
def test_a_resumed_run_is_the_same_bit_for_bit(dtype, tmp_path):
    assert resumed_and_whole(dtype, 12, tmp_path).dtype == dtype


@pytest.mark.slow
@formats
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "schedule_free_adamw"])
def test_a_transformer_ends_within_a_percent_of_float32(dtype, optim, tmp_path):
    def loss(dtype):
        fitted = trained(dtype, 300, tmp_path, {"optim": optim})
        return fitted.evaluate(task.examples(330)[-240:])["eval_loss"]

    expected = loss(torch.float32)
    assert expected < 2.6
    assert loss(dtype) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
@formats
def test_a_long_run_resumes_bit_for_bit(dtype, tmp_path):
    assert task.held_out_loss(resumed_and_whole(dtype, 300, tmp_path)) < 2.6


def under_ddp(rank, folder):
    import os

    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    losses = {}
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        fitted = trained(dtype, 200, folder, {"ddp_backend": "gloo", "logging_steps": 1000})
        assert isinstance(fitted.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        losses[str(dtype)] = task.held_out_loss(fitted.model)
    return losses


@pytest.mark.slow
def test_two_ranks_end_within_a_percent_of_float32(tmp_path):
    first, second = on_two_ranks(under_ddp, tmp_path)
    assert first == second
    assert first == pytest.approx(dict.fromkeys(first, first["torch.float32"]), rel=0.01)
