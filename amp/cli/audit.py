"""Implement `amp audit`."""

import inspect
import os
import re
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from amp import api
from amp.auditor.matmul_plan import parse_list
from amp.auditor.options import Options
from amp.auditor.report import Report
from amp.auditor.text import policy_text
from amp.base.formats import NARROW_NAMES
from amp.cli import destinations
from amp.cli.failures import reported
from amp.cli.inputs import as_call, load_batch, load_call
from amp.cli.options import (
    Headroom,
    Inputs,
    Json,
    KeepIoTypes,
    Matmul,
    Metric,
    Rtol,
    Strict,
    document_option,
)
from amp.cli.progress import progress_bar
from amp.cli.targets import load_metric, load_model, pretrained_name

_MODEL_FILE = r"(config|index|map|merges|tokenizer|tokens|vocab)\.\w+$|\.(model|safetensors)$"
"""Matches the files of a Hugging Face model's folder, which no report may replace."""


def audit(
    target: Annotated[
        str,
        typer.Argument(
            help="FILE.py:FUNCTION or package.module:FUNCTION. It is the model, or it takes no "
            "arguments and returns a torch.nn.Module. Or MODEL.onnx. Or a Hugging Face model, as "
            "hf:NAME or its folder."
        ),
    ],
    inputs: Inputs = None,
    text: Annotated[
        Path | None, typer.Option(help="Hugging Face: a file of prompts, one on each line.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"{NARROW_NAMES}, or with --matmul float32 [default: the decorator's]."),
    ] = None,
    level: Annotated[
        str | None,
        typer.Option(
            help="OD, O1 or O2. In PyTorch, O1 is torch.autocast and O2 is a model cast to 16 "
            "bits [default: the decorator's, or O2 for a model that is cast already]."
        ),
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="A policy to audit the model under.")] = None,
    grad: Annotated[
        bool, typer.Option("--grad", help="Check the parameters' gradients too.")
    ] = False,
    keep_fp32: Annotated[
        list[str] | None,
        typer.Option(help="With --grad: a glob of parameters to store in float32."),
    ] = None,
    frozen: Annotated[
        list[str] | None,
        typer.Option(help="With --grad: a glob of parameters that are not trained."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="ONNX, without --inputs: the shape of a made-up input, as ids=1,128."),
    ] = None,
    keep_io_types: KeepIoTypes = True,
    matmul: Matmul = None,
    metric: Metric = None,
    rtol: Rtol = None,
    headroom: Headroom = 2,
    strict: Strict = False,
    json: Json = None,
    html: Annotated[str | None, document_option("Write the report here, as a page.")] = None,
    write_policy: Annotated[
        str | None, document_option("Write the fix here, and exit 0 if it passes.")
    ] = None,
) -> None:
    """Name the line that breaks in 16 bits, and write the fix."""
    with reported():
        recipes = parse_list(",".join(matmul)) if matmul else None
        written = [json, html, write_policy]
        pretrained = pretrained_name(target)
        in_folder = map(str, Path(pretrained).glob("*.*")) if pretrained else ()
        model_files = [name for name in in_folder if re.search(_MODEL_FILE, name)]
        destinations.check(written, [target, *(inputs or ()), str(text or ""), *model_files])
        if text and (inputs or not pretrained):
            raise ValueError("--text gives a Hugging Face model's prompts, in place of --inputs")
        destinations.check([json, html], [str(policy)] if policy else [])
        unverified: list[str] = []
        with progress_bar():
            if not pretrained and _is_model_file(target):
                if grad or keep_fp32 or frozen:
                    raise ValueError("an ONNX model is only run forward, so it takes no --grad")
                from amp.interop.onnx.job import Job

                batches = [(x, load_batch(x)) for x in inputs or ()]
                shapes = dict(map(_shape, shape or ()))
                job = Job(target, dtype, level, policy, keep_io_types, recipes)
                for destination in destinations.files(written):
                    job.source.protect(destination)
                report, _, unverified = job.audit(
                    batches, shapes, rtol, headroom, load_metric(metric)
                )
            elif shape or strict or not keep_io_types:
                raise ValueError("--shape, --strict and --no-keep-io-types are for ONNX models")
            else:
                options: dict[str, Any] = {"dtype": dtype, "level": level, "policy": policy}
                options |= {"matmul": recipes}
                options |= {"rtol": rtol, "headroom": headroom, "metric": load_metric(metric)}
                options |= {"grad": grad, "keep_fp32": keep_fp32 or (), "frozen": frozen or ()}
                if pretrained:
                    report = _audit_pretrained(pretrained, text, inputs or [], Options(**options))
                else:
                    model, calls = _load(target, inputs or [])
                    report = api.audit(model, batches=calls, **options)
        stream = destinations.text_stream(written)
        _show(report, stream)
        if json:
            destinations.write(json, report.to_json())
        if html:
            destinations.write(html, report.to_html())
        if write_policy and report.policy:
            destinations.write(write_policy, policy_text(report))
            print(f"Wrote the policy to {destinations.described(write_policy)}.", file=stream)
        elif write_policy:
            unwritten = "a policy" if write_policy == destinations.STDOUT else write_policy
            print(f"Did not write {unwritten}, since no policy passes.", file=stream)
    if strict and unverified:
        print("FAIL: --strict allows nothing to be left unverified.", file=stream)
        raise typer.Exit(1)
    raise typer.Exit(0 if report.passed or (write_policy and report.policy) else 1)


def _show(report: Report, stream: TextIO) -> None:
    text = Text(str(report))
    text.highlight_regex(r"\AFAIL|(?m:^ +\^+$)", "bold red")
    text.highlight_regex(r"\APASS(?=:)", "bold green")
    text.highlight_regex(r"\APASS(?!:)|WARNING", "bold yellow")
    plain = os.environ.get("NO_COLOR")
    Console(file=stream, soft_wrap=True, color_system=None if plain else "auto").print(text)


def _audit_pretrained(name: str, text: Path | None, inputs: list[str], options: Options) -> Report:
    from amp.interop.pretrained.auditing import Pretrained

    model = Pretrained(name, text)
    calls = [load_call(source, model.signature) for source in inputs]
    names = model.signature.parameters
    batches = [dict(zip(names, call.args, strict=False)) | call.kwargs for call in calls]
    return model.audit(batches, options)


def _load(target: str, inputs: list[str]) -> tuple[Any, list[inspect.BoundArguments]]:
    """Load the model, and bind the arguments of each batch to its signature."""
    model, example = load_model(target)
    signature = api.signature_of(model)
    if inputs:
        return model, [load_call(source, signature) for source in inputs]
    if example is None:
        raise ValueError("give the model's arguments with --inputs")
    return model, [as_call(example, target, signature)]


def _is_model_file(target: str) -> bool:
    name = target.lower()
    return name.endswith(".onnx") or (os.path.isfile(target) and not name.endswith(".py"))


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = map(str.strip, text.rpartition("="))
    if not name or not re.fullmatch(r"[\[(]?\s*(\d+\s*([,x]\s*|(?!\s*\d)))*[\])]?", sizes):
        raise ValueError(f"--shape takes NAME=SIZE,SIZE,..., as in input_ids=1,128; not {text!r}")
    return name, list(map(int, re.findall(r"\d+", sizes)))
