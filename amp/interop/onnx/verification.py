"""Check a file by what ONNX's checker and onnxruntime make of it as a whole."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from amp.auditor.subject import Output
from amp.auditor.verdict import Criterion, OutputError, compare
from amp.interop.onnx import runtime
from amp.interop.onnx.loading import LoadedModel, load
from amp.interop.onnx.operators import is_random
from amp.interop.onnx.runtime import Stage
from amp.interop.onnx.subject import Feeds

Batches = Sequence[Sequence[Output]]

_CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


class Reference(NamedTuple):
    """Holds the batches, what the model gives for them in float32, and how to compare with that."""

    feeds: Sequence[Feeds]
    outputs: Batches
    criterion: Criterion

    @property
    def is_empty(self) -> bool:
        return not any(output.values.size for batch in self.outputs for output in batch)

    def errors(self, outputs: Batches) -> list[OutputError]:
        pairs = enumerate(zip(outputs, self.outputs, strict=True))
        return [x for i, pair in pairs for x in compare(*pair, i, self.criterion)]

    def worst(self, outputs: Batches) -> OutputError:
        return max(self.errors(outputs), key=lambda output: output.excess)


class Checked(NamedTuple):
    """Says what onnxruntime made of a file. No field is set if all is well."""

    note: str = ""
    gap: str = ""
    """A note on something that could not be verified."""
    failure: str = ""
    """What is wrong with the file, as a clause of which the file is the subject."""
    errors: Sequence[OutputError] = ()
    """The errors of onnxruntime's run, if they are the failure."""


def checker_notes(written: Path, source: Path) -> list[str]:
    """Run ONNX's checker on the written file, and return a note if the source fails it too.

    Models that onnxruntime has optimised fail the checker, although they run.
    """
    try:
        onnx.checker.check_model(written, full_check=True)
    except _CHECKER_ERRORS as error:
        try:
            onnx.checker.check_model(source, full_check=True)
        except _CHECKER_ERRORS:
            cause = str(error).strip().partition("\n")[0]
            return [f"Like the source, it fails ONNX's checker: {cause}"]
        raise RuntimeError(f"amp made an invalid model, and did not write it: {error}") from None
    return []


def in_onnxruntime(
    file: LoadedModel, reference: Reference | None, source: Path | None = None
) -> Checked:
    """Load a file in onnxruntime, and run it on the reference's batches if there are any.

    What goes wrong with `source` as well is not held against the file.
    """
    attempt = runtime.attempt(file, reference.feeds if reference else ())
    if attempt.stage is Stage.REFUSED:
        problem = f"does not load in onnxruntime: {attempt.cause}"
        if source and runtime.attempt(load(source), ()).stage is Stage.REFUSED:
            return Checked(gap=f"NOT VERIFIED: like the source, it {problem}")
        return Checked(failure=problem)
    if attempt.stage is Stage.RESOLVED:
        return Checked(
            note="onnxruntime accepts the graph's types and shapes, but its CPU provider lacks "
            "bfloat16 kernels and cannot finish loading it. The file needs a GPU provider."
        )
    if attempt.stage is Stage.FAILED_TO_RUN:
        return Checked(gap=f"NOT VERIFIED: onnxruntime cannot run it on the CPU: {attempt.cause}")
    if reference and file.size > runtime.LARGEST_TO_RUN:
        return Checked(note="It loads in onnxruntime, but is too large to be run there as well.")
    if reference and attempt.outputs and not any(map(is_random, file.model.graph.all_nodes())):
        return _judged(attempt.outputs, reference, source)
    return Checked()


def _judged(outputs: Batches, reference: Reference, source: Path | None) -> Checked:
    worst = reference.worst(outputs)
    # Fused kernels, such as the integer ones, may differ from their nodes in the source already.
    fused = not worst.passed and source and runtime.attempt(load(source), reference.feeds).outputs
    if fused and reference._replace(outputs=fused).worst(outputs).passed:
        return Checked()
    if math.isinf(worst.error):
        failure = f"gives an inf, a NaN or another shape for {worst.name} in onnxruntime."
        return Checked(failure=failure, errors=reference.errors(outputs))
    if not worst.passed:
        figures = f"error {worst.error:.2g} in {worst.name}, tolerance {worst.rtol:g}"
        return Checked(gap=f"NOT VERIFIED: onnxruntime's own run on the CPU has {figures}.")
    return Checked()
