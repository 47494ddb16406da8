"""One contender, in a process of its own. Each line that it reads asks for a burst of steps."""

import json
import resource
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable

import amp
from benchmarks.models.in_numpy import Workload, workload
from benchmarks.timing import time_calls


def _step(contender: str, name: str, given: Workload, dtype: str) -> Callable[[], float]:
    model = name.split()[-1]
    if contender.startswith("amp"):
        function = amp.value_and_grad(amp.autocast(dtype)(given.loss))
        function = amp.compile(function) if contender == "amp.compile" else function
        return lambda: float(function(given.params, *given.batch)[0])
    if contender == "jax.jit":
        from benchmarks.models import in_jax

        return in_jax.step(model, given, dtype)
    from benchmarks.models import in_torch

    return in_torch.step(model, given, dtype, compiled=contender == "torch.compile")


def _kept_bytes(contender: str, given: Workload, dtype: str) -> int:
    """What lives between the two passes, with the 16-bit copies of the float32 weights."""
    loss = amp.autocast(dtype)(given.loss)
    loss = amp.compile(loss) if contender == "amp.compile" else loss
    amp.vjp(loss, given.params, *given.batch)
    tracemalloc.start()
    _, pullback = amp.vjp(loss, given.params, *given.batch)
    return tracemalloc.get_traced_memory()[0] if pullback else 0


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def main(contender: str, name: str, dtype: str) -> None:
    given = workload(name)
    step = _step(contender, name, given, dtype)
    before, start = _peak_bytes(), time.perf_counter()
    loss = step()
    print(
        json.dumps({"first": time.perf_counter() - start, "loss": loss, "idle": before}), flush=True
    )
    for line in sys.stdin:
        seconds = time_calls(step, float(line))
        print(statistics.median(seconds[1:] or seconds), flush=True)  # the first wakes its threads
    peak = _peak_bytes()
    is_measured = contender.startswith("amp") and "gpt" in name
    print(json.dumps({"peak": peak, "kept": is_measured and _kept_bytes(contender, given, dtype)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
