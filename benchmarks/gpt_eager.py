"""The GPT's eager loss and gradients, beside HIPS autograd. Run: python -m benchmarks.gpt_eager"""

import functools
import types

import autograd
import autograd.numpy as anp
import gpt
import numpy as np
from threadpoolctl import threadpool_info
from train_gpt import FORMATS, activation_bytes

import amp
from benchmarks.timing import Contender, compare, machine


def for_autograd() -> types.ModuleType:
    """The same source on autograd's NumPy, with indexing for the one function that it lacks."""
    module = types.ModuleType("gpt_for_autograd")
    with open(gpt.__file__, encoding="utf-8") as source:
        exec(source.read(), vars(module))

    def take_along_axis(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
        return x[(*np.indices(indices.shape, sparse=True)[:-1], indices)]

    vars(module)["np"] = types.SimpleNamespace(**vars(anp) | {"take_along_axis": take_along_axis})
    return module


def main() -> None:
    rng = np.random.default_rng(0)
    params = gpt.init(rng)
    batch = rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME))
    peer = functools.partial(autograd.value_and_grad(for_autograd().loss), params, *batch)
    assert peer()[0].dtype == np.float32

    contenders: dict[str, Contender] = {"autograd": peer}
    memory = {}
    for dtype in FORMATS:
        working = amp.MixedPrecision(amp.optim.SGD(0), params, dtype=dtype).params
        loss = amp.autocast(dtype)(gpt.loss)
        contenders[dtype] = functools.partial(amp.value_and_grad(loss), working, *batch)
        contenders[dtype]()
        memory[dtype] = activation_bytes(loss, working, *batch)
    times = compare(contenders, burst=0.5, pause=0.15)

    kernels = {pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas"}
    print(f"{machine('autograd')}, BLAS kernels {', '.join(map(str, kernels))}")
    print(f"{'':18}{'ms':>6}{'speed-up':>10}{'MiB':>7}{'of float32':>12}")
    print(f"{'autograd float32':18}{times['autograd'] * 1e3:6.0f}")
    for dtype in FORMATS:
        speed = f"{times[dtype] * 1e3:6.0f}{times['autograd'] / times[dtype]:10.2f}"
        kept = f"{memory[dtype] / 2**20:7.1f}{memory[dtype] / memory['float32']:12.2f}"
        print(f"{'amp ' + dtype:18}{speed}{kept}")
    print("Targets for 16 bits: a speed-up of 2.5, and 0.70 of float32's activations.")


if __name__ == "__main__":
    main()
