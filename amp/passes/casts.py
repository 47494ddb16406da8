"""Cast insertion, one op at a time: `bind` asks as each op runs or is recorded."""

import numpy as np

from amp.base.formats import Array, is_narrow, widened
from amp.policy.policy import Policy
from amp.policy.rule import Decision, Operand, Reason, decide
from amp.primitives import Primitive

_PYTHON_NUMBERS = (bool, int, float, complex)


def describe(dtype: np.dtype, rank: int, constant: Array = None) -> Operand:
    """What the rule is told of an operand. Of a constant it learns the value only at rank 0."""
    if constant is None or rank:
        return Operand(dtype, rank)
    weak = type(constant) in _PYTHON_NUMBERS
    return Operand(dtype, 0, constant if weak else constant.item(), weak)


def decide_for(
    op: Primitive, policy: Policy, operands: list[Operand], natural: np.dtype, pinned: Reason | None
) -> Decision:
    """The rule's decision, with what the op's declaration says of its accumulator."""
    dtype, casts, reason, _ = decide(policy, op.listed_name, operands, natural, pinned)
    if op.uncast is not None:
        spared = op.operands.index(op.uncast)
        casts = tuple((i, to) for i, to in casts if i != spared or not is_narrow(to))
    return Decision(widened(dtype) if dtype and op.keeps_accumulator else dtype, casts, reason)
