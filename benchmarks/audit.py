"""What an audit costs, in float32 runs of the same model. Run: python -m benchmarks.audit"""

import functools
import runpy
import timeit
import tracemalloc
from pathlib import Path
from typing import Any

import gpt
import numpy as np

import amp
from benchmarks.timing import compare, machine

PLANTED = runpy.run_path(str(Path(__file__).parent.parent / "tests/auditor/planted_gpt.py"))["loss"]


def main() -> None:
    print(machine())
    print("Targets: an audit at most 6 runs, a search at most 40, and linear growth with depth.")
    print(f"{'':36}run ms  audit ms  in runs  runs made  peak MiB")
    cases = [("healthy", gpt.loss, False, 1), ("healthy", gpt.loss, True, 1)]
    cases += [("three faults", PLANTED, True, 1), ("healthy", gpt.loss, True, 10)]
    cases += [("three faults", PLANTED, True, 10)]
    for name, model, grad, depth in cases:
        rng = np.random.default_rng(0)
        params = gpt.init(rng)
        params["blocks"] = [block for _ in range(depth) for block in gpt.init(rng)["blocks"]]
        args: tuple[Any, ...] = (params, *rng.integers(gpt.VOCAB, size=(2, gpt.BATCH, gpt.TIME)))
        baseline = amp.autocast("float32")(model)
        plain = functools.partial(amp.grad(baseline) if grad else baseline, *args)
        audit = functools.partial(amp.audit, model, *args, grad=grad)

        if depth == 1:
            run, whole = compare({"run": plain, "audit": audit}, rounds=5).values()
        else:
            run, whole = compare({"run": plain}, rounds=3)["run"], timeit.timeit(audit, number=1)
        tracemalloc.start()
        runs = audit().runs
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        label = f"{name}, {len(params['blocks'])} layers" + ", grad" * grad
        print(
            f"{label:34}{run * 1e3:8.0f}{whole * 1e3:10.0f}{whole / run:9.1f}{runs:11}{peak:10.0f}"
        )


if __name__ == "__main__":
    main()
