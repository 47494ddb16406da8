"""`amp audit` for a model that is a file."""

import os
import re
from pathlib import Path
from typing import Any

from amp.auditor.report import Report
from amp.cli.inputs import load_batch


def is_model_file(target: str) -> bool:
    name = target.lower()
    return name.endswith(".onnx") or (os.path.isfile(target) and not name.endswith(".py"))


def audit_file(
    path: str,
    inputs: list[str],
    shapes: list[str],
    destinations: list[Path | None],
    *,
    rtol: float | None,
    headroom: float,
    **options: Any,
) -> Report:
    from amp.interop.onnx.job import Job

    batches, sizes = [(x, load_batch(x)) for x in inputs], dict(map(_shape, shapes))
    job = Job(path, **options)
    for destination in filter(None, destinations):
        job.source.protect(destination)
    return job.audit(batches, sizes, rtol, headroom).report


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition("=")
    if not name.strip() or not re.fullmatch(
        r"[\[(]?\s*(\d+\s*([,x]\s*|(?!\s*\d)))*[\])]?", sizes.strip()
    ):
        raise ValueError(f"--shape takes NAME=SIZE,SIZE,..., as in input_ids=1,128; not {text!r}")
    return name.strip(), list(map(int, re.findall(r"\d+", sizes)))
