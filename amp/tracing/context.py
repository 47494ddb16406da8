"""What is in force while traced code runs. It lives in context variables, one set per thread."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from amp.base.formats import COMPLEX64, FLOAT32, is_inexact, is_narrow, widened, widest
from amp.base.sites import Site
from amp.passes.casts import decide_for
from amp.policy.policy import Policy
from amp.policy.rule import Decision, Operand, Reason
from amp.policy.site_entry import SiteEntry
from amp.primitives import Primitive, promotion

if TYPE_CHECKING:
    from amp.compiling.recording import Recording
    from amp.passes.autodiff import CustomStep, Step
    from amp.tracing.tape import Tape


@dataclass(slots=True, eq=False)
class Call:
    """The outermost traced call. Those nested in it share this."""

    arguments: list[np.ndarray] = field(default_factory=list)
    """The callers' arrays that tracers stand for."""
    tapes: list["Tape"] = field(default_factory=list)
    """The gradients that were begun in this call."""
    innermost: "Region | None" = None
    """For threads that the call starts, which do not inherit its context."""
    low_ops: int = 0
    escapes: dict[Site, None] = field(default_factory=dict)
    """Where floats left the trace, in order."""
    matched: set[SiteEntry] = field(default_factory=set)
    mixes_devices: bool = False
    """Its arguments hold both CuPy arrays and NumPy arrays of floats."""
    allows_tf32: bool = True
    """False in an audit's float32 run, which is what TF32 is compared with."""
    recording: "Recording | None" = None
    """While `compile` records the call, this takes the ops in place of a backend."""
    expired: bool = False
    """It was recorded, and is over. Its tracers never had values."""

    @property
    def running(self) -> bool:
        return self.innermost is not None


@dataclass(slots=True, eq=False)
class Region:
    """A stretch of traced code with one way of choosing precision."""

    call: Call
    policy: Policy | None = None
    """None outside autocast, where NumPy's promotion holds."""
    keep_fp32: bool = False
    assumed: bool = False
    """An optimizer supplied the policy, for a function that seemed to have none."""
    imposed: Policy | bool = False
    """An audit supplied the policy, which overrides every 16-bit autocast inside it.

    Where the audited function is decorated this is its policy, which is overridden even if float32.
    """
    fixed: np.dtype | None = None
    """Inside a gradient rule or a composite op, the dtype of every float result."""
    backward_of: "Step | CustomStep | None" = None
    tf32: bool = False
    choose: Callable[..., Decision] = field(init=False)

    def __post_init__(self) -> None:
        self.choose = _chooser(self.policy, self.keep_fp32, self.fixed)


REGION: ContextVar[Region | None] = ContextVar("amp.region", default=None)

OBSERVERS: ContextVar[tuple[Callable[..., None], ...]] = ContextVar("amp.observers", default=())
"""Each is shown every op that runs, as a `Node` with the terms that went in and came out."""


KEEPING_FP32: ContextVar[bool] = ContextVar("amp.keeping_fp32", default=False)
"""A `keep_fp32` block is open in a thread that has no region of its own."""


def current_region() -> Region:
    return REGION.get() or OUTSIDE


def inherited_region(call: Call) -> Region:
    """The region of a thread that traced code started, as found through one of its tracers."""
    if call.innermost is not None and KEEPING_FP32.get():
        return replace(call.innermost, keep_fp32=True)
    return call.innermost or OUTSIDE


def move_to(region: Region | None) -> None:
    """Enter a region, or go back to the one around it."""
    if known := region or REGION.get():
        known.call.innermost = region
    REGION.set(region)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.lru_cache(maxsize=64)
def _chooser(
    policy: Policy | None, keep_fp32: bool, fixed: np.dtype | None
) -> Callable[..., Decision]:
    """A memo of the decisions in one kind of region, which takes the rule off the hot path."""

    @functools.lru_cache(maxsize=4096)
    def choose(op: Primitive, at_site_entry: bool, *described: tuple[Any, ...]) -> Decision:
        operands = [Operand(*fields) for fields in described]
        stand_ins = [np.ones((1, 1), x.dtype) for x in operands]
        natural = op.natural_dtype(
            [a.item() if x.weak else a for x, a in zip(operands, stand_ins, strict=True)]
        )
        if policy is not None:
            pinned = Reason.SITE_ENTRY if at_site_entry else Reason.KEEP_FP32 if keep_fp32 else None
            return decide_for(op, policy, operands, natural, pinned)
        casts: tuple[tuple[int, np.dtype], ...] = ()
        if not is_inexact(natural):
            return Decision(None, (), Reason.NONE)
        if fixed is not None:
            return Decision(_with_precision(natural, fixed), (), Reason.BACKWARD)
        if op.promote is promotion.inexact:  # its formula must not run in integers, which wrap
            whole = [i for i, x in enumerate(operands) if x.dtype.kind in "biu" and not x.weak]
            casts = tuple((position, widened(natural)) for position in whole)
        if is_narrow(natural) and (keep_fp32 or op.keeps_accumulator):
            return Decision(FLOAT32, casts, Reason.KEEP_FP32 if keep_fp32 else Reason.NO_AUTOCAST)
        return Decision(natural, casts, Reason.NO_AUTOCAST)

    return choose


def _with_precision(kind: np.dtype, precision: np.dtype) -> np.dtype:
    """The real or complex dtype, as `kind` is, that has the precision of `precision`."""
    if kind.kind == "c":
        return widest(precision, COMPLEX64)
    return np.finfo(precision).dtype if precision.kind == "c" else precision


OUTSIDE = Region(Call())
"""Where ops run when no traced call does."""
