"""Show an audit's progress as a bar on the terminal."""

import contextlib
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from amp.auditor.trials import PROGRESS
from amp.tracing.context import setting


@contextlib.contextmanager
def progress_bar() -> Iterator[None]:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=None)
    told = setting(PROGRESS, lambda doing, n: bar.update(task, description=f"Run {n}: {doing}"))
    # What the model prints goes to stderr, so that stdout holds only the report.
    with contextlib.redirect_stdout(sys.stderr), bar, told:
        yield
