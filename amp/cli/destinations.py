"""Check and write the documents that a command produces. The name `-` means standard output."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from amp.base.files import write_atomically

STDOUT = "-"

Names = Sequence[str | None]
"""The values of a command's output options. An option that was not given is None."""


def files(names: Names) -> list[Path]:
    return [Path(name) for name in names if name is not None and name != STDOUT]


def check(names: Names, sources: Sequence[str]) -> None:
    """Refuse destinations that cannot be written or are in use, before a long run starts."""
    if names.count(STDOUT) > 1:
        raise ValueError("only one document can go to standard output, so give `-` once")
    taken = {
        Path(part).resolve() for source in sources for part in (source, source.rpartition(":")[0])
    }
    for path in files(names):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: it must be a file in a folder that exists")
        if path.resolve() in taken:
            raise ValueError(f"cannot write {path}: the command uses that file for something else")
        taken.add(path.resolve())


def text_stream(names: Names) -> TextIO:
    """Return the stream for the text report: standard output, unless a document goes there."""
    return sys.stderr if STDOUT in names else sys.stdout


def write(name: str, document: str) -> None:
    contents = document.encode(errors="backslashreplace")
    if name == STDOUT:
        sys.stdout.buffer.write(contents)
        sys.stdout.buffer.flush()
    else:
        write_atomically(name, contents)


def described(name: str) -> str:
    return "standard output" if name == STDOUT else name
