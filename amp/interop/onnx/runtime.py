"""Load and run a whole file in onnxruntime's CPU provider, with the optimiser on, as users do."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

from amp.auditor.subject import Output
from amp.base.formats import is_extension
from amp.interop.onnx import loading, operators, tensors
from amp.interop.onnx.control import Item
from amp.interop.onnx.loading import LoadedModel
from amp.interop.onnx.subject import Feeds, comparable

LARGEST_TO_RUN = 1 << 30
"""A larger model is only loaded. The provider would widen its weights, to three times its size."""


class Stage(enum.Enum):
    """Says how far onnxruntime got with a file."""

    REFUSED = enum.auto()
    RESOLVED = enum.auto()
    """It accepted the graph, with its types and shapes, and then lacked a bfloat16 kernel."""
    LOADED = enum.auto()
    FAILED_TO_RUN = enum.auto()


class Attempt(NamedTuple):
    stage: Stage
    cause: str = ""
    outputs: Sequence[list[Output]] = ()
    """The outputs of each batch, if it was run."""


def attempt(file: LoadedModel, batches: Sequence[Feeds]) -> Attempt:
    graph = file.model.graph
    types = {value.dtype for value in loading.values(file.model)}
    is_foreign = any(tensors.is_narrow(x) and is_extension(x.numpy()) for x in types)
    try:
        session = _session(file.path)
    except Exception as error:  # onnxruntime's exceptions share no other base
        lacks_format = is_foreign and isinstance(error, MissingKernel)
        return Attempt(Stage.RESOLVED if lacks_format else Stage.REFUSED, operators.cause(error))
    if is_foreign or file.size > LARGEST_TO_RUN:  # NumPy cannot pass it a bfloat16 array.
        return Attempt(Stage.LOADED)
    try:
        results = [session.run(None, _as_declared(graph, feeds)) for feeds in batches]
    except Exception as error:
        return Attempt(Stage.FAILED_TO_RUN, operators.cause(error))
    return Attempt(Stage.LOADED, outputs=[comparable(graph, [*map(Item, x)]) for x in results])


def _session(path: Path) -> ort.InferenceSession:
    options = operators.session_options(threaded=True)
    # Both would copy every weight, and neither decides whether a file loads.
    options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(
        path,
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["FuseFp16InitializerToFp32NodeTransformer"],
        enable_fallback=0,
    )


def _as_declared(graph: ir.Graph, feeds: Feeds) -> Feeds:
    given = (value for value in graph.inputs if value.name in feeds)
    return {str(x.name): tensors.as_declared(feeds[str(x.name)], x.dtype) for x in given}
