"""Read a model's stored tensors a piece at a time, and round arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import numpy as np
import onnx
import onnx_ir as ir

from amp import backends
from amp.base.formats import FLOAT32, NARROW_FORMATS
from amp.primitives.elementwise import cast

FLOAT = ir.DataType.FLOAT
NARROW_TYPES = tuple(ir.DataType(f.onnx) for f in NARROW_FORMATS)
FLOATS = frozenset({FLOAT, *NARROW_TYPES})
"""The types whose values the emulator holds as float32."""

SMALL = 4096
"""A constant of up to this many elements is stored twice, if need be, to save a cast."""

_PIECE = 1 << 24


def is_narrow(dtype: ir.DataType | None) -> TypeGuard[ir.DataType]:
    """Return whether an ONNX type is a storage format, such as float16."""
    return dtype in NARROW_TYPES


def type_of(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return the tensor of an initializer that no caller can override, and else None."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def raw_pieces(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    """Yield a tensor's bytes. External data is read, since mapped pages would stay in memory."""
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _PIECE):
            yield file.read(min(_PIECE, tensor.nbytes - start))


def pieces(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """Yield a tensor's elements in flat arrays. Its type must take whole bytes."""
    return (np.frombuffer(piece, tensor.dtype.numpy()) for piece in raw_pieces(tensor))


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    raw = b"".join(raw_pieces(tensor))
    return from_bytes(tensor.name, tensor.dtype, tensor.shape.numpy(), raw)


def from_bytes(
    name: str | None, dtype: ir.DataType, shape: Sequence[int], raw: bytes
) -> ir.TensorProtocol:
    proto = onnx.TensorProto(name=name, data_type=dtype.value, dims=shape, raw_data=raw)
    return ir.serde.deserialize_tensor(proto)


def read(tensor: ir.TensorProtocol, rounding: ir.DataType | None = None) -> np.ndarray:
    """Read a tensor as the emulator holds it: floats as float32, after an optional `rounding`."""
    if tensor.dtype == ir.DataType.STRING:
        texts = [text.decode() for text in ir.serde.serialize_tensor(tensor).string_data]
        return np.array(texts, object).reshape(tensor.shape.numpy())
    whole = np.empty(tensor.size, FLOAT32 if tensor.dtype in FLOATS else tensor.dtype.numpy())
    start = 0
    for piece in pieces(tensor):
        if is_narrow(tensor.dtype):
            piece = cast_to(piece, FLOAT32)
        whole[start : start + piece.size] = rounded(piece, rounding)
        start += piece.size
    return whole.reshape(tensor.shape.numpy())


def rounded(data: Any, to: ir.DataType | None) -> Any:
    """Round float32 data to `to` and back, if that is a 16-bit type. Other data is unchanged."""
    if not is_narrow(to):
        return data
    if isinstance(data, list):
        return [rounded(element, to) for element in data]
    is_wide = isinstance(data, np.ndarray) and data.dtype == FLOAT32
    return cast_to(cast_to(data, to.numpy()), FLOAT32) if is_wide else data


def as_declared(data: Any, dtype: ir.DataType | None) -> Any:
    """Convert a value that the emulator holds as float32 to its declared type."""
    if isinstance(data, list):
        return [as_declared(element, dtype) for element in data]
    return cast_to(data, dtype.numpy()) if is_narrow(dtype) and data is not None else data


def cast_to(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.asarray(backends.current().run(cast, [values], {}, dtype))
