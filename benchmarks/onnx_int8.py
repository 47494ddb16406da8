"""MiniLM in int8: our conversion beside onnxruntime's `quantize_dynamic`, in onnxruntime.

Run: python -m benchmarks.onnx_int8
"""

import functools
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoTokenizer

from amp.interop.onnx import Conversion, convert
from benchmarks.timing import compare, machine
from benchmarks.workloads.onnx_models import folder
from benchmarks.workloads.texts import sentences

Feeds = dict[str, np.ndarray]


def encoded(texts: list[str]) -> Feeds:
    return dict(_tokenizer()(texts, padding=True, return_tensors="np"))


@functools.cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def worst_cosine(reference: np.ndarray, result: np.ndarray) -> float:
    norms = np.linalg.norm(reference, axis=-1) * np.linalg.norm(result, axis=-1)
    return float((np.vecdot(reference, result) / norms).min())


def pooled_cosine(reference: np.ndarray, result: np.ndarray) -> float:
    """Return 1 less the worst cosine of the mean-pooled embeddings, for a batch with no padding."""
    return 1 - worst_cosine(reference.mean(1), result.mean(1))


def converted(destination: Path) -> Conversion:
    """Convert on 64 sentences, in batches that are cut to their shortest so that none is padded."""
    feeds, batches = encoded(sentences(64, part=0)), []
    lengths = feeds["attention_mask"].sum(1)
    for rows in np.split(np.argsort(lengths), 4):
        batches.append({name: x[rows, : lengths[rows].min()] for name, x in feeds.items()})
    source = folder("minilm") / "model.onnx"
    return convert(source, destination, batches, matmul="int8", metric=pooled_cosine, rtol=0.005)


def embeddings(session: ort.InferenceSession, feeds: Feeds) -> np.ndarray:
    return (session.run(None, feeds)[0] * feeds["attention_mask"][..., None]).sum(1)


def main() -> None:
    print(machine("onnxruntime"))
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        files = {"float32": folder("minilm") / "model.onnx"}
        files |= {x: Path(scratch, f"{x}.onnx") for x in ("amp", "per tensor", "per channel")}
        print(converted(files["amp"]), end="\n\n")
        for name in ("per tensor", "per channel"):
            quantize_dynamic(files["float32"], files[name], per_channel=name == "per channel")
        sessions = {name: ort.InferenceSession(path) for name, path in files.items()}
    unseen, timed = encoded(sentences(200, part=1)), encoded(sentences(32, part=2))
    runs = {name: functools.partial(x.run, None, timed) for name, x in sessions.items()}
    seconds, expected = compare(runs, pause=0.15), embeddings(sessions["float32"], unseen)
    print(f"{'':14}{'worst cosine':>13}{'ms':>8}{'speed-up':>10}  (targets: 0.995 and 1.8)")
    for name, session in sessions.items():
        cosine, time = worst_cosine(expected, embeddings(session, unseen)), seconds[name]
        print(f"{name:14}{cosine:13.4f}{time * 1e3:8.1f}{seconds['float32'] / time:10.2f}")


if __name__ == "__main__":
    main()
