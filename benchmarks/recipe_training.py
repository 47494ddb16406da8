"""Train the demo's GPT under each recipe, from the same weights and on the same batches.

Run: python -m benchmarks.recipe_training [--steps N] [--plot FILE]
"""

import argparse
from pathlib import Path

import numpy as np
import train_gpt
from matplotlib.figure import Figure

from amp.base.recipes import ROUNDINGS
from benchmarks.timing import machine

SMOOTHED = 10


def plot(runs: dict[str, train_gpt.Run], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    window = np.ones(SMOOTHED) / SMOOTHED
    curves = {
        name: np.convolve(np.array([step.loss for step in run.steps], float), window, "valid")
        for name, run in runs.items()
    }
    for name, curve in curves.items():
        steps = np.arange(len(curve)) + SMOOTHED
        losses.plot(steps, curve, label=name, linewidth=1)
        gaps.plot(steps, 100 * (curve / curves["float32"] - 1), linewidth=1)
    losses.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHED} steps")
    gaps.set(xlabel="step", ylabel="above float32's, %")
    losses.legend(fontsize="small", ncols=2)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="for each recipe (default 200)")
    parser.add_argument("--plot", type=Path, help="the PNG to write")
    args = parser.parse_args()
    print(f"{machine()}\n{'':18}{'validation loss':>16}{'above float32':>15}")
    text, runs = train_gpt.default_text(), {}
    for name in ("float32", "bfloat16", *ROUNDINGS):
        dtype, recipe = ("bfloat16", name) if name in ROUNDINGS else (name, None)
        runs[name] = train_gpt.train(dtype, text, args.steps, lambda *_: None, matmul=recipe)
        loss = runs[name].validation_loss
        print(
            f"{name:18}{loss:16.4f}{loss / runs['float32'].validation_loss - 1:15.2%}", flush=True
        )
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
