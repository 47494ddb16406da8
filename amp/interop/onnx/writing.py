"""Write a model atomically, narrowing its weights a piece at a time."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from amp.base.files import sync
from amp.interop.onnx import tensors
from amp.interop.onnx.loading import LoadedModel

_SMALLEST_EXTERNAL = 1024
"""Shape inference needs the values of small tensors, and does not read data files."""
_ALIGNMENT = 64


def data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def check_destination(destination: Path, source: LoadedModel) -> None:
    for target in [destination, data_file(destination)] if source.data_files else [destination]:
        if target.is_dir() or not target.parent.is_dir():
            raise ValueError(f"cannot write {target}: it must be a file in a folder that exists")
        source.protect(target)


@contextlib.contextmanager
def draft(destination: Path) -> Iterator[Path]:
    """Yield a path of the same name in a temporary hidden folder beside `destination`."""
    try:
        with tempfile.TemporaryDirectory(".tmp", ".amp-", destination.parent) as folder:
            yield Path(folder, destination.name)
    except OSError as error:
        if error.filename and ".amp-" not in str(error.filename):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(destination)) from None


def publish(written: Path, destination: Path) -> None:
    for file in written.parent.iterdir():
        sync(file)
    if destination.exists():
        shutil.copymode(destination, written)
    if data_file(written).exists():
        destination.unlink(missing_ok=True)  # so that an old graph never meets the new weights
        data_file(written).replace(data_file(destination))
    written.replace(destination)


def write(model: ir.Model, path: Path, *, external: bool) -> None:
    """Write a model with each initializer in its value's type. The model is unusable afterwards."""
    with open(data_file(path), "xb") if external else contextlib.nullcontext() as data:
        for graph in model.graphs():
            for weight in graph.initializers.values():
                weight.const_value = _stored(weight, data)
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for name, attribute in node.attributes.items():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = tensors.in_memory(attribute.as_tensor())
                    node.attributes[name] = ir.AttrTensor(name, tensor)
    path.write_bytes(ir.serde.serialize_model(model).SerializeToString())


def _stored(weight: ir.Value, data: BinaryIO | None) -> ir.TensorProtocol:
    tensor, dtype = weight.const_value, weight.dtype
    assert tensor is not None
    assert dtype is not None
    if dtype == tensor.dtype:
        pieces = tensors.raw_pieces(tensor)
    else:
        pieces = (tensors.cast_to(x, dtype.numpy()).tobytes() for x in tensors.pieces(tensor))

    if data is not None and dtype != ir.DataType.STRING and tensor.nbytes > _SMALLEST_EXTERNAL:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        offset, length = data.tell(), sum(map(data.write, pieces))
        shape, name = ir.Shape(tensor.shape.numpy()), weight.name or ""
        return ir.ExternalTensor(
            Path(data.name).name, offset, length, dtype, shape=shape, name=name
        )
    if dtype == tensor.dtype:
        return tensors.in_memory(tensor)
    return tensors.from_bytes(weight.name, dtype, tensor.shape.numpy(), b"".join(pieces))
