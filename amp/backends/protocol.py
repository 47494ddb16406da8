"""Declare what a backend provides. Each is a package, which mypy checks against `Backend`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from amp.backends.program import Program
from amp.backends.updates import MultiTensor
from amp.base.formats import Array
from amp.primitives import Primitive
from amp.primitives.movement import Index

Operands: TypeAlias = Sequence[Array]
Attrs: TypeAlias = Mapping[str, Any]
Implementation: TypeAlias = Callable[[Operands, Attrs, Any], Array]
"""This computes one op from its operands, attributes and dtype, or returns None to decline them."""


class Backend(Hashable, Protocol):
    """A backend computes on NumPy's arrays (`reference` and `cpu`) or on CuPy's (`cuda`)."""

    def run(self, op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype | None) -> Array:
        """Compute `op` and round its result once, to `dtype`. None leaves the dtype to NumPy.

        The operands are never written to. Only a movement returns an operand or a view of one.
        """

    def run_fused(self, op: Primitive, operands: Operands, attrs: Attrs, dtype: np.dtype) -> Array:
        """Compute a fused op in one kernel, or return None to have its decomposition run."""

    def write(self, x: Array, index: Any, value: Array) -> None:
        """Do `x[index] = value` in place. Of several writes to one element, the last wins."""

    def add_at(self, x: Array, index: Index, value: Array) -> None:
        """Do `np.add.at(x, index, value)` in place, for floats of 32 bits or more."""

    @property
    def multi_tensor(self) -> MultiTensor:
        """This module has the optimizer's kernels."""

    @property
    def Program(self) -> type[Program] | None:
        """This class runs a compiled plan. It is None if the backend runs graphs op by op."""
