"""Render the result of a conversion as JSON. docs/onnx.md gives the format."""

import json
from pathlib import Path
from typing import Any

from amp.interop.onnx.conversion import Conversion, ConversionError

_COUNTS = ("low_products", "products", "casts", "size", "source_size")


def render(result: Conversion | ConversionError, source: Path, destination: Path) -> str:
    document = {
        "version": 2 if isinstance(result, Conversion) and result.is_int8 else 1,
        "status": _status(result),
        "source": str(source),
        "destination": str(destination),
        "unverified": result.unverified,
        "file": _file(result) if isinstance(result, Conversion) else None,
        "text": str(result),
        "audit": json.loads(result.report.to_json()) if result.report else None,
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _status(result: Conversion | ConversionError) -> str:
    if isinstance(result, ConversionError):
        return "refused"
    return "unverified" if result.unverified else "verified"


def _file(result: Conversion) -> dict[str, Any]:
    return {
        "dtype": result.policy.dtype,
        "sites": [entry.fields() for entry in result.policy.sites],
        "error": result.error,
        **{name: getattr(result, name) for name in _COUNTS},
        "notes": result.notes,
    }
