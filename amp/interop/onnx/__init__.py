"""Audit ONNX models, convert them to 16 bits, and run them with true rounding."""

try:
    from amp.interop.onnx.conversion import Conversion, ConversionError
    from amp.interop.onnx.functions import audit, convert, run
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'ONNX models need {error.name}. In a clone of amp, run: pip install ".[onnx]"',
        name=error.name,
    ) from None

__all__ = ["Conversion", "ConversionError", "audit", "convert", "run"]
