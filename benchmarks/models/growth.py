"""Print the memory of the long GPT at the time given as an argument, as one row of a table."""

import sys
import tracemalloc

from benchmarks.models.in_numpy import workload
from benchmarks.models.worker import peak_bytes, step_of

HEADER = f"{'time':>6}{'buffers':>9}{'KiB a token':>13}{'recording':>11}{'mask':>7}{'process':>9}"


def main(time: int) -> None:
    """The buffers are all that a step allocates. The recording is what stays between steps."""
    step = step_of("amp.compile", workload(str(time)), "bfloat16")
    tracemalloc.start()
    step()
    tracemalloc.reset_peak()
    step()
    held, most = (size / 2**20 for size in tracemalloc.get_traced_memory())
    buffers, mask, process = most - held, 4 * time**2 / 2**20, peak_bytes() / 2**20
    print(
        f"{time:6}{buffers:9.0f}{1024 * buffers / time:13.1f}{held:11.0f}{mask:7.0f}{process:9.0f}"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
