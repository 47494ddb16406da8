"""Generate and build the C++ functions that a plan's steps call."""

import ctypes
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from amp.backends.cpu import fused, runtime
from amp.backends.cpu.proofs import proof_source
from amp.backends.fused_source import op_definitions
from amp.base.formats import FLOAT32
from amp.ir.blocks import TILE_COLUMNS
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Chain, Instruction, Kernel, Matmul, PlanStep, kernel_of


class Compiled(NamedTuple):
    """This is a step's kernel as it is run, and the addresses of its functions."""

    kernel: Kernel
    scratch: int
    function: int
    proof: int
    """It is 0 unless the step is a chain that may skip tiles."""


def compile_steps(steps: Iterable[PlanStep]) -> dict[PlanStep, Compiled]:
    """Build one library for all the steps. Those with the same source share a function."""
    kernels = {
        step: _on_blocks(step) if isinstance(step, Chain) else kernel
        for step in steps
        if (kernel := kernel_of(step))
    }
    sources = {
        step: fused.kernel_source(kernel, is_epilogue=isinstance(step, Matmul))
        for step, kernel in kernels.items()
    }
    proofs: dict[PlanStep, str] = {
        x: proof_source(x.kernel) for x in kernels if isinstance(x, Chain) and x.ranges
    }
    results = {x.text: "void" for x in sources.values()} | dict.fromkeys(proofs.values(), "bool")
    ordered = sorted(kernels, key=lambda step: sources[step].text)
    found = _build(results, op_definitions(map(kernels.__getitem__, ordered)))
    return {
        step: Compiled(kernels[step], x.scratch, found[x.text], found.get(proofs.get(step, ""), 0))
        for step, x in sources.items()
    }


def _on_blocks(chain: Chain) -> Kernel:
    """Return a chain's kernel with padded rows for its local values, and its folds' results stored.

    Without the padding, rows of a power of two would share a few cache sets.
    """
    kernel, local = chain.kernel, chain.local
    pitch = (-(-kernel.columns // TILE_COLUMNS) | 1) * TILE_COLUMNS
    padded = ((kernel.rows, pitch), (kernel.columns, 1))
    instructions = [
        i._replace(access=Access(i.access.base, 0, padded))
        if i.access and i.access.base in local
        else i
        for i in kernel.instructions
    ]
    for at, i in enumerate(kernel.instructions if chain.ranges else ()):
        if i.action is Action.FOLD:
            results = Access(Value((kernel.rows,), FLOAT32), 0, ((kernel.rows, 1),))
            instructions.append(Instruction(Action.STORE, FLOAT32, True, (at,), access=results))
    return dataclasses.replace(kernel, instructions=instructions)


def _build(results: dict[str, str], definitions: str) -> dict[str, int]:
    """Compile functions in two halves of like length, and return their addresses.

    Each is given as its text from the parameter list on, and the type of its result.
    """
    texts = sorted(results, key=lambda text: (-len(text), text))
    if not texts:
        return {}
    halves: tuple[list[str], list[str]] = ([], [])
    for i, text in enumerate(texts):
        shorter = min(halves, key=lambda half: sum(map(len, half)))
        shorter.append(f"{fused.EXPORT} {results[text]} kernel_{i}{text}")
    units = ["\n".join([fused.PREAMBLE + definitions, *half]) for half in halves if half]
    library = runtime.start()[0].load("fused", *units)
    addresses = (ctypes.cast(library[f"kernel_{i}"], ctypes.c_void_p) for i in range(len(texts)))
    return {text: address.value or 0 for text, address in zip(texts, addresses, strict=True)}
