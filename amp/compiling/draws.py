"""Turn random draws in compiled code into inputs, which are drawn afresh before each replay."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.base.containers import reachable
from amp.compiling.feeds import feed
from amp.tracing.context import REGION, TracedCall, inherited_region
from amp.tracing.escapes import is_unknown, refuse_compiling
from amp.tracing.tracer import Tracer

_OUTSIDE = "Draw outside the compiled function, or index with rng.permutation(n)."
_STANDARD = "Draw standard values and transform them, as in `mean + std * rng.normal(size=shape)`."


class RecordedGenerator(np.random.Generator):
    """This stands in for a Generator. Its draws are traced, and the real one does not advance."""

    def __init__(self, real: np.random.Generator, index: int, call: TracedCall) -> None:
        super().__init__(copy.deepcopy(real.bit_generator))
        self._spare, self._index, self._call = copy.deepcopy(real), index, call

    @property
    def bit_generator(self) -> Any:
        refuse_compiling("the code reaches into a Generator here", "Call its methods.")

    def _draw(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tracer:
        if method in ("bytes", "shuffle", "spawn") or kwargs.get("out") is not None:
            refuse_compiling(f"{method} does not just return new numbers", _OUTSIDE)
        if any(type(x) is Tracer and is_unknown(x) for _, x in reachable((args, kwargs))):
            refuse_compiling(f"{method} is given a traced array here", _STANDARD)
        args, kwargs = copy.deepcopy((_plain(args), {k: _plain(v) for k, v in kwargs.items()}))
        index = self._index

        def draw(generators: Sequence[np.random.Generator]) -> list[Any]:
            return [np.asarray(getattr(generators[index], method)(*args, **kwargs))[()]]

        example = draw([self._spare] * (index + 1))
        return feed(draw, example, REGION.get() or inherited_region(self._call))[0]


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_plain, x))
    return x.term.data if type(x) is Tracer else x


def _method(name: str) -> Callable[..., Tracer]:
    return lambda self, *args, **kwargs: self._draw(name, args, kwargs)


for _name, _member in vars(np.random.Generator).items():
    if callable(_member) and not _name.startswith("_"):
        setattr(RecordedGenerator, _name, _method(_name))
