"""Send a SciPy call with a traced argument to the lowering that has its dotted name."""

import functools
from typing import Any

from amp.tracing.idioms.interception import substitute
from amp.tracing.lowerings.dispatch import NoRule, accepts, holds_tracer
from amp.tracing.term import resolved
from amp.tracing.tracer import LOWERINGS

_SPARSE = "scipy.sparse.matmul"


def _function(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if holds_tracer((*args, *kwargs.values())) and accepts(LOWERINGS[name], args, kwargs):
        try:
            return LOWERINGS[name](
                *map(resolved, args), **{k: resolved(x) for k, x in kwargs.items()}
            )
        except NoRule:
            pass
    return original(*args, **kwargs)


def _method(name: str, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Handle a method of a distribution, which a frozen one such as `norm(0, 1)` calls too."""
    return _function(name, functools.partial(original, self), *args, **kwargs)


def _sparse_times(original: Any, self: Any, other: Any) -> Any:
    return _function(_SPARSE, original, self, other)


def _times_sparse(original: Any, self: Any, other: Any) -> Any:
    return _function(_SPARSE, lambda *_: original(self, other), other, self)


for _name in [key for key in LOWERINGS if isinstance(key, str) and key.startswith("scipy.")]:
    if _name == _SPARSE:  # `@`, `.dot` and a sparse matrix's `*` all end in these two.
        substitute("scipy.sparse._base._spbase._matmul_dispatch", _sparse_times)
        substitute("scipy.sparse._base._spbase._rmatmul_dispatch", _times_sparse)
    else:
        _handler = _method if _name.startswith("scipy.stats.") else _function
        substitute(_name, functools.partial(_handler, _name))
