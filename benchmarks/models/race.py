"""Time contenders in turns, each in a process of its own, so that noise treats them alike."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OURS, PEERS = "amp.compile", ("torch", "torch.compile", "jax.jit")
_BURST, _PAUSE = 0.4, 0.2
_FAR_BEHIND = 2.0
"""A peer that takes this many times as long as another, on the same model, is not timed again."""


class Entry(NamedTuple):
    contender: str
    model: str
    dtype: str


@dataclass
class Result:
    first: float
    """The seconds that the first call took."""
    loss: float
    times: list[float] = field(default_factory=list)
    peak: float = math.nan
    """The process's peak resident memory, in MiB."""

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.times or [math.nan])


Results = dict[Entry, Result]


def race(
    entries: Iterable[Entry],
    rounds: int,
    module: str = "benchmarks.models.worker",
    **environment: str,
) -> Results:
    workers, results = {}, {}
    for entry in entries:
        workers[entry] = worker = subprocess.Popen(
            [sys.executable, "-m", module, *entry],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        results[entry] = Result(**_ask(worker))
    for round_, (entry, worker) in itertools.product(range(rounds), workers.items()):
        if round_ < 2 or not _is_far_behind(entry, results):
            time.sleep(_PAUSE)  # for the last one's threads to stop spinning
            results[entry].times.append(_ask(worker, f"{_BURST}\n"))
    for entry, worker in workers.items():
        results[entry].peak = int(worker.communicate("")[0]) / 2**20
    return results


def _is_far_behind(entry: Entry, results: Results) -> bool:
    rivals = [x for key, x in results.items() if key.contender != OURS and key[1:] == entry[1:]]
    best = 1e3 * min(results[entry].times)
    return entry.contender != OURS and best > _FAR_BEHIND * min(x.ms for x in rivals)


def _ask(worker: Any, question: str = "") -> Any:
    worker.stdin.write(question)
    worker.stdin.flush()
    if not (answer := worker.stdout.readline()):
        raise RuntimeError(f"{' '.join(worker.args[3:])} failed")
    return json.loads(answer)
