"""The errors and warnings that amp raises, and the wording they share."""

from collections.abc import Iterable


class NonFiniteError(FloatingPointError):
    """An inf or NaN appeared where training cannot go on with it."""


class TracingError(TypeError):
    """Traced code did something that would differ from NumPy, or would lose a gradient."""


class DeviceError(RuntimeError):
    """Arrays are on different devices, or their device cannot be used."""


class PrecisionWarning(UserWarning):
    """The result is right, but was not computed in the way that was asked for."""


def unknown_name(what: str, name: object, valid: Iterable[str]) -> ValueError:
    """The error for a name that is not among `valid`. It suggests the nearest one."""
    import difflib

    names = {candidate.lower(): candidate for candidate in valid}
    message = f"unknown {what} {name!r}"
    if nearest := difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4):
        message += f"; did you mean {names[nearest[0]]!r}?"
    else:
        message += "."
    if 0 < len(names) <= 10:
        message += f" Valid: {', '.join(names.values())}."
    return ValueError(message)


def printable(text: str) -> str:
    """Users' names and source must stay text: control characters, newlines aside, become spaces."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
