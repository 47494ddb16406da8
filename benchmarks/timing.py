"""Times contenders side by side, so that a noisy machine treats them all alike."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path

Contender = Callable[[], object]


def compare(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = 9,
    burst: float = 0.02,
    pause: float = 0.02,
) -> dict[str, float]:
    """Each contender's median seconds a call.

    They take turns, `rounds` times. A turn waits `pause` seconds for the last contender's threads
    to stop spinning, makes one untimed call to wake its own, and then times calls for `burst`
    seconds, or one call if that takes longer. OpenBLAS spins for longer than the default pause:
    give it 0.15.
    """
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(pause)
            contender()
            medians[name].append(statistics.median(time_calls(contender, burst)))
    return {name: statistics.median(seconds) for name, seconds in medians.items()}


def machine(*packages: str) -> str:
    """One line on the processor, its cores, and the versions of NumPy and these packages."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", *packages))
    return f"{_processor()}, {cores} cores, Python {platform.python_version()}, {versions}"


def time_calls(contender: Contender, duration: float) -> list[float]:
    seconds: list[float] = []
    deadline = time.perf_counter() + duration
    while True:
        start = time.perf_counter()
        contender()
        end = time.perf_counter()
        seconds.append(end - start)
        if end >= deadline:
            return seconds


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor() or platform.machine()
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    flags = fields.get("flags", "").split()
    wanted = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16")
    notable = [flag for flag in wanted if flag in flags]
    name = fields.get("model name", platform.machine())
    return f"{name} (family {fields.get('cpu family', 'unknown')}; {' '.join(notable)})"
