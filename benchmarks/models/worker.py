"""One contender, in a process of its own. Each line that it reads asks for a burst of steps."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable

from benchmarks.models.in_numpy import Workload, workload
from benchmarks.timing import time_calls


def step_of(contender: str, given: Workload, dtype: str) -> Callable[[], float]:
    """Return a function that computes the loss and its gradients. It imports one framework."""
    if contender == "amp.compile":
        import amp

        function = amp.compile(amp.value_and_grad(amp.autocast(dtype)(given.loss)))
        return lambda: float(function(given.params, *given.batch)[0])
    if contender == "jax.jit":
        from benchmarks.models import in_jax

        return in_jax.step(given, dtype)
    from benchmarks.models import in_torch

    return in_torch.step(given, dtype, compiled=contender == "torch.compile")


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main(contender: str, model: str, dtype: str) -> None:
    step = step_of(contender, workload(model), dtype)
    serve(step, step)


def serve(first: Callable[[], float], step: Callable[[], object]) -> None:
    """Report the loss that `first` returns, and then time `step` whenever `race` asks."""
    start = time.perf_counter()
    loss = first()
    print(json.dumps({"first": time.perf_counter() - start, "loss": loss}), flush=True)
    for line in sys.stdin:
        seconds = time_calls(step, float(line))
        print(statistics.median(seconds[1:] or seconds), flush=True)  # the first wakes its threads
    print(peak_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
