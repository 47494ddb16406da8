"""`amp.compile` beside PyTorch and JAX: loss and gradients, each contender in its own process.

python -m benchmarks.compiled [gpt] [others] [scaling] [--chart FILE]
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any

from benchmarks.timing import machine

OURS, PEERS = "amp.compile", ("torch", "torch.compile", "jax.jit")
FORMATS = ("float32", "bfloat16", "float16")
ROUNDS, BURST, PAUSE = 7, 0.6, 0.25
SLOW = 3.0
"""Seconds. A contender whose step takes longer is timed once."""

Entry = tuple[str, str, str]
"""A contender, a model and a dtype."""
Results = dict[Entry, dict[str, Any]]


def race(entries: Iterable[Entry], rounds: int = ROUNDS, **environment: str) -> Results:
    """The workers take turns, so that a noisy machine treats them alike."""
    workers, results = {}, {}
    for entry in entries:
        workers[entry] = worker = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.models.worker", *entry],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )
        results[entry] = _ask(worker) | {"times": []}
    for _, (entry, worker) in itertools.product(range(rounds), workers.items()):
        if min(results[entry]["times"], default=0) < SLOW:
            time.sleep(PAUSE)  # for the last one's threads to stop spinning
            results[entry]["times"].append(_ask(worker, f"{BURST}\n"))
    for entry, worker in workers.items():
        results[entry] |= json.loads(worker.communicate("")[0])
        results[entry]["ms"] = 1e3 * statistics.median(results[entry]["times"] or [math.nan])
    return results


def _ask(worker: Any, question: str = "") -> Any:
    worker.stdin.write(question)
    worker.stdin.flush()
    if not (answer := worker.stdout.readline()):
        raise RuntimeError(f"{' '.join(worker.args[3:])} failed")
    return json.loads(answer)


def compare(model: str, contenders: Iterable[str]) -> Results:
    contenders = list(contenders)
    results = race((name, model, dtype) for name in contenders for dtype in FORMATS)
    losses = [result["loss"] for result in results.values()]
    # Each framework draws its own dropout mask.
    assert max(losses) < min(losses) * (1.25 if model == "cnn" else 1.01), losses
    print(f"\n{model + ', ms a step':28}" + "".join(f"{dtype:>10}" for dtype in FORMATS))
    for name in contenders:
        print(f"{name:28}" + "".join(f"{results[name, model, d]['ms']:10.1f}" for d in FORMATS))
    ratios = [
        min(results[p, model, d]["ms"] for p in PEERS) / results[OURS, model, d]["ms"]
        for d in FORMATS
    ]
    print(f"{'fastest peer / amp.compile':28}" + "".join(f"{x:10.2f}" for x in ratios), flush=True)
    return results


def gpt(chart: str | None) -> None:
    contenders = (OURS, "amp", *PEERS)
    results = compare("gpt", contenders)
    ms = {(name, dtype): result["ms"] for (name, _, dtype), result in results.items()}
    print("Target: 1.25 in both 16-bit formats.")
    beside_theirs = ms["torch.compile", "float32"] / ms[OURS, "float16"]
    print(f"torch.compile float32 / our float16: {beside_theirs:.2f} (target 1)")
    beside_ours = ms[OURS, "float32"] / ms[OURS, "bfloat16"]
    print(f"Our float32 / our bfloat16: {beside_ours:.2f} (target 1.6, with bfloat16 instructions)")
    print(f"\n{'MiB':28}{'kept':>10}{'peak':>10}{'of which before the first step':>32}")
    for (name, _, dtype), result in results.items():
        kept = f"{result['kept'] / 2**20:.1f}" if result["kept"] else ""
        print(f"{f'{name} {dtype}':28}{kept:>10}{result['peak'] >> 20:10}{result['idle'] >> 20:32}")
    print("Target: at most 40 kept.\n")
    with tempfile.TemporaryDirectory() as cache:
        for state, target in (("cold", 10), ("warm", 1)):
            (result,) = race([(OURS, "gpt", "float16")], 0, AMP_CACHE_DIR=cache).values()
            print(f"First call, {state} cache: {result['first']:.2f} s (target {target})")
    if chart:
        draw(ms, contenders, chart)


def scaling() -> None:
    models = {"gpt": "as it is", "deep gpt": "10 x layers", "wide gpt": "10 x batch"}
    entries = [(OURS, model, "bfloat16") for model in models]
    race(entries, 0)  # to fill the cache
    print(f"\n{'bfloat16':16}{'ms':>9}{'first, s':>10}{'MiB kept':>10}{'peak, above idle':>18}")
    for (_, model, _), x in race(entries).items():
        memory = f"{x['kept'] / 2**20:10.1f}{x['peak'] - x['idle'] >> 20:18}"
        print(f"{models[model]:16}{x['ms']:9.1f}{x['first']:10.2f}{memory}")


def draw(ms: dict[tuple[str, str], float], contenders: tuple[str, ...], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 2.3), layout="constrained")
    limit = 4 * max(ms[OURS, dtype] for dtype in FORMATS)
    for axes, dtype in zip(figure.subplots(1, len(FORMATS), sharey=True), FORMATS, strict=True):
        times = [ms[name, dtype] for name in contenders]
        names = [f"{name} eager" if "." not in name else name for name in contenders]
        colours = ["#1f6feb" if name == OURS else "#aab2bd" for name in contenders]
        bars = axes.barh(names, [min(t, limit) for t in times], color=colours)
        axes.bar_label(bars, [f"{t:,.0f}" + " (cut)" * (t > limit) for t in times], padding=3)
        axes.set(title=dtype, xlim=(0, 1.5 * limit), xticks=[], ylim=(len(times) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("milliseconds for the GPT's loss and gradients", fontsize="medium")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["gpt", "others", "scaling"])
    parser.add_argument("--chart", help="where to draw the GPT's times")
    args = parser.parse_args()
    print(machine("torch", "jax"))
    if "gpt" in args.parts:
        gpt(args.chart)
    for model in ("odd gpt", "mlp", "llama", "cnn"):
        if "others" in args.parts or model in args.parts:
            compare(model, (OURS, *PEERS))
    if "scaling" in args.parts:
        scaling()


if __name__ == "__main__":
    main()
