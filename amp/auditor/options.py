"""Hold the options of an audit, and refuse invalid ones before a model is loaded or run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from amp.auditor.matmul_plan import parse_list
from amp.auditor.metrics import parse_metric
from amp.base.arguments import flag


@dataclass(frozen=True)
class Options:
    """Has the keyword arguments of `amp.audit`, which documents them."""

    dtype: Any = None
    level: str | None = None
    policy: Any = None
    rtol: float | None = None
    headroom: float = 2
    grad: bool = False
    keep_fp32: Sequence[str] = ()
    frozen: Sequence[str] = ()
    metric: Any = None
    matmul: Any = None

    def __post_init__(self) -> None:
        parse_metric(self.metric)
        parse_list(self.matmul)
        if not flag("grad", self.grad) and (self.keep_fp32 or self.frozen):
            said = "keep_fp32 says how" if self.keep_fp32 else "frozen says which"
            raise ValueError(f"{said} parameters are trained, which matters only with grad")
