"""`amp audit`."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from amp.api import audit_calls, signature_of
from amp.auditor.text import policy_text
from amp.base.arguments import Arguments
from amp.base.files import write_atomically
from amp.base.formats import NARROW_NAMES
from amp.cli.failures import reported
from amp.cli.inputs import as_call, load_call
from amp.cli.models import audit_file, is_model_file
from amp.cli.options import Rtol
from amp.cli.progress import progress_bar
from amp.cli.targets import load_model


def audit(
    target: Annotated[
        str,
        typer.Argument(
            help="FILE.py:FUNCTION or package.module:FUNCTION. It is the model, or it takes no "
            "arguments and returns a torch.nn.Module. Or MODEL.onnx."
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            help="A .npz or .safetensors file of arrays by argument name, a .npy file, or a "
            "FILE.py:FUNCTION that returns the arguments. Repeat it for more batches."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help=f"{NARROW_NAMES} [default: the decorator's].")
    ] = None,
    level: Annotated[
        str | None, typer.Option(help="OD, O1 or O2 [default: the decorator's].")
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="A policy to audit the model under.")] = None,
    grad: Annotated[
        bool, typer.Option("--grad", help="Check the parameters' gradients too.")
    ] = False,
    keep_fp32: Annotated[
        list[str] | None,
        typer.Option(help="With --grad: a glob of parameters to store in float32."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="ONNX, without --inputs: the shape of a made-up input, as ids=1,128."),
    ] = None,
    keep_io_types: Annotated[
        bool, typer.Option(help="ONNX: judge it with float32 inputs and outputs, or 16-bit ones.")
    ] = True,
    rtol: Rtol = None,
    headroom: Annotated[float, typer.Option(help="Fail within this factor of overflow.")] = 2,
    json: Annotated[Path | None, typer.Option(help="Write the report here, as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the report here, as a page.")] = None,
    write_policy: Annotated[
        Path | None, typer.Option(help="Write the fix here, and exit 0 if it passes.")
    ] = None,
) -> None:
    """Name the line that breaks in 16 bits, and write the fix."""
    with reported():
        written = [json, html, write_policy]
        check_destinations(written, [target, *(inputs or ())])
        check_destinations([json, html], [str(policy)] if policy else [])
        options: dict[str, Any] = {"dtype": dtype, "level": level, "policy": policy}
        # What the model prints is not the report.
        with contextlib.redirect_stdout(sys.stderr), progress_bar() as progress:
            options |= {"rtol": rtol, "headroom": headroom, "progress": progress}
            if is_model_file(target):
                if grad or keep_fp32:
                    raise ValueError("an ONNX model is only run forward, so it takes no --grad")
                options["keep_io_types"] = keep_io_types
                report = audit_file(target, inputs or [], shape or [], written, **options)
            elif shape or not keep_io_types:
                raise ValueError("--shape and --no-keep-io-types are for ONNX models")
            else:
                model, calls = _load(target, inputs or [])
                report = audit_calls(model, calls, grad=grad, keep_fp32=keep_fp32 or (), **options)
        text = Text(str(report))
        text.highlight_regex(r"\AFAIL|(?m:^ +\^+$)", "bold red")
        text.highlight_regex(r"\APASS", "bold green")
        Console(soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto").print(
            text
        )
        if json:
            report.to_json(json)
        if html:
            report.to_html(html)
        if write_policy and report.policy:
            write_atomically(write_policy, policy_text(report).encode())
            print(f"Wrote the policy to {write_policy}.")
        elif write_policy:
            print(f"Did not write {write_policy}, since no policy passes.")
    raise typer.Exit(0 if report.passed or (write_policy and report.policy) else 1)


def _load(target: str, inputs: list[str]) -> tuple[Any, Sequence[Arguments]]:
    """The model, and the arguments of each batch."""
    model, example = load_model(target)
    signature = signature_of(model)
    if inputs:
        return model, [load_call(source, signature) for source in inputs]
    if example is None:
        raise ValueError("give the model's arguments with --inputs")
    return model, [as_call(example, target, signature)]


def check_destinations(destinations: list[Path | None], sources: list[str]) -> None:
    """Before the audit, which may be long."""
    taken = {
        Path(part).resolve() for source in sources for part in (source, source.rpartition(":")[0])
    }
    for path in filter(None, destinations):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: the command uses that file for something else")
        taken.add(path.resolve())
