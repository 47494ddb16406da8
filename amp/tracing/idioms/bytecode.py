"""Read from a function's bytecode whether it calls what it looks up, or does more with it."""

import bisect
import dis
import functools
import itertools
from collections.abc import Sequence
from types import CodeType

_CALLS = ("CALL", "BINARY_SUBSCR", "BINARY_SLICE")
_NAMES = ("LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL")


def called_at(code: CodeType, offset: int) -> str | None:
    """Return the attribute that an instruction looks up only to call it, if it does."""
    instructions, at = _at(code, offset)
    is_attribute = at >= 0 and instructions[at].opname in ("LOAD_ATTR", "LOAD_METHOD")
    return instructions[at].argval if is_attribute and _is_called(instructions, at) else None


def imported_at(code: CodeType, offset: int) -> str | None:
    """Return the name that an instruction imports, if the function does nothing but call it."""
    instructions, at = _at(code, offset)
    if at < 0 or instructions[at].opname != "IMPORT_FROM":
        return None
    return instructions[at].argval if is_only_called(code, instructions[at + 1].argval) else None


def _at(code: CodeType, offset: int) -> tuple[list[dis.Instruction], int]:
    """Find an instruction. None of a module's top level counts: what that makes outlives a call."""
    instructions = [] if code.co_name == "<module>" else _instructions(code)
    return instructions, bisect.bisect_right(instructions, offset, key=lambda x: x.offset) - 1


@functools.lru_cache(maxsize=4096)
def is_only_called(code: CodeType, name: str) -> bool:
    """Return whether a function, and each one inside it, reads a variable only to call it."""
    is_named = name in (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    instructions = _instructions(code) if is_named else []
    return all(
        _is_called(instructions, at)
        for at, x in enumerate(instructions)
        if x.opname.startswith(_NAMES)
        and name in (x.argval if type(x.argval) is tuple else [x.argval])
        if x.opname == "LOAD_DEREF" or name not in code.co_cellvars  # The rest build closures.
    ) and all(is_only_called(x, name) for x in code.co_consts if isinstance(x, CodeType))


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


def _is_called(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Return whether a value is called or subscripted at once, or is what `map` calls."""
    found, before = instructions[at], instructions[max(at - 2, 0) : at]
    if found.opname == "LOAD_METHOD" or any(x.argval == "map" for x in before):
        return True
    # The first larger expression that begins at the same place is the one that uses it.
    start, later = _start(found), itertools.islice(instructions, at + 1, None)
    user = next((x for x in later if _start(x) == start and x.positions != found.positions), None)
    if None in start or user is None:
        return False
    parts = (x for x in itertools.chain([user], later) if x.positions == user.positions)
    return any(x.opname.startswith(_CALLS) or x.argrepr == "[]" for x in parts)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else (None, None)
