"""Writing a file so that a reader sees the old contents or the new, never a part."""

import os
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], contents: bytes) -> None:
    target = Path(path).resolve()
    scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        scratch.unlink(missing_ok=True)
