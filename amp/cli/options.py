"""Declare the options that `amp audit` and `amp convert` share."""

from typing import Annotated, Any

import typer

from amp.auditor.metrics import BUILT_IN
from amp.base.formats import NARROW_FORMATS
from amp.base.recipes import ROUNDINGS

_DEFAULTS = ", ".join(
    [f"{metric.rtol:g} for {name}" for name, metric in BUILT_IN.items() if metric.rtol]
    + [f"else {' and '.join(f'{f.rtol:g} in {f.name}' for f in NARROW_FORMATS)}"]
)


def document_option(purpose: str) -> Any:
    """Declare an option that names a file to write. It is a string, since `./-` is not `-`."""
    return typer.Option(metavar="FILE", help=f"{purpose} `-` is standard output.")


Inputs = Annotated[
    list[str] | None,
    typer.Option(
        help="A .npz or .safetensors file of arrays by argument name, a .npy file, or a "
        "FILE.py:FUNCTION that returns the arguments. Repeat it for more batches."
    ),
]
Json = Annotated[str | None, document_option("Write the report here, as JSON.")]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict",
        help="ONNX: exit 1 if anything is left unverified, such as a branch that no input enters.",
    ),
]
KeepIoTypes = Annotated[
    bool, typer.Option(help="ONNX: keep float32 inputs and outputs, or make them 16-bit too.")
]
Matmul = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RECIPES",
        help="Find the matmuls that can go below 16 bits. Give a recipe, or several from the "
        f"narrowest to the widest, as in nvfp4,int8: {', '.join(ROUNDINGS)}.",
    ),
]
Headroom = Annotated[float, typer.Option(help="Fail a value within this factor of overflow.")]
Rtol = Annotated[float | None, typer.Option(help=f"The error allowed [default: {_DEFAULTS}].")]
Metric = Annotated[
    str | None,
    typer.Option(
        help=f"How an error is measured: {', '.join(BUILT_IN)}, or a FILE.py:FUNCTION that takes "
        "the reference and the result [default: l2]."
    ),
]
