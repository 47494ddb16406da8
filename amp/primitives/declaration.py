"""A primitive declares an op: how to compute it, the type of its result, and its gradients."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.base.formats import Array, widened
from amp.primitives import promotion, shapes


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    """It broadcasts its operands, and `scalar` computes one element."""
    REDUCTION = enum.auto()
    """It takes `axis`, a sorted tuple, and `keepdims`. Its `scalar` folds `x` into `acc`."""
    MOVEMENT = enum.auto()
    """It picks or rearranges the elements of one array, so it never rounds."""
    FUSED = enum.auto()
    """Its `reference` is a decomposition into other ops, which runs on tracers as on arrays."""
    OTHER = enum.auto()


class Gradient:
    """A gradient rule gives one operand's gradient from the cotangent `g`, in NumPy code.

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


GradientRule = Gradient | Callable[..., Array] | None


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """A primitive is one op. Calling it binds it if an operand is a tracer, or else computes it."""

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
    shape_rule: Callable[..., shapes.Result | list[shapes.Result]] = shapes.broadcast
    """The shape and memory order of the result, or a list if there are several. See `shapes`."""
    promote: Callable[..., np.dtype] = promotion.common
    """The result's dtype outside autocast. A ufunc is asked instead."""
    variadic: bool = False
    """Any number of operands hold values, and they share one rule."""
    uncast: str | None = None
    """An operand that is only added to the float32 accumulator, so that no list narrows it."""
    keeps_accumulator: bool = False
    """The result is float32 even where the operands are narrowed."""
    reads_double: bool = False
    """A float64 operand is not first rounded to float32, which could change a matrix's rank."""
    listed_as: str | None = None
    """Its name in lists and policies, if that is not its own."""
    variant_of: "Primitive | None" = None
    """The product that this op is the TF32 or the scaled variant of."""
    tf32: bool = False
    """Its factors are rounded to TF32, and so are those of its gradients' products."""

    def __call__(self, *operands: Array, **attrs: Any) -> Array:
        for operand in operands:
            if hasattr(operand, "__amp_bind__"):
                return operand.__amp_bind__(self, *operands, **attrs)
        return self.reference(*operands, **attrs)

    def __repr__(self) -> str:
        return self.name

    @property
    def plain(self) -> "Primitive":
        """The op that this is a variant of, or else the op itself."""
        return self.variant_of or self

    @property
    def listed_name(self) -> str:
        return self.listed_as or self.name

    def values(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Return those of `operands` that are not indices."""
        return operands if self.variadic else operands[: len(self.operands)]

    def natural_dtype(self, stand_ins: Sequence[Array]) -> np.dtype:
        """Return the dtype that NumPy would give the result, for operands like these."""
        if isinstance(self.reference, np.ufunc):
            with np.errstate(all="ignore"):
                return self.reference(*stand_ins).dtype
        return self.promote(*stand_ins)

    def results(
        self, operands: Sequence[Array], attrs: Mapping[str, Any], dtype: np.dtype | None = None
    ) -> list[shapes.Result]:
        """Describe what a backend would return if asked for `dtype`, without running the op.

        Raises:
            ValueError, IndexError, TypeError: The operands and attributes do not fit the op.
        """
        arrays = [x if hasattr(x, "dtype") else np.asarray(x) for x in operands]
        found = self.shape_rule(*arrays, **attrs)
        if dtype is None or self.discrete or self.kind is Kind.MOVEMENT:
            read = np.dtype if self.kind is Kind.MOVEMENT else widened
            ones = [np.ones((1, 1), read(x.dtype)) if hasattr(x, "dtype") else x for x in operands]
            if self.kind is Kind.ELEMENTWISE:  # some give floats for integers, as `round` does
                dtype = np.errstate(all="ignore")(self.reference)(*ones, **attrs).dtype
            else:
                dtype = self.natural_dtype(self.values(ones))
        several = found if isinstance(found, list) else [found]
        return [x if x.dtype is not None else x._replace(dtype=dtype) for x in several]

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
    vjp: GradientRule | Sequence[GradientRule] = (),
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

    Unless the op broadcasts its operands as a ufunc does, `fields` must have a `shape_rule`.
    """
    return declare(name, decomposition, kind=Kind.FUSED, promote=promotion.inexact, **fields)
