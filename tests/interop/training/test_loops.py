"""The recipe for Accelerate in docs/trainers.md, and a plain loop on two ranks of DDP."""

import contextlib

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training import task
from tests.interop.training.ranks import on_two_ranks

formats = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def parts(dtype, steps):
    """Return a model, its optimizer and its schedule. In float32 amp has no part in them."""
    model = task.transformer().to(dtype)
    optimizer, schedule = task.adamw(model.parameters(), steps)
    if dtype == torch.float32:
        optimizer.backward, optimizer.unscale, optimizer.skipped = torch.Tensor.backward, int, False
        return model, optimizer, schedule
    scaler = amp.LossScaler(2**19, incr_every_n_steps=5) if dtype == torch.float16 else None
    return model, wrap_optimizer(optimizer, scaler=scaler), schedule


def accelerated(dtype, steps, start, stop, folder):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=task.ACCUMULATE)
    model, opt, schedule = parts(dtype, steps)
    model, optimizer, schedule = accelerator.prepare(model, opt, schedule)
    if start:
        accelerator.load_state(folder)
    for batch in accelerator.prepare(task.loader(task.examples(stop)[len(task.examples(start)) :])):
        with accelerator.accumulate(model):
            opt.backward(model(**batch).loss / accelerator.gradient_accumulation_steps)
            if accelerator.sync_gradients:
                opt.unscale()
                accelerator.clip_grad_norm_(model.parameters(), task.CLIP)
            optimizer.step()
            if not opt.skipped:
                schedule.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    return model, opt


def resumed_and_whole(train, dtype, steps, folder):
    train(dtype, steps, 0, steps // 2, folder)
    runs = [train(dtype, steps, start, steps, folder) for start in (steps // 2, 0)]
    task.assert_same_state(*(opt.state_dict() for _, opt in runs))
    return runs[1][0]


@formats
def test_accelerate_resumes_bit_for_bit(dtype, tmp_path):
    assert resumed_and_whole(accelerated, dtype, 12, tmp_path).dtype == dtype


@pytest.mark.slow
@formats
def test_accelerate_ends_within_a_percent_of_float32(dtype, tmp_path):
    expected = task.held_out_loss(accelerated(torch.float32, 300, 0, 300, tmp_path)[0])
    assert expected < 2.6
    found = task.held_out_loss(resumed_and_whole(accelerated, dtype, 300, tmp_path))
    assert found == pytest.approx(expected, rel=0.01)


def in_ddp(dtype, steps, start, stop, folder):
    rank = torch.distributed.get_rank()
    model, opt, schedule = held = parts(dtype, steps)
    for part, state in zip(held, torch.load(folder / f"state{rank}"), strict=True) if start else ():
        part.load_state_dict(state)
    replica = DistributedDataParallel(model)
    rows = task.examples(stop, 2)[len(task.examples(start, 2)) :]
    for i, batch in enumerate(task.loader(rows[rank::2]), 1):
        with replica.no_sync() if i % task.ACCUMULATE else contextlib.nullcontext():
            opt.backward(replica(**batch).loss / task.ACCUMULATE)
        if i % task.ACCUMULATE == 0:
            opt.unscale()
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.CLIP)
            opt.step()
            if not opt.skipped:
                schedule.step()
            model.zero_grad()
    torch.save([part.state_dict() for part in held], folder / f"state{rank}")
    return model, opt


def losses_in_ddp(rank, folder):
    models = [in_ddp(torch.float32, 300, 0, 300, folder)[0]]
    models += [resumed_and_whole(in_ddp, x, 300, folder) for x in (torch.float16, torch.bfloat16)]
    return [task.held_out_loss(model) for model in models]


@pytest.mark.slow
def test_two_ranks_end_within_a_percent_of_float32_and_resume_bit_for_bit(tmp_path):
    first, second = on_two_ranks(losses_in_ddp, tmp_path)
    assert first == second
    assert first[0] < 2.6
    assert first == pytest.approx([first[0]] * 3, rel=0.01)
