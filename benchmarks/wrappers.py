"""What the monitor and `wrap_optimizer` add to a step, and the rules beside PyTorch's.

Run: python -m benchmarks.wrappers
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import gpt
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import amp
from amp.interop.torch import wrap_optimizer
from benchmarks.timing import Contender, compare, machine

EVERY = 100
SCALE = 1024


def repeated(step: Contender) -> Contender:
    """Take as many steps as lie between two of the monitor's samples."""
    return lambda: [step() for _ in range(EVERY)]


def print_monitor(name: str, plain: Contender, logged: Contender, whole: Contender) -> None:
    """The monitor's cost is lost in the noise of a whole step, so time it with fixed gradients."""
    seconds = compare({"plain": repeated(plain), "logged": repeated(logged)}, rounds=21)
    cost = (seconds["logged"] - seconds["plain"]) / EVERY
    step = compare({"whole": whole}, burst=0.2)["whole"]
    print(f"{name:32}{cost * 1e3:9.3f}{step * 1e3:9.1f}{cost / step:8.2%}")


def numpy_monitor(log: Path) -> None:
    rng = np.random.default_rng(0)
    params, tokens = gpt.init(rng), rng.integers(256, size=(gpt.BATCH, gpt.TIME))
    loss = amp.compile(amp.autocast("bfloat16")(gpt.loss))
    plain, logged = (
        amp.MixedPrecision(amp.optim.AdamW(), params, dtype="bfloat16", monitor=monitor)
        for monitor in (None, amp.Monitor(log, EVERY))
    )
    grads = amp.grad(loss)(plain.params, tokens, tokens)
    steps = [functools.partial(opt.step, grads) for opt in (plain, logged)]
    whole = functools.partial(plain.minimize, loss, tokens, tokens)
    print_monitor("The demo's GPT, NumPy", steps[0], steps[1], whole)


class Llama:
    """A model of 3.3M parameters in bfloat16, with a batch of 512 tokens."""

    def __init__(self) -> None:
        sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 704}
        config = LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=4, use_cache=False)
        self.model, self.tokens = LlamaForCausalLM(config).bfloat16(), torch.randint(256, (4, 128))

    def loss(self) -> torch.Tensor:
        return self.model(self.tokens, labels=self.tokens).loss

    def wrapped(self, **options: Any) -> Any:
        return wrap_optimizer(torch.optim.AdamW(self.model.parameters(), fused=True), **options)

    def step_of(self, opt: Any) -> Contender:
        def step() -> None:
            opt.zero_grad()
            opt.backward(self.loss())
            opt.step()

        return step

    def step_by_hand(self, has_scaler: bool) -> Contender:
        """Keep masters as a careful user would, with PyTorch's fused and multi-tensor kernels."""
        working = list(self.model.parameters())
        masters = [p.detach().float().requires_grad_() for p in working]
        grads = [torch.zeros_like(p) for p in masters]
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad
        opt = torch.optim.AdamW(masters, fused=True)
        scaler = torch.amp.GradScaler("cpu", SCALE, enabled=has_scaler)

        def step() -> None:
            self.model.zero_grad()
            scaler.scale(self.loss()).backward()
            with torch.no_grad():
                torch._foreach_copy_(grads, [p.grad for p in working])
                scaler.step(opt)
                scaler.update()
                torch._foreach_copy_(working, masters)

        return step


def torch_monitor(log: Path) -> None:
    def fixed_step(**options: Any) -> Contender:
        opt = (llama := Llama()).wrapped(**options)
        weights = list(llama.model.parameters())
        grads = torch.autograd.grad(llama.loss(), weights)

        def step() -> None:
            opt.zero_grad()
            torch.autograd.backward(weights, grads)
            opt.step()

        return step

    plain, logged = fixed_step(), fixed_step(monitor=amp.Monitor(log, EVERY))
    print_monitor("A small Llama, PyTorch", plain, logged, (x := Llama()).step_of(x.wrapped()))


def torch_wrapper() -> None:
    print(f"\n{'A small Llama, whole step':32}{'amp ms':>9}{'hand ms':>9}{'ratio':>8}")
    for has_scaler in (False, True):
        llama, scaler = Llama(), amp.LossScaler(SCALE) if has_scaler else None
        steps = {"amp": llama.step_of(llama.wrapped(scaler=scaler))}
        ours, theirs = compare(
            steps | {"hand": Llama().step_by_hand(has_scaler)}, rounds=21, burst=0.2
        ).values()
        name = "with a loss scale" if has_scaler else "with no loss scale"
        print(f"{name:32}{ours * 1e3:9.1f}{theirs * 1e3:9.1f}{theirs / ours:8.2f}")


def rules() -> None:
    """PyTorch steps float32 weights, and has no 16-bit copy to write."""
    print(f"\n{'14M parameters in 8 matrices':32}{'amp ms':>9}{'torch ms':>9}{'ratio':>8}")
    rng = np.random.default_rng(0)
    shapes = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 2
    params = [rng.standard_normal(shape, np.float32) for shape in shapes]
    grads = [p.astype("bfloat16") for p in params]
    fastest = {"RMSprop": {"foreach": True}, "Adagrad": {"fused": True}, "Muon": {}}
    for name, options in fastest.items():
        opt = amp.MixedPrecision(getattr(amp.optim, name)(), params, dtype="bfloat16")
        twins = [torch.tensor(p, requires_grad=True) for p in params]
        for twin in twins:
            twin.grad = twin.detach().clone()
        theirs = getattr(torch.optim, name)(twins, **options)
        mine, other = compare(
            {"amp": functools.partial(opt.step, grads), "torch": theirs.step}
        ).values()
        print(f"{name:32}{mine * 1e3:9.1f}{other * 1e3:9.1f}{other / mine:8.2f}")


def main() -> None:
    print(machine("torch"))
    print(f"{'The monitor, for each step':32}{'cost ms':>9}{'step ms':>9}{'share':>8}")
    with tempfile.TemporaryDirectory() as folder:
        numpy_monitor(Path(folder, "numpy.jsonl"))
        torch_monitor(Path(folder, "torch.jsonl"))
    torch_wrapper()
    rules()


if __name__ == "__main__":
    main()
