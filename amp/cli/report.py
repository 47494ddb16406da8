"""Implement `amp report`."""

import os
from typing import Annotated

import typer

from amp.base.errors import printable
from amp.cli import destinations
from amp.cli.failures import reported


def report(
    log: Annotated[str, typer.Argument(help="The file that an amp.Monitor wrote.")],
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page with the curves; - is stdout.")
    ] = None,
) -> None:
    """Say what went wrong in a training run, and what to change."""
    from amp.optim.monitor import diagnosis, page, text
    from amp.optim.monitor.log import read

    with reported():
        destinations.check([html], [log])
        run = read(log)
        findings = diagnosis.diagnose(run)
        stream = destinations.text_stream([html])
        print(printable(text.render(run, findings)), file=stream)
        if html is not None:
            destinations.write(html, page.render(os.path.basename(log), run, findings))
            print(f"Wrote the page to {destinations.described(html)}.", file=stream)
