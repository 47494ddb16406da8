"""Audit ONNX models, convert them to 16 bits, and run them with true rounding."""

try:
    import onnx  # noqa: F401
    import onnx_ir  # noqa: F401
    import onnxruntime  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ONNX models need {error.name}. In a clone of amp, run: pip install ".[onnx]"',
        name=error.name,
    ) from None

from amp.interop.onnx.conversion import Conversion, ConversionError
from amp.interop.onnx.functions import audit, convert, run

__all__ = ["Conversion", "ConversionError", "audit", "convert", "run"]
