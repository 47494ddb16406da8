"""Convolutions, forward and backward, beside PyTorch. Run: python -m benchmarks.convolutions"""

import functools
import tracemalloc

import numpy as np
import torch

import amp
from benchmarks.timing import Contender, compare, machine

# Input shape, output channels, kernel and stride, from ResNet-18, ResNet-50 and R3D-18.
CASES = [
    ((16, 3, 224, 224), 64, 7, 2),
    ((16, 64, 56, 56), 64, 3, 1),
    ((16, 64, 56, 56), 128, 3, 2),
    ((16, 128, 28, 28), 128, 3, 1),
    ((16, 256, 14, 14), 256, 3, 1),
    ((16, 512, 7, 7), 512, 3, 1),
    ((16, 256, 56, 56), 64, 1, 1),
    ((16, 256, 14, 14), 1024, 1, 1),
    ((2, 64, 8, 56, 56), 64, 3, 1),
    ((2, 64, 8, 56, 56), 128, 3, 2),
    ((2, 256, 4, 14, 14), 256, 3, 1),
]


def ours(arrays: list[np.ndarray], **options: int) -> Contender:
    x, w, g = arrays
    conv = getattr(amp.ops, f"conv{x.ndim - 2}d")

    @amp.custom_vjp
    def consume(y: np.ndarray) -> float:
        """A loss that costs nothing and sends `g` back."""
        return 0.0

    consume.defvjp(lambda y: (0.0, None), lambda _, seed: (g,))
    return functools.partial(amp.grad(lambda x, w: consume(conv(x, w, **options)), (0, 1)), x, w)


def pytorch(arrays: list[np.ndarray], layout: torch.memory_format, **options: int) -> Contender:
    x, w, g = (torch.from_numpy(a).contiguous(memory_format=layout) for a in arrays)
    conv = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    inputs = (x.requires_grad_(), w.requires_grad_())
    return lambda: torch.autograd.grad(conv(*inputs, **options), inputs, g)


def peak_bytes(contender: Contender) -> int:
    tracemalloc.start()
    contender()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    print(machine("torch"))
    print("PyTorch runs in float32, in the faster of its two layouts. The target ratio is 2.")
    print(f"{'ms':38}torch  float32 ratio  float16 bfloat16  peak MiB")
    rng = np.random.default_rng(0)
    for shape, channels, kernel, stride in CASES:
        rank, options = len(shape) - 2, {"stride": stride, "padding": kernel // 2}
        result = (shape[0], channels, *(-(-n // stride) for n in shape[2:]))
        shapes = (shape, (channels, shape[1], *[kernel] * rank), result)
        arrays = [rng.standard_normal(s, np.float32) for s in shapes]
        last = torch.channels_last if rank == 2 else torch.channels_last_3d
        contenders = {
            str(m): pytorch(arrays, m, **options) for m in (torch.contiguous_format, last)
        }
        for dtype in ("float32", "float16", "bfloat16"):
            contenders[dtype] = ours([a.astype(dtype) for a in arrays], **options)
        *peer, single, half, brain = (t * 1e3 for t in compare(contenders, rounds=5).values())
        name = f"{'x'.join(map(str, shape))} to {channels}, k{kernel} s{stride}"
        times = f"{min(peer):7.1f}{single:9.1f}{single / min(peer):6.2f}{half:9.1f}{brain:9.1f}"
        print(f"{name:36}{times}{peak_bytes(contenders['float32']) / 2**20:10.0f}")


if __name__ == "__main__":
    main()
