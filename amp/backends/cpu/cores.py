"""Count the cores that a process may keep busy, given its affinity and its cgroup's CPU quota.

The quota is read here because `os.process_cpu_count` ignores it, and joblib reads it only at the
root of the hierarchy, which misses a systemd slice or a batch job.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc")

_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}
"""For each version's file system, these files hold the quota and then its period."""


def usable_cores(pid: int = 0) -> int:
    """A `pid` of 0 means this process. A fractional quota is rounded up, so that all is used."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(pid)) if has_affinity else os.cpu_count() or 1
    try:
        quotas = [_quota(*group) for group in _groups(pid)]
    except (OSError, ValueError):  # There are no cgroups, or they are hidden.
        return cores
    return math.ceil(min([cores, *quotas]))


def _groups(pid: int) -> Iterator[tuple[Path, str]]:
    """Yield the folder and file system of the process's cgroup and of each visible ancestor."""
    paths = {}
    for line in _lines(PROC / str(pid or "self") / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(PROC / "self/mountinfo"):
        mount, _, source = line.partition(" - ")
        root, folder = map(_unescape, mount.split(" ")[3:5])
        system = source.partition(" ")[0]
        # A container may mount only a part of the hierarchy, which starts at `root`.
        if system in paths and paths[system].is_relative_to(root):
            group = paths[system].relative_to(root)
            if ".." not in group.parts:  # The group is outside this cgroup namespace otherwise.
                yield from ((Path(folder, level), system) for level in (group, *group.parents))


def _quota(folder: Path, system: str) -> float:
    """Return a group's limit in cores. No limit is written as `max` or -1, or has no file."""
    try:
        text = " ".join((folder / name).read_text() for name in _QUOTA_FILES[system])
        quota, period = map(int, text.split())
    except (OSError, ValueError):
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
