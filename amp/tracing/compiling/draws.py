"""Random draws in compiled code. They are made afresh before each replay, as further inputs."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from amp.ir.containers import reachable
from amp.ir.errors import TracingError
from amp.ir.graph import Value
from amp.ir.sites import caller
from amp.tracing.context import REGION, Region, inherited_region
from amp.tracing.escapes import is_unknown, refuse_compiling
from amp.tracing.tracer import Tracer


class Draw(NamedTuple):
    generator: int
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Value

    def make(self, generators: Sequence[np.random.Generator]) -> np.ndarray:
        drawn = getattr(generators[self.generator], self.method)(*self.args, **self.kwargs)
        return np.asarray(drawn, self.value.dtype)


class RecordedGenerator(np.random.Generator):
    """Stands in for a Generator. What it returns is traced, and the real one does not move."""

    def __init__(self, real: np.random.Generator, index: int, draws: list[Draw], region: Region):
        super().__init__(copy.deepcopy(real.bit_generator))
        self._spare, self._index, self._draws = copy.deepcopy(real), index, draws
        self._call = region.call

    @property
    def bit_generator(self) -> Any:
        refuse_compiling("the code reaches into a Generator here", "Call its methods.")

    def _draw(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tracer:
        if method in ("bytes", "shuffle", "spawn") or kwargs.get("out") is not None:
            refuse_compiling(f"{method} does not just return new numbers", _OUTSIDE)
        if any(type(x) is Tracer and is_unknown(x) for _, x in reachable((args, kwargs))):
            refuse_compiling(f"{method} is given a traced array here", _STANDARD)
        args, kwargs = (
            copy.deepcopy(_plain(args)),
            copy.deepcopy({k: _plain(v) for k, v in kwargs.items()}),
        )
        drawn = getattr(self._spare, method)(*args, **kwargs)
        assert self._call.recording is not None
        term = self._call.recording.unknown(np.asarray(drawn)[()])
        self._draws.append(Draw(self._index, method, args, kwargs, term.identity()))
        return Tracer(term, REGION.get() or inherited_region(self._call))


def refuse_frozen(name: str) -> NoReturn:
    problem = f"with {name}, each call of a compiled function would repeat its first random draws"
    remedy = "Pass a np.random.Generator as an argument, and draw from that."
    raise TracingError(caller().explain(problem, remedy))


@contextlib.contextmanager
def refusing_cupys_draws() -> Iterator[None]:
    """The state of `cupy.random` cannot be read. But with none there, a draw would make one."""
    states = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    before = states.copy()
    states.clear()
    try:
        yield
        if states:
            refuse_frozen("cupy.random")
    finally:
        states.update(before)


_OUTSIDE = "Draw outside the compiled function, or index with rng.permutation(n)."
_STANDARD = "Draw standard values and transform them, as in `mean + std * rng.normal(size=shape)`."


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_plain, x))
    return x.term.data if type(x) is Tracer else x


def _method(name: str) -> Callable[..., Tracer]:
    return lambda self, *args, **kwargs: self._draw(name, args, kwargs)


for _name, _member in vars(np.random.Generator).items():
    if callable(_member) and not _name.startswith("_"):
        setattr(RecordedGenerator, _name, _method(_name))
