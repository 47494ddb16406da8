"""Train the GPT of gpt.py, unchanged, in float32, float16 and bfloat16, and compare the runs.

python examples/train_gpt.py [--steps N] [--text FILE] [--weights MODE] [--resume FOLDER]
                             [--log FILE]

Under `mpiexec -n 2` the ranks share each batch, and the optimizer's state.
"""

import argparse
import os
import statistics
import time
import tracemalloc
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt
import numpy as np
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import Progress, TaskID, TextColumn
from rich.table import Table

import amp

FORMATS = ("float32", "float16", "bfloat16")
WEIGHTS = ("master", "kahan", "stochastic", "float32")
SAVE_EVERY = 25
VALIDATION_BATCHES = 16
SHORTEST_TEXT = 20 * (gpt.TIME + 1)


@dataclass
class Run:
    dtype: str
    start: int
    """The steps that were already in the checkpoint."""
    steps: list[amp.StepResult] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    validation_loss: float = np.nan
    activation_bytes: int = 0


def train(
    dtype: str,
    text: bytes,
    steps: int,
    report: Callable[[int, float], None],
    *,
    weights: str = "master",
    folder: Path | None = None,
    comm: Any = None,
    monitor: amp.Monitor | None = None,
    matmul: str | None = None,
) -> Run:
    """Every run starts from the same weights and sees the same batches, on any number of ranks."""
    rows = slice(comm.rank, None, comm.size) if comm else slice(None)
    rng = np.random.default_rng(0)
    training, validation = split(text)

    # Integer arrays in the tree are not trained, but are saved with it.
    params = gpt.init(rng) | {"done": np.array(0), "text": np.array(zlib.crc32(text))}
    loss = amp.compile(amp.autocast(dtype, matmul=matmul)(gpt.loss))
    adamw = amp.optim.AdamW(lr=3e-4)
    options = {"weights": weights, "comm": comm, "shard": bool(comm), "monitor": monitor}
    opt = amp.MixedPrecision(adamw, params, dtype=dtype, clip_norm=1.0, **options)
    checkpoint = folder / f"{dtype}.safetensors" if folder else None
    if checkpoint and checkpoint.exists():
        opt.load(checkpoint)
        if opt.params["text"] != params["text"]:
            raise ValueError(f"{checkpoint} was trained on another text")

    run = Run(dtype, start=int(opt.params["done"]))
    for done in range(1, steps + 1):
        tokens, targets = batch(training, rng)
        if done <= run.start:
            continue
        start = time.perf_counter()
        run.steps.append(opt.minimize(loss, tokens[rows], targets[rows]))
        run.seconds.append(time.perf_counter() - start)
        if checkpoint and (done % SAVE_EVERY == 0 or done == steps):
            opt.params["done"][...] = done
            opt.save(checkpoint)
        report(done, run.steps[-1].loss or 0.0)

    rng = np.random.default_rng(1)
    held_out = [batch(validation, rng) for _ in range(VALIDATION_BATCHES)]
    run.validation_loss = statistics.fmean(loss(opt.params, *pair) for pair in held_out)
    run.activation_bytes = activation_bytes(loss, opt.params, *(x[rows] for x in held_out[0]))
    return run


def world() -> Any:
    """The ranks that `mpiexec` started, or None for a process that is alone."""
    if os.environ.get("PMI_SIZE", os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) == "1":
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


def default_text() -> bytes:
    """The English of Python's own `help()`."""
    return "\n".join(topics.values()).encode()


def split(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.frombuffer(text, np.uint8).astype(np.int64)
    cut = len(tokens) * 9 // 10
    return tokens[:cut], tokens[cut:]


def batch(tokens: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    starts = rng.integers(len(tokens) - gpt.TIME, size=(gpt.BATCH, 1))
    windows = tokens[starts + np.arange(gpt.TIME + 1)]
    return windows[:, :-1], windows[:, 1:]


def activation_bytes(loss: Callable[..., np.ndarray], *args: object) -> int:
    """The memory that the forward pass has allocated, and still holds, when backward begins."""

    def measured(*args: object) -> tuple[np.ndarray, int]:
        return loss(*args), tracemalloc.get_traced_memory()[0]

    amp.grad(measured, has_aux=True)(*args)  # what a first call builds is no activation
    tracemalloc.start()
    try:
        return amp.grad(measured, has_aux=True)(*args)[1]
    finally:
        tracemalloc.stop()


def summary(runs: list[Run]) -> Table:
    table = Table("format")
    for heading in ("validation loss", "ms a step", "activations, MiB", "skipped steps"):
        table.add_column(heading, justify="right")
    for run in runs:
        table.add_row(
            run.dtype,
            f"{run.validation_loss:.4f}",
            f"{statistics.median(run.seconds) * 1e3:.0f}" if run.seconds else "",
            f"{run.activation_bytes / 2**20:.0f}",
            str(sum(step.skipped for step in run.steps)),
        )
    return table


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    losses, scales = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    for run, style in zip(runs, ("-", "--", ":"), strict=True):
        numbers = range(run.start, run.start + len(run.steps))
        losses.plot(numbers, [step.loss for step in run.steps], style, label=run.dtype)
        scales.plot(numbers, [step.scale for step in run.steps], style, drawstyle="steps-post")
    losses.set(ylabel="training loss, nats a byte")
    losses.legend()
    scales.set(xlabel="step", ylabel="loss scale")
    scales.set_yscale("log", base=2)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="for each format (default 200)")
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's help text)")
    parser.add_argument("--plot", type=Path, default=Path("train_gpt.png"), help="the PNG to write")
    parser.add_argument("--weights", choices=WEIGHTS, default="master", help="how they are kept")
    parser.add_argument(
        "--resume",
        type=Path,
        metavar="FOLDER",
        help=f"save there every {SAVE_EVERY} steps, and go on from what is there already",
    )
    parser.add_argument("--log", type=Path, help="log the float16 run there, for `amp report`")
    args = parser.parse_args()
    comm = world()
    if comm and gpt.BATCH % comm.size:
        parser.error(f"{comm.size} ranks cannot share a batch of {gpt.BATCH} equally")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} for the plot")
    try:
        text = args.text.read_bytes() if args.text else default_text()
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) < SHORTEST_TEXT:
        parser.error(f"{args.text} has {len(text)} bytes; training needs {SHORTEST_TEXT} or more")
    try:
        if args.resume:
            args.resume.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {args.resume}: {error.strerror}")

    is_first = not comm or comm.rank == 0
    console, runs = Console(quiet=not is_first), []
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[status]}"))
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        for dtype in FORMATS:
            task = progress.add_task(dtype, total=args.steps, status="compiling kernels")

            def report(done: int, loss: float, task: TaskID = task) -> None:
                progress.update(task, completed=done, status=f"loss {loss:.3f}")

            try:
                options = {"weights": args.weights, "folder": args.resume, "comm": comm}
                if args.log and dtype == "float16":
                    options["monitor"] = amp.Monitor(args.log)
                run = train(dtype, text, args.steps, report, **options)
            except (OSError, ValueError) as error:  # from a checkpoint or the log
                progress.stop()
                parser.error(str(error))
            if not run.steps:
                progress.update(task, completed=args.steps, status=f"saved at step {run.start}")
            runs.append(run)
    console.print(summary(runs))
    if not (is_first and any(run.steps for run in runs)):
        return
    plot(runs, args.plot)
    console.print(f"Loss and loss scale are plotted in {args.plot}", markup=False, highlight=False)


if __name__ == "__main__":
    main()
