"""Read from a function's bytecode which attribute an instruction looks up."""

import bisect
import dis
import functools
from types import CodeType

_LOOK_UPS = ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")


@functools.lru_cache(maxsize=4096)
def looked_up_at(code: CodeType, offset: int) -> tuple[str, bool] | None:
    """Return the attribute's name and whether it is called at once, or None if there is none.

    What a module's top level makes outlives the traced call, so its look-ups do not count.
    """
    instructions = list(dis.get_instructions(code))
    at = bisect.bisect_right(instructions, offset, key=lambda x: x.offset) - 1
    found, *later = instructions[at:]
    if found.opname not in _LOOK_UPS or code.co_name == "<module>":
        return None
    # A call's source begins where that of its function does.
    outer = next((x for x in later if _start(x) == _start(found) and x.opname != "PUSH_NULL"), None)
    is_called = outer is not None and ("CALL" in outer.opname or outer.opname == "KW_NAMES")
    return found.argval, is_called and None not in _start(found)


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else (None, None)
