"""The public functions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from amp.auditor.report import Report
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
    rtol: float | None = None,
    headroom: float = 2,
    keep_io_types: bool = True,
) -> Report:
    """Is the model safe in 16 bits? If not, name the nodes at fault and find the least fix.

    A float32 model is judged as `convert` would write it, and a 16-bit one as it stands. `inputs`
    is a dict of arrays by name, or a list of such batches. Without any, they are made up from the
    model's signature and `shapes`, and the report says so.
    """
    job = Job(model, dtype, level, policy, keep_io_types)
    return job.audit(_labelled(inputs), shapes or {}, rtol, headroom)[0]


def convert(
    source: FilePath,
    destination: FilePath,
    inputs: Feeds | Sequence[Feeds] = (),
    *,
    dtype: Any = None,
    policy: Policy | FilePath | None = None,
    rtol: float | None = None,
    headroom: float = 2,
    keep_io_types: bool = True,
) -> conversion.Conversion:
    """Write a 16-bit copy of a model.

    With `inputs`, what would break stays in float32, and the file is verified under true rounding.
    If that cannot be done, nothing is written and `ConversionError` is raised. Without `inputs`,
    the lists and `policy` are applied, and nothing is verified.
    """
    job = Job(source, dtype, None, policy, keep_io_types)
    return conversion.convert(job, Path(destination), _labelled(inputs), rtol, headroom)


def run(model: FilePath, inputs: Feeds) -> dict[str, Any]:
    """The model's outputs by name, with every 16-bit value really rounded."""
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
