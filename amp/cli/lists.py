"""Implement `amp lists`."""

import textwrap
from collections.abc import Mapping
from typing import Annotated

import typer

from amp.base.formats import NARROW_FORMATS, NARROW_NAMES, format_named, is_narrow
from amp.cli.failures import reported
from amp.policy import Policy
from amp.policy.lists import LIST_NAMES, Listing, built_in, op_name

_MEANINGS = {"allow": "16 bits", "deny": "float32", "follow": "the widest operand's precision"}


def lists(
    op: Annotated[str | None, typer.Argument(help="One op, such as exp [default: all].")] = None,
    dtype: Annotated[str | None, typer.Option(help=f"{NARROW_NAMES} [default: each].")] = None,
    framework: Annotated[str, typer.Option(help="Whose ops: numpy, onnx or torch.")] = "numpy",
) -> None:
    """Show which list an op is in, and why."""
    with reported():
        formats = NARROW_FORMATS if dtype is None else (format_named(dtype),)
        if not is_narrow(formats[0].dtype):
            raise ValueError(f"float32 has no lists; choose {NARROW_NAMES}")
        framework = Policy(framework=framework).framework
        for low in formats:
            listings = built_in(low.name, framework)
            if op is None:
                print(_whole(low.name, listings))
            else:
                op = op_name(op, framework)
                name, reason = listings[op]
                print(f"{op} in {low.name}: {name} ({_MEANINGS[name]}). Reason: {reason}.")


def _whole(dtype: str, listings: Mapping[str, Listing]) -> str:
    lines = []
    for name in LIST_NAMES:
        lines.append(f"{dtype} {name}: {_MEANINGS[name]}")
        groups: dict[str, list[str]] = {}
        for op, listed in listings.items():
            if listed.list == name:
                groups.setdefault(listed.reason, []).append(op)
        for reason, ops in groups.items():
            lines += textwrap.wrap(f"  {reason}: {', '.join(ops)}", 100, subsequent_indent=" " * 6)
    return "\n".join(lines)
