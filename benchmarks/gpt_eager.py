"""The GPT's eager loss and gradients, beside HIPS autograd. Run: python -m benchmarks.gpt_eager"""

import functools
import inspect
import types

import autograd
import gpt
import numpy as np
from threadpoolctl import threadpool_info
from train_gpt import FORMATS, activation_bytes

import amp
from benchmarks.timing import Contender, compare, machine


def for_autograd() -> types.ModuleType:
    """The same source on autograd's NumPy, with the two spellings that it lacks replaced."""
    source = inspect.getsource(gpt).replace("import numpy as np", "import autograd.numpy as np")
    source = source.replace("transpose(0, 2, 1, 3)", "transpose((0, 2, 1, 3))")
    source = source.replace(
        "np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]",
        "logits[(*np.indices(targets.shape, sparse=True), targets)]",
    )
    module = types.ModuleType("gpt_for_autograd")
    exec(source, vars(module))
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
