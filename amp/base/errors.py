"""Define the errors and warnings that amp raises, and the wording they share."""

from collections.abc import Iterable


class NonFiniteError(FloatingPointError):
    """An inf or NaN appeared where training cannot go on with it."""

    _is_overflow = False
    """Whether a finite value was too large for its 16-bit format."""


class TracingError(TypeError):
    """Traced code did something that would differ from NumPy, or would lose a gradient."""


class DeviceError(RuntimeError):
    """Arrays are on different devices, or their device cannot be used."""


class PrecisionWarning(UserWarning):
    """The result is right, but was not computed in the way that was asked for."""


def unknown_name(
    what: str, name: object, valid: Iterable[str], most_listed: int = 10
) -> ValueError:
    """Make the error for a name that is not among `valid`. It suggests the nearest one."""
    import difflib

    names = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4)
    hint = f"; did you mean {names[nearest[0]]!r}?" if nearest else "."
    message = f"unknown {what} {name!r}{hint}"
    if 0 < len(names) <= most_listed:
        message += f" Valid: {', '.join(names.values())}."
    return ValueError(message)


def printable(text: str) -> str:
    """Replace control characters other than newlines with spaces, so that text is safe to print."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)
