"""Define the public functions for ONNX models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from amp.auditor.report import Report
from amp.base.arguments import flag
from amp.base.files import FilePath
from amp.interop.onnx import conversion, feeds, tensors
from amp.interop.onnx.emulation import Emulator, Run
from amp.interop.onnx.job import Job
from amp.interop.onnx.loading import load
from amp.interop.onnx.plan import TypePlan
from amp.interop.onnx.subject import Feeds
from amp.policy import Policy


def audit(
    model: FilePath,
    inputs: Feeds | Sequence[Feeds] = (),
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtype: Any = None,
    level: str | None = None,
    policy: Policy | FilePath | None = None,
    metric: Any = None,
    rtol: float | None = None,
    headroom: float = 2,
    keep_io_types: bool = True,
    matmul: str | Sequence[str] | None = None,
) -> Report:
    """Check whether a model is safe in 16 bits. If not, name the nodes at fault and find a fix.

    A float32 model is judged as `convert` would write it, and a 16-bit one as it stands.

    Args:
        model: The path of the model.
        inputs: A dict of arrays by name, or a list of such batches. Without any, they are made up
            from the model's signature, and the report says so.
        shapes: The shapes of made-up inputs, by name.
        dtype: The format to test. It, `level`, `policy`, `metric`, `rtol` and `headroom` are as
            in `amp.audit`.
        keep_io_types: Whether the model's inputs and outputs stay float32.
        matmul: Recipes to try, as in `amp.audit`. `dtype` then defaults to float32.

    Returns:
        The same report as `amp.audit`.

    Raises:
        ValueError: The file is not a valid model, or the inputs or options do not fit it.
    """
    job = Job(model, dtype, level, policy, keep_io_types, matmul)
    return job.audit(_labelled(inputs), shapes or {}, rtol, headroom, metric).report


def convert(
    source: FilePath,
    destination: FilePath,
    inputs: Feeds | Sequence[Feeds] = (),
    *,
    dtype: Any = None,
    policy: Policy | FilePath | None = None,
    metric: Any = None,
    rtol: float | None = None,
    headroom: float = 2,
    keep_io_types: bool = True,
    strict: bool = False,
    matmul: str | None = None,
) -> conversion.Conversion:
    """Write a 16-bit or an int8 copy of a model.

    Args:
        source: The path of the model, which is only read.
        destination: The path to write.
        inputs: Batches as in `audit`, like the remaining arguments. With them, what would break
            stays in float32, and the file is verified under true rounding and in onnxruntime.
            Without them, the lists and `policy` are applied, and the file is only loaded.
        strict: Whether to refuse a conversion that leaves anything unverified, such as a branch
            that no batch enters.
        matmul: "int8" runs the matmuls with a stored weight on integer kernels, but for those that
            the inputs show to be fragile. All else stays in float32.

    Returns:
        A `Conversion`, which describes the written file.

    Raises:
        ConversionError: No conversion meets the tolerance, onnxruntime refuses the result, or
            `strict` does. Nothing is written.
        ValueError: The file is not a valid model, or the inputs or options do not fit it.
    """
    job = Job(source, dtype, None, policy, keep_io_types, matmul)
    return conversion.convert(
        job,
        Path(destination),
        _labelled(inputs),
        metric=metric,
        rtol=rtol,
        headroom=headroom,
        strict=flag("strict", strict),
    )


def run(model: FilePath, inputs: Feeds) -> dict[str, Any]:
    """Run a model with every 16-bit value really rounded.

    Args:
        model: The path of the model.
        inputs: One batch, as a dict of arrays by name.

    Returns:
        The outputs by name, in the types that the model declares.

    Raises:
        ValueError: The file is not a valid model, or the inputs do not fit it.
    """
    loaded = load(model).model
    items = Run(Emulator(loaded), TypePlan())(feeds.checked(loaded.graph, inputs))
    return {
        str(value.name): tensors.as_declared(item.data, value.dtype)
        for value, item in zip(loaded.graph.outputs, items, strict=True)
    }


def _labelled(inputs: Feeds | Sequence[Feeds]) -> list[tuple[str, Feeds]]:
    if isinstance(inputs, Mapping):
        return [("inputs", inputs)]
    if not isinstance(inputs, Sequence) or not all(isinstance(x, Mapping) for x in inputs):
        raise TypeError("inputs must be a dict of arrays by name, or a list of such dicts")
    return [(f"inputs[{i}]", batch) for i, batch in enumerate(inputs)]
