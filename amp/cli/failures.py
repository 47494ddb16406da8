"""Turn an exception into one message and exit status 2."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

import typer

from amp.base.errors import TracingError, printable
from amp.base.sites import is_library, is_standard_library


@contextlib.contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        said = "\n".join([_describe(error), *getattr(error, "__notes__", ())])
        print(f"amp: {printable(said)}", file=sys.stderr)
        raise typer.Exit(2) from None


def _describe(error: BaseException) -> str:
    if isinstance(error, TracingError):  # it names its line already
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}"
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)
    ]
    if frames:
        last = frames[-1]
        where = f"{os.path.basename(last.filename)}:{last.lineno} in {last.name}"
        return f"{where}: {type(error).__name__}: {error}" + f"\n    {last.line}" * bool(last.line)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _is_users(file: str) -> bool:
    if f"site-packages{os.sep}torch{os.sep}" in file:
        return False
    return not (file.startswith("<") or is_standard_library(file) or is_library(file))
