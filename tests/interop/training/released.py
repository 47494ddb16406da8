"""A run whose state dict, half-way through, release 0.1 saved as tests/data/state_dict_v1.json.

python -m tests.interop.training.released  # prints the sample, with that release installed
"""

import json

import torch

import amp
from amp.interop.torch import wrap_optimizer

STEPS = 12


def start():
    weights = [torch.nn.Parameter(torch.ones(3, dtype=x)) for x in (torch.float16, torch.float32)]
    scaler = amp.LossScaler(2**14, incr_every_n_steps=2)
    return weights, wrap_optimizer(torch.optim.SGD(weights, 2**-12, momentum=0.5), scaler=scaler)


def train(weights, opt, steps):
    """Every number is exact in float32, so the run is the same on any processor."""
    for step in steps:
        opt.zero_grad()
        opt.backward(sum((w.float() * torch.tensor([1, -0.5, step % 3])).sum() for w in weights))
        opt.step()


def snapshot(weights, opt):
    return json.loads(json.dumps([weights, opt.state_dict()], default=torch.Tensor.tolist))


if __name__ == "__main__":
    run, snapshots = start(), []
    for steps in (range(STEPS // 2), range(STEPS // 2, STEPS)):
        train(*run, steps)
        snapshots.append(snapshot(*run))
    print(json.dumps(snapshots))
