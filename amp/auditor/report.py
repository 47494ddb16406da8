"""Define `Report`, the public result of an audit."""

from amp.auditor import document, text
from amp.auditor.outcome import Outcome
from amp.base.files import FilePath, write_atomically


class Report(Outcome):
    """Says whether a model is safe in a 16-bit format, and if not, why and how to fix it.

    Print it to read it. docs/api.md lists its public attributes.
    """

    def __repr__(self) -> str:
        return text.render(self)

    def to_json(self, path: FilePath | None = None) -> str:
        """Return the report as JSON.

        Args:
            path: If given, the text is also written there, atomically.

        Raises:
            OSError: The file cannot be written.
        """
        return _written(document.render(self), path)

    def to_html(self, path: FilePath | None = None) -> str:
        """Return the report as one self-contained page. `path` is as in `to_json`."""
        from amp.auditor import page

        return _written(page.render(self), path)


def _written(contents: str, path: FilePath | None) -> str:
    if path is not None:
        write_atomically(path, contents.encode(errors="backslashreplace"))
    return contents
