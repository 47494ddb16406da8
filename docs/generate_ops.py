"""Write ops.md from the declarations and the lists. Run: python docs/generate_ops.py"""

import inspect
from pathlib import Path

import amp
from amp.base.files import write_atomically
from amp.policy.lists import SYNONYMS, built_in
from amp.primitives import PRIMITIVES, Kind, Primitive

PAGE = """# Ops

<!-- Written by generate_ops.py. -->

## `amp.ops`

What NumPy lacks. Each works on plain arrays, where the result keeps their dtype, and in traced
code, where the lists decide. Each rounds once, however it is composed.

{functions}

## Primitives

Every traced call comes down to these. A name in the first column may be written in `allow`, `deny`
and a policy. [How precision is chosen](precision.md) explains the lists.

| Op | float16 | bfloat16 | Gradient |
|---|---|---|---|
{listed}

These only move data, and keep their operand's dtype: {movements}.

These give booleans or indices: {discrete}.

These are in no list, and follow their operands: {unlisted}.
"""


def page() -> str:
    lists = [built_in(dtype) for dtype in ("float16", "bfloat16")]
    ops = sorted(PRIMITIVES.values(), key=lambda op: op.listed_name)

    def row(op: Primitive) -> str:
        name = op.listed_name
        spellings = [name, *(synonym for synonym, target in SYNONYMS.items() if target == name)]
        places = " | ".join(f"{entry[name].list}: {entry[name].reason}" for entry in lists)
        return f"| {_names(spellings)} | {places} | {'yes' if any(op.gradients) else 'zero'} |"

    others = [op for op in ops if op.listed_name not in lists[0]]
    moving = [op for op in others if op.kind is Kind.MOVEMENT]
    return PAGE.format(
        functions="\n\n".join(map(_function, amp.ops.__all__)),
        listed="\n".join(dict.fromkeys(row(op) for op in ops if op not in others)),
        movements=_names([op.name for op in moving]),
        discrete=_names([op.name for op in others if op.discrete]),
        unlisted=_names([op.name for op in others if not op.discrete and op not in moving]),
    )


def _function(name: str) -> str:
    function = getattr(amp.ops, name)
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    contract = (inspect.getdoc(function) or "").partition(">>>")[0].strip()
    return f"**`{name}{signature}`**\n{contract}"


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    write_atomically(Path(__file__).with_name("ops.md"), page().encode())
