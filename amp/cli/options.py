"""Declare the options that `amp audit` and `amp convert` share."""

from typing import Annotated

import typer

from amp.base.formats import NARROW_FORMATS

_DEFAULTS = ", ".join(f"{f.rtol:g} for {f.name}" for f in NARROW_FORMATS)

Rtol = Annotated[
    float | None, typer.Option(help=f"Relative L2 error allowed [default: {_DEFAULTS}].")
]
