"""`audit`. It imports its machinery when it is called, so that `import amp` stays quick."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from amp.base.arguments import Arguments, flag
from amp.base.files import FilePath
from amp.optim.parameters import Parameters
from amp.policy.policy import Policy, chosen_policy
from amp.tracing.autocast import declared_policy
from amp.tracing.boundary import check_traceable
from amp.tracing.context import REGION

if TYPE_CHECKING:
    from amp.auditor.report import Report
    from amp.auditor.subject import Subject


def audit(
    fn: Callable[..., Any],
    *args: Any,
    batches: Sequence[Any] = (),
    dtype: Any = None,
    level: str | None = None,
    policy: Policy | FilePath | None = None,
    rtol: float | None = None,
    headroom: float = 2,
    grad: bool = False,
    keep_fp32: Sequence[str] = (),
) -> "Report":
    """Is `fn(*args)` safe in 16 bits? If not, name the lines at fault and find the least fix.

    `batches` are further arguments, as tuples or by name. `dtype` and `level` default to those of
    `policy`, then of the decorator, and else to float16 and O1. With `grad`, the gradient of the
    first argument is checked too, and it is stored as `MixedPrecision` would with `keep_fp32`.
    A `torch.nn.Module` is audited under `torch.autocast`, and `grad` checks its parameters'.

    >>> import numpy as np
    >>> report = audit(lambda x: np.sqrt(x @ x), np.array([[300.0]]))
    >>> report.passed, report.findings[0].kind, report.policy.sites[0].op
    (False, 'overflow', 'matmul')
    """
    if isinstance(fn, str | os.PathLike):
        raise TypeError(
            "amp.audit takes a function or a module; amp.interop.onnx.audit takes a file"
        )
    given = [args, *batches] if args or not len(batches) else batches
    return audit_calls(
        fn,
        [_call(fn, batch) for batch in given],
        dtype=dtype,
        level=level,
        policy=policy,
        rtol=rtol,
        headroom=headroom,
        grad=grad,
        keep_fp32=keep_fp32,
    )


def _call(fn: Callable[..., Any], batch: Any) -> Arguments:
    if isinstance(batch, Mapping):
        bound = signature_of(fn).bind(**batch)
        return bound.args, bound.kwargs
    return (batch if isinstance(batch, tuple | list) else (batch,)), {}


def audit_calls(
    fn: Callable[..., Any],
    calls: Sequence[Arguments],
    *,
    dtype: Any,
    level: str | None,
    policy: Any,
    rtol: float | None,
    headroom: float,
    grad: bool,
    keep_fp32: Sequence[str],
    progress: Callable[[str, int], None] = lambda doing, runs: None,
) -> "Report":
    """`audit`, for calls that may have keyword arguments."""
    from amp.auditor import procedure

    if REGION.get() is not None:
        raise TypeError("amp.audit runs the function itself, so call it outside traced code")
    if keep_fp32 and not flag("grad", grad):
        raise ValueError("keep_fp32 says how parameters are stored, which matters only with grad")
    framework = framework_of(fn)
    chosen = chosen_policy(framework, _declared(fn, framework), policy, dtype, level)
    subject = _FRONT_ENDS[framework](fn, calls, chosen, flag("grad", grad), keep_fp32)
    return procedure.audit(subject, chosen, rtol, headroom, progress)


def framework_of(model: Any) -> str:
    """A model cannot be of a framework that nobody has imported, so this imports none."""
    torch = sys.modules.get("torch")
    return "torch" if torch and isinstance(model, torch.nn.Module) else "numpy"


def signature_of(model: Any) -> inspect.Signature:
    return inspect.signature(model.forward if framework_of(model) == "torch" else model)


def _declared(model: Any, framework: str) -> Policy | None:
    if framework == "torch":
        from amp.interop.torch.applied import applied_policy

        return applied_policy(model)
    return declared_policy(model) if framework == "numpy" else None


def _numpy_subject(
    fn: Any, calls: Sequence[Arguments], policy: Policy, grad: bool, keep_fp32: Sequence[str]
) -> "Subject":
    from amp.auditor.traced import Batch, TracedSubject

    check_traceable(fn, "audit")
    if grad and not all(len(args) for args, _ in calls):
        raise ValueError(
            "a gradient is taken with respect to the first argument, but there is none"
        )

    def store(params: Any, dtype: np.dtype) -> tuple[Any, dict[str, np.ndarray]]:
        stored = Parameters(params, dtype, keep_fp32, moments=0)
        return stored.tree, {stored.paths([i])[0]: x for i, x in enumerate(stored.weights.working)}

    return TracedSubject(fn, [Batch(*call) for call in calls], policy, store if grad else None)


def _torch_subject(
    module: Any, calls: Sequence[Arguments], policy: Policy, grad: bool, keep_fp32: Sequence[str]
) -> "Subject":
    from amp.interop.torch.subject import TorchSubject

    if keep_fp32:
        raise ValueError("a PyTorch module is audited as it is stored, so keep_fp32 does not apply")
    return TorchSubject(module, calls, policy, grad)


_FRONT_ENDS = {"numpy": _numpy_subject, "torch": _torch_subject}
