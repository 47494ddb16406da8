"""Write files so that a reader sees the old contents or the new, never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def write_atomically(path: FilePath, contents: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(contents)


def sync(path: Path) -> None:
    """Wait until a file that was written and closed is on the disk."""
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a scratch file, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        scratch.touch(exist_ok=False)
        try:
            mode = (target if target.exists() else scratch).stat().st_mode
            yield scratch
            sync(scratch)
            scratch.chmod(mode)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
