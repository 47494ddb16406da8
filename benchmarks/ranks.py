"""The GPT's throughput on two ranks, beside one. Run: python -m benchmarks.ranks

It starts `mpiexec` itself. Every rank has one thread, and as many rows as the one alone has.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import gpt
import numpy as np

import amp
from benchmarks.timing import Contender, compare, machine

RANKS, MICRO_BATCHES, ROUNDS = 2, 8, 11
DTYPES = ("float16", "bfloat16")
TARGET = 1.7


def stage(params: dict, x: Any, tokens: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Half of `gpt.loss`. The output layer has its own copy of the embedding."""
    is_first = x is None
    if is_first:
        x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        x = x + gpt.attention(gpt.layer_norm(x, **block["norm1"]), block["qkv"], block["out"])
        x = x + gpt.gelu(gpt.layer_norm(x, **block["norm2"]) @ block["up"]) @ block["down"]
    if is_first:
        return x
    logits = gpt.layer_norm(x, **params["norm"]) @ params["tokens"].T
    logits = logits - logits.max(axis=-1, keepdims=True)
    picked = np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    return np.mean(np.log(np.exp(logits).sum(axis=-1)) - picked)


def contenders(dtype: str, comm: Any) -> dict[str, Contender]:
    rng = np.random.default_rng(0)
    params, loss = gpt.init(rng), amp.compile(amp.autocast(dtype)(gpt.loss))
    whole = rng.integers(gpt.VOCAB, size=(2, RANKS * gpt.BATCH, gpt.TIME))
    own = np.split(whole, RANKS, axis=1)[comm.rank]
    half = params | {"blocks": params["blocks"][comm.rank * gpt.LAYERS // 2 :][: gpt.LAYERS // 2]}
    compiled = amp.compile(amp.autocast(dtype)(stage))
    pipeline = amp.distributed.Pipeline(compiled, comm, micro_batches=MICRO_BATCHES)

    def stepping(tree: dict, fn: Any, batch: np.ndarray, **options: Any) -> Contender:
        opt = amp.MixedPrecision(amp.optim.AdamW(3e-4), tree, dtype=dtype, clip_norm=1, **options)

        def step() -> None:
            assert opt.minimize(fn, *batch).applied

        return step

    alone = stepping(params, loss, own)
    return {
        "one rank": alone if comm.rank == 0 else lambda: None,
        "data parallel": stepping(params, loss, own, comm=comm),
        "sharded": stepping(params, loss, own, comm=comm, shard=True),
        "two that share nothing": lambda: (alone(), comm.Barrier()),
        "pipeline": stepping(half, pipeline, whole),
    }


def on_each_rank() -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    show = functools.partial(print, flush=True) if comm.rank == 0 else lambda _: None
    show(machine("mpi4py"))
    show(f"{'':34}{'ms':>7}{'tokens/s':>10}{'speed-up':>10}")
    for dtype in DTYPES:
        # With no burst a turn is two calls, however fast the rank is.
        times = compare(contenders(dtype, comm), rounds=ROUNDS, burst=0, pause=0)
        one = gpt.BATCH * gpt.TIME / times["one rank"]
        for name, seconds in times.items():
            rate = (1 if name == "one rank" else RANKS) * gpt.BATCH * gpt.TIME / seconds
            show(f"{dtype:10}{name:24}{seconds * 1e3:7.1f}{rate:10.0f}{rate / one:10.2f}")
    show(f"Target for data parallel and sharded: {TARGET}.")


def main() -> None:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [str(mpiexec), "-n", str(RANKS), sys.executable, "-m", "benchmarks.ranks", "rank"]
    settings = {"AMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "UCX_TLS": "self,sm"}
    sys.exit(subprocess.run(command, env=os.environ | settings, timeout=900).returncode)


if __name__ == "__main__":
    on_each_rank() if sys.argv[1:] == ["rank"] else main()
