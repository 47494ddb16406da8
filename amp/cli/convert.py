"""Implement `amp convert`."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from amp.base.formats import NARROW_NAMES
from amp.cli import destinations
from amp.cli.failures import reported
from amp.cli.inputs import load_batch
from amp.cli.options import Headroom, Inputs, Json, KeepIoTypes, Metric, Rtol, Strict
from amp.cli.progress import progress_bar
from amp.cli.targets import load_metric


def convert(
    source: Annotated[Path, typer.Argument(help="The ONNX model, which is only read.")],
    destination: Annotated[str, typer.Argument(help="Where to write the new model.")],
    inputs: Inputs = None,
    dtype: Annotated[
        str | None, typer.Option(help=f"{NARROW_NAMES} [default: the policy's, or float16].")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(help="A policy to start from, as `amp audit` writes it.")
    ] = None,
    matmul: Annotated[
        str | None,
        typer.Option(
            metavar="int8",
            help="Run the matmuls with a weight on integer kernels, and the rest in float32.",
        ),
    ] = None,
    metric: Metric = None,
    rtol: Rtol = None,
    headroom: Headroom = 2,
    keep_io_types: KeepIoTypes = True,
    strict: Strict = False,
    json: Json = None,
) -> None:
    """Write a 16-bit or an int8 copy of an ONNX model, and verify it.

    With --inputs, what would break stays in float32 and the written file is verified.
    """
    with reported(), _unwinding_when_terminated():
        from amp.interop.onnx import conversion, document, writing
        from amp.interop.onnx.job import Job

        if destination == destinations.STDOUT:
            raise ValueError("the model cannot go to standard output; name a file for it")
        destinations.check([destination, json], [*(inputs or ()), str(policy or "")])
        path = Path(destination)
        result: conversion.Conversion | conversion.ConversionError
        try:
            with progress_bar():
                batches = [(x, load_batch(x)) for x in inputs or ()]
                job = Job(source, dtype, None, policy, keep_io_types, matmul)
                destinations.check([json], [str(writing.data_file(path))])
                for file in destinations.files([json]):
                    job.source.protect(file)
                result = conversion.convert(
                    job,
                    path,
                    batches,
                    metric=load_metric(metric),
                    rtol=rtol,
                    headroom=headroom,
                    strict=strict,
                )
        except conversion.ConversionError as refusal:
            result = refusal
        print(result, file=destinations.text_stream([json]))
        if json:
            destinations.write(json, document.render(result, source, path))
    raise typer.Exit(1 if isinstance(result, conversion.ConversionError) else 0)


@contextlib.contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that the draft file, which may be gigabytes, is removed."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
