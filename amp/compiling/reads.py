"""Find in a function's bytecode which names it reads, and how far into each one it looks.

cfg["lr"] * model.head.scale    ->    cfg: (Item("lr"),)    model: ("head", "scale")
len(vocab), log.append(x)       ->    vocab: (End.LENGTH,)  log: ("append",)
scale(cfg)                      ->    scale: ()             cfg: ()
"""

import dis
import enum
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

_VARIABLES = {
    "LOAD_CLASSDEREF",
    "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF",
    "LOAD_GLOBAL",
    "LOAD_NAME",
}
_ATTRIBUTES = {"IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_SINGLE_LOADS = {*_VARIABLES, *_CONSTANTS, "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"}
_FILLERS = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"}
_REFLECTION = {
    *("__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "getattr", "getmembers"),
    *("hasattr", "methodcaller", "tree_flatten", "tree_leaves", "tree_map", "vars"),
}


@dataclass(frozen=True)
class Item:
    key: Any


class End(enum.Enum):
    LENGTH = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    SET_ITEM = enum.auto()


Access = tuple[str | Item | End, ...]
"""The attributes and items that are taken from a value. Any use may be made of what they reach."""


@dataclass
class Reads:
    """These are the reads of one function's code, and of the functions that it defines."""

    globals: list[tuple[str, Access]] = field(default_factory=list)
    cells: list[tuple[str, Access]] = field(default_factory=list)
    attributes: list[tuple[str, Access]] = field(default_factory=list)
    """What is taken from an object that is known only when the code runs, such as `self`."""
    imports: list[str] = field(default_factory=list)
    """The name of a relative import starts with its dots."""
    names: set[str] = field(default_factory=set)
    reflects: bool = False
    """It may read attributes that it does not name."""


@dataclass
class _Op:
    name: str
    value: Any
    offset: int
    is_join: bool = False
    """Another branch leads here, so the stack may hold something else."""


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    reads = Reads()
    for part in _nested(code):
        reads.names.update(part.co_names)
        _scan(_ops(part), reads)
        if "globals" in part.co_names:
            reads.globals += [(name, ()) for name in part.co_consts if type(name) is str]
    return reads


def passes_nothing(frame: FrameType) -> bool:
    """Return whether the call that `frame` is making has no arguments, or a last one of None."""
    *ops, call = itertools.takewhile(lambda op: op.offset <= frame.f_lasti, _ops(frame.f_code))
    if not call.name.startswith("CALL"):  # Python 3.11 may make the call from its PRECALL
        ops, call = [*ops, call], _ops(frame.f_code)[len(ops) + 1]
    if call.name == "CALL_KW":
        ops.pop()
    attributes = []
    while ops[-1].name == "LOAD_ATTR":
        attributes.append(ops.pop().value)
    if not call.value or ops[-1].name not in _SINGLE_LOADS:
        return not call.value
    value = ops[-1].value
    if ops[-1].name not in _CONSTANTS:
        value = frame.f_locals.get(value, frame.f_globals.get(value))
    return functools.reduce(lambda x, name: getattr(x, name, None), attributes[::-1], value) is None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _ops(code: CodeType) -> list[_Op]:
    """Return the instructions that do something, with padding so that a pattern can look ahead."""
    ops, is_join = [], False
    for x in dis.get_instructions(code):
        is_join |= x.is_jump_target
        if x.opname not in _FILLERS:
            name = "BINARY_SUBSCR" if (x.opname, x.argrepr) == ("BINARY_OP", "[]") else x.opname
            ops.append(_Op(name, x.argval, x.offset, is_join))
            is_join = False
    return ops + [_Op("", None, len(code.co_code), is_join=True)] * 3


def _scan(ops: list[_Op], reads: Reads) -> None:
    end = 0
    for i, op in enumerate(ops):
        is_load = op.name in _VARIABLES or op.name in _ATTRIBUTES
        if op.name == "MATCH_CLASS":
            reads.reflects = True
        elif op.name == "IMPORT_NAME":
            level = ops[i - 2].value
            reads.imports.append("." * (level if type(level) is int else 0) + op.value)
        elif is_load and op.value in _REFLECTION:
            name = _literal_attribute(ops, i)
            reads.attributes += [(name, ())] if name else []
            reads.reflects |= not name
        if not is_load or i < end:
            continue
        access, end = _access(ops, i + 1)
        has_root = op.name in _VARIABLES or ops[i - 1].name in _SINGLE_LOADS
        before = ops[i - 1 if op.name in _VARIABLES else i - 2]
        if has_root and _is(before, "LOAD_GLOBAL", "len") and _is(ops[end], "CALL", 1):
            access = (*access, End.LENGTH)
        if op.name in _ATTRIBUTES:
            reads.attributes.append((op.value, access))
        else:
            (reads.cells if "DEREF" in op.name else reads.globals).append((op.value, access))


def _access(ops: list[_Op], i: int) -> tuple[Access, int]:
    """Return what the instructions from `i` on take from the top of the stack, and their end."""
    steps: list[str | Item | End] = []
    while not (op := ops[i]).is_join:
        then = "" if ops[i + 1].is_join else ops[i + 1].name
        if op.name in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(op.value)
            i += 1
            if op.value == "get" and _is_literal_argument(ops, i, 1):
                return (*steps, Item(ops[i].value)), i
        elif op.name in _CONSTANTS and then == "BINARY_SUBSCR":
            steps.append(Item(op.value))
            i += 2
        elif op.name in _SINGLE_LOADS and then == "STORE_SUBSCR":
            return (*steps, End.SET_ITEM), i
        elif op.name == "STORE_ATTR":
            return (*steps, End.SET_ATTRIBUTE), i
        else:
            break
    return tuple(steps), i


def _literal_attribute(ops: list[_Op], i: int) -> str | None:
    """Return the name in a call like `getattr(x, "name", default)` that starts at `i`."""
    if ops[i].value not in ("getattr", "hasattr") or ops[i + 1].name not in _SINGLE_LOADS:
        return None
    _, end = _access(ops, i + 2)
    return ops[end].value if _is_literal_argument(ops, end, 2) else None


def _is_literal_argument(ops: list[_Op], i: int, count: int) -> bool:
    """Return whether `i` loads a constant as a call's `count`th argument, with at most one more."""
    has_default = ops[i + 1].name in _SINGLE_LOADS and _is(ops[i + 2], "CALL", count + 1)
    is_last = _is(ops[i + 1], "CALL", count)
    return ops[i].name in _CONSTANTS and not ops[i].is_join and (is_last or has_default)


def _is(op: _Op, name: str, value: Any) -> bool:
    return op.name == name and op.value == value and not op.is_join
