"""`amp convert` beside two other converters. Run: python -m benchmarks.onnx_converters [MODEL...]

Errors are relative L2 against onnxruntime's float32 run, on inputs that the search did not see.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxconverter_common import float16 as common
from onnxruntime.transformers import float16 as runtime

from amp.interop.onnx import convert, run
from amp.interop.onnx.conversion import census
from amp.interop.onnx.loading import load
from benchmarks.timing import machine
from benchmarks.workloads.onnx_models import MODELS, folder

Feeds = dict[str, np.ndarray]
Converter = Callable[[Path, Path, Feeds], object]


def peer(module: Any) -> Converter:
    """With its defaults, except that inputs and outputs stay float32, as ours do."""

    def converter(source: Path, destination: Path, inputs: Feeds) -> None:
        with warnings.catch_warnings(action="ignore"):  # one for each constant that it clamps
            model = module.convert_float_to_float16(onnx.load(source), keep_io_types=True)
        onnx.save(model, destination)

    return converter


CONVERTERS: dict[str, Converter] = {
    "onnxconverter-common": peer(common),
    "onnxruntime": peer(runtime),
    "amp, no inputs": lambda source, destination, inputs: convert(source, destination),
    "amp": convert,
}


def main() -> None:
    ort.set_default_logger_severity(4)
    print(machine("onnx", "onnxruntime", "onnxconverter-common"))
    print("Target: with inputs, an error under 1e-2, in under 60 s (piper: 300 s).")
    print(
        "| Model | Converter | CPU run | True rounding | 16-bit products | Casts | MB | Seconds |"
    )
    print("|---" * 8 + "|")
    for name in sys.argv[1:] or MODELS:
        source = folder(name) / "model.onnx"
        seen, unseen = (dict(np.load(source.with_name(f"{x}.npz"))) for x in ("inputs", "unseen"))
        expected = cpu_run(source, unseen)
        for label, converter in CONVERTERS.items():
            with tempfile.TemporaryDirectory() as scratch:
                written, start = Path(scratch, "model.onnx"), time.perf_counter()
                converter(source, written, seen)
                seconds = time.perf_counter() - start
                cells = [name, label, *judged(written, unseen, expected), f"{seconds:.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def judged(path: Path, feeds: Feeds, expected: np.ndarray) -> list[str]:
    try:
        shown = cpu_run(path, feeds)
    except Exception:  # onnxruntime's exceptions share no other base
        return ["does not load", "", "", "", ""]
    (actual,) = run(path, feeds).values()
    low, products, casts = census(load(path).model)
    errors = [described(output, expected) for output in (shown, actual)]
    return [*errors, f"{low}/{products}", str(casts), f"{path.stat().st_size / 1e6:.1f}"]


def cpu_run(path: Path, feeds: Feeds) -> np.ndarray:
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)[0]


def described(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return "another length"
    if not np.isfinite(actual).all():
        return "NaN"
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return f"{error:.1e}".replace("e-0", "e-") if actual.any() else "all zeros"


if __name__ == "__main__":
    main()
