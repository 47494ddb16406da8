"""A policy's entry for particular places in the user's source."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from amp.ir.errors import unknown_name
from amp.ir.sites import Site
from amp.policy.lists import op_name

_KEYS = ("function", "op", "source")


@dataclass(frozen=True)
class SiteEntry:
    """Keeps in float32 the ops written in `function`, narrowed down by `op` and `source`.

    It holds no line number, so it survives edits elsewhere in the file.
    """

    function: str
    op: str | None = None
    source: str | None = None
    """The op's expression or its whole line. Spacing and a trailing comment do not count."""

    @classmethod
    def parse(cls, entry: object) -> "SiteEntry":
        if isinstance(entry, SiteEntry):
            return entry
        if not isinstance(entry, Mapping):
            raise ValueError(f"a site is a mapping of {', '.join(_KEYS)}; got {entry!r}")
        for key, text in entry.items():
            if key not in _KEYS:
                raise unknown_name("site key", key, _KEYS)
            if not isinstance(text, str | None):
                raise ValueError(f"a site's {key} must be text; put quotes around {text!r}")
        if not entry.get("function"):
            raise ValueError(f"the site {dict(entry)!r} names no function")
        op = op_name(entry["op"]) if entry.get("op") else None
        return cls(entry["function"], op, entry.get("source") or None)

    def fields(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in _KEYS if getattr(self, key) is not None}

    def __str__(self) -> str:
        return ", ".join(f"{key}: {text}" for key, text in self.fields().items())


@functools.lru_cache(maxsize=1 << 14)
def matches(entry: SiteEntry, op: str, site: Site) -> bool:
    return (
        entry.op in (None, op)
        and f".{site.function}".endswith(f".{entry.function}")
        and (
            entry.source is None
            or _bare(entry.source) in (_bare(site.expression), _bare(site.line_text))
        )
    )


def _bare(source: str) -> str:
    return re.sub(r"\s+#[^'\"]*$|\s+", "", source)
