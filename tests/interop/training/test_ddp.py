"""Two real ranks of DistributedDataParallel, which run all the cases in one job."""

import contextlib
import itertools

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import amp
from amp.interop.torch import wrap_optimizer
from tests.interop.training.ranks import on_two_ranks

HALF, BF16 = torch.float16, torch.bfloat16
MICRO_BATCHES = 512
SYNCS = {"each": 1, "some": 8, "last": MICRO_BATCHES}
OPTIONS = {
    "default": {},
    "views": {"gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
    "reentrant": {},
}
BACKWARDS = {"scaled": (HALF, False), "unscaled": (BF16, False), "plain": (BF16, True)}
SUMS = list(itertools.product(SYNCS, OPTIONS, BACKWARDS))
SAMPLE = SUMS[3::7]
"""These few take each value of each setting."""


class Pair(nn.Module):
    """Has the gradient `g` in `a` and, if that is used, in `b`."""

    def __init__(self, dtype, is_reentrant=False):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.zeros(2, dtype=dtype)) for _ in "ab")
        self.is_reentrant = is_reentrant

    def forward(self, g, uses_b=True):
        first = self.a.float().sum() * g
        if self.is_reentrant:
            return checkpoint(lambda x: x + self.b.float().sum() * g, first, use_reentrant=True)
        return first + self.b.float().sum() * g if uses_b else first


def accumulate(rank, sync, option, backward):
    dtype, is_plain = BACKWARDS[backward]
    model = DistributedDataParallel(Pair(dtype, option == "reentrant"), **OPTIONS[option])
    opt = wrap_optimizer(
        optim.SGD(model.parameters()), scaler=amp.LossScaler(64) if dtype == HALF else None
    )
    for i in range(MICRO_BATCHES):
        with model.no_sync() if (i + 1) % SYNCS[sync] else contextlib.nullcontext():
            loss = model((1 + 2 * rank) / MICRO_BATCHES, uses_b=option != "unused" or rank == 0)
            loss.backward() if is_plain else opt.backward(loss)
    opt.unscale()
    return [p.grad[0].item() for p in model.parameters()]


def nan_loss(rank, dtype, has_closure, log):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(8, 4).to(dtype))
    scaler = amp.LossScaler(64) if dtype == HALF else None
    opt = wrap_optimizer(optim.SGD(model.parameters()), scaler=scaler, monitor=amp.Monitor(log))
    history = []
    for step in range(3):
        # With every label ignored the loss is NaN, and its gradients are zeros.
        labels = torch.full((4,), -100 if (rank, step) == (1, 1) else rank)

        def closure(labels=labels):
            opt.zero_grad()
            logits = model(torch.ones(4, 8, dtype=dtype)).float()
            opt.backward(nn.functional.cross_entropy(logits, labels))

        opt.step(closure if has_closure else closure())
        history.append((opt.skipped, opt.scale, opt.state_dict()["amp"]["masters"][0].tolist()))
    return history


def alone(rank):
    """Only one rank trains, so a collective of amp's own would hang."""
    w = nn.Parameter(torch.zeros(1, dtype=BF16))
    opt = wrap_optimizer(optim.SGD([w], lr=1))
    for _ in range(MICRO_BATCHES * rank):
        (w.float().sum() / MICRO_BATCHES).backward()
    opt.step()
    return w.item()


def after_a_failed_backward():
    w = nn.Parameter(torch.zeros(1, dtype=BF16))
    opt, x = wrap_optimizer(optim.SGD([w], lr=1)), torch.ones(1, requires_grad=True)
    early = x * 2
    early.register_hook(lambda g: 1 / 0)
    w.sum().backward()
    with contextlib.suppress(ZeroDivisionError):
        (early * w).sum().backward()
    w.grad = None
    (3 * w).sum().backward()
    opt.step()
    return w.item()


def cases(rank, folder):
    results = {case: accumulate(rank, *case) for case in SAMPLE}
    for i, (dtype, closure) in enumerate(itertools.product([HALF, BF16], [False, True])):
        results[str(dtype), closure] = nan_loss(rank, dtype, closure, folder / f"{i}.jsonl")
    lines = (folder / "0.jsonl").read_text().count('"kind": "step"')
    return results | {"alone": alone(rank), "failed": after_a_failed_backward(), "lines": lines}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_two_ranks(cases, tmp_path_factory.mktemp("ddp"))


def all_sums(rank, folder):
    return {case: accumulate(rank, *case) for case in SUMS}


def assert_adds_up(results, case):
    first, second = (each[case] for each in results)
    assert first == second, case
    assert first == pytest.approx([2, 0.5 if case[1] == "unused" else 2], rel=2**-7), case


@pytest.mark.parametrize("case", SAMPLE, ids="-".join)
def test_micro_batches_add_up_to_the_mean_over_ranks(results, case):
    assert_adds_up(results, case)


@pytest.mark.slow
def test_they_do_so_under_every_mix_of_settings(tmp_path):
    results = on_two_ranks(all_sums, tmp_path)
    for case in SUMS:
        assert_adds_up(results, case)


@pytest.mark.parametrize("has_closure", [False, True])
@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
def test_one_ranks_nan_loss_makes_all_skip(results, dtype, has_closure):
    first, second = (each[str(dtype), has_closure] for each in results)
    assert first == second
    skips, scales, weights = zip(*first, strict=True)
    assert skips == (False, True, False)
    assert scales == ((64, 32, 32) if dtype == HALF else (1, 1, 1))
    assert weights[0] == weights[1] != weights[2]


def test_a_rank_may_train_alone(results):
    assert [each["alone"] for each in results] == [0, -1]


def test_a_backward_that_raises_leaves_nothing_hidden(results):
    assert results[0]["failed"] == -3


def test_only_the_first_rank_writes_the_log(results):
    assert results[0]["lines"] == 3
