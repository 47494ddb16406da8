"""What is declared about an op: how to compute it, and how to differentiate it."""

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.formats import Array
from amp.primitives import promotion


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    """Broadcasts its operands; `scalar` computes one element."""
    REDUCTION = enum.auto()
    """Has the attributes `axis`, a sorted tuple, and `keepdims`; `scalar` folds `x` into `acc`."""
    MOVEMENT = enum.auto()
    """Picks or rearranges the elements of one array, so it never rounds and keeps the dtype."""
    FUSED = enum.auto()
    """Its `reference` is a decomposition into other ops, which runs on tracers as on arrays."""
    OTHER = enum.auto()


class Gradient:
    """One operand's gradient rule: a function of the cotangent `g`, written in NumPy.

    Its other parameters are filled by name, and nothing that it does not name is saved:

    - an operand or attribute of the op, or `out`, the op's result;
    - `indices`, the op's index operands, or `values`, all the operands of a variadic op;
    - `shape` and `position`, of the operand being differentiated, and `shapes`, of them all.

    The rule runs in float32 and its result is rounded once. Broadcasting is undone for it.
    """

    def __init__(self, function: Callable[..., Array], *, single_op: bool = False) -> None:
        self.function = function
        self.needs = tuple(inspect.signature(function).parameters)[1:]
        self.single_op = single_op


def single_op(function: Callable[..., Array]) -> Gradient:
    """Mark a rule in which at most one op rounds, so that op can write 16 bits directly."""
    return Gradient(function, single_op=True)


Rule = Gradient | Callable[..., Array] | None


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """One op. Calling it records it if an operand is a tracer, and otherwise just computes it."""

    name: str
    kind: Kind
    reference: Callable[..., Array]
    """The op in NumPy. It is given 16-bit operands as float32, unless the op is a movement."""
    operands: tuple[str, ...]
    """The names of the operands that hold values. Any that follow them hold indices."""
    gradients: tuple[Gradient | None, ...]
    """A rule for each named operand; None where the gradient is zero."""
    scalar: str | None = None
    """A C++ expression over floats, from which the kernels are generated."""
    identity: str | None = None
    """For a reduction, the C++ value that `acc` starts from."""
    discrete: bool = False
    """The result is a boolean or an index, whatever the operands are."""
    promote: Callable[..., np.dtype] = promotion.common
    """The result's dtype outside autocast. A ufunc is asked instead."""
    variadic: bool = False
    """Any number of operands hold values, and they share one rule."""
    uncast: str | None = None
    """An operand that is only added to the float32 accumulator, so that no list narrows it."""
    keeps_accumulator: bool = False
    """The result is float32 even where the operands are narrowed."""
    listed_as: str | None = None
    """Its name in lists and policies, if that is not its own."""
    tf32_of: "Primitive | None" = None
    """The op that this one is the TF32 variant of. Its gradients' products are in TF32 too."""

    def __call__(self, *operands: Array, **attrs: Any) -> Array:
        for operand in operands:
            if hasattr(operand, "__amp_bind__"):
                return operand.__amp_bind__(self, *operands, **attrs)
        return self.reference(*operands, **attrs)

    def __repr__(self) -> str:
        return self.name

    @property
    def tf32(self) -> bool:
        return self.tf32_of is not None

    @property
    def plain(self) -> "Primitive":
        """The op itself, or for a TF32 variant the op that it varies."""
        return self.tf32_of or self

    @property
    def listed_name(self) -> str:
        return self.listed_as or self.name

    def values(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Those of `operands` that are not indices."""
        return operands if self.variadic else operands[: len(self.operands)]

    def natural_dtype(self, stand_ins: Sequence[Array]) -> np.dtype:
        """The dtype that NumPy would give the result, for operands like these."""
        if isinstance(self.reference, np.ufunc):
            with np.errstate(all="ignore"):
                return self.reference(*stand_ins).dtype
        return np.dtype(np.intp) if self.discrete else self.promote(*stand_ins)

    def gradient(self, position: int) -> Gradient | None:
        if self.variadic:
            return self.gradients[0]
        return self.gradients[position] if position < len(self.gradients) else None


PRIMITIVES: dict[str, Primitive] = {}
"""The ops that a user can meet in a graph or a list, by name."""


def declare(
    name: str,
    reference: Callable[..., Array],
    *,
    kind: Kind = Kind.OTHER,
    operands: str = "x",
    vjp: Rule | Sequence[Rule] = (),
    **fields: Any,
) -> Primitive:
    """Declare an op. `vjp` is a rule, or one for each of the space-separated `operands`."""
    rules = vjp if isinstance(vjp, Sequence) else (vjp,)
    gradients = tuple(r if r is None or isinstance(r, Gradient) else Gradient(r) for r in rules)
    op = Primitive(name, kind, reference, (*operands.split(),), gradients, **fields)
    if gradients or kind is not Kind.FUSED:
        PRIMITIVES[name] = op
    return op


def fused(name: str, decomposition: Callable[..., Array], **fields: Any) -> Primitive:
    """Declare an op that is made of others, which run in float32, and whose result is rounded once.

    A backend may have one kernel for it, and otherwise runs the decomposition. A fused op with no
    `vjp` is a part of another's decomposition or gradient rule. It is in no list, and whatever
    records or differentiates it sees the decomposition.
    """
    return declare(name, decomposition, kind=Kind.FUSED, promote=promotion.inexact, **fields)
