"""Turn random draws in compiled code into inputs, which are drawn afresh before each replay.

While a function is recorded its draws are really made, and the generators are then rewound. If one
was also used in a way that amp did not see, they are not, and the recording serves that one call.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from amp.base.containers import reachable
from amp.base.formats import is_numeric
from amp.compiling.feeds import feed
from amp.compiling.randomness import fingerprint, generators_of, set_state, state_of
from amp.compiling.reach import Reach
from amp.tracing import idioms
from amp.tracing.context import REGION, TracedCall, inherited_region, setting
from amp.tracing.escapes import is_unknown, refuse_compiling
from amp.tracing.term import resolved
from amp.tracing.tracer import Tracer

_OUTSIDE = "Draw outside the compiled function, or index with rng.permutation(n)."
_STANDARD = "Draw standard values and transform them, as in `mean + std * rng.normal(size=shape)`."
_NOT_DRAWS = ("bytes", "get_state", "shuffle", "spawn")
_SETTERS = ("seed", "set_state")
_RECORDING: "ContextVar[Draws | None]" = ContextVar("amp.draws", default=None)


class Draws:
    """This makes the draws of one recording."""

    def __init__(self, call: TracedCall, reach: Reach, arguments: Sequence[Any]) -> None:
        self._call, self._reach = call, reach
        named = [*generators_of(reach), *(("a generator", x) for x in arguments)]
        self._generators = {id(x): (name, x, state_of(x)) for name, x in named}
        self._expected = {key: fingerprint(x) for key, (_, x, _) in self._generators.items()}
        self._first: dict[object, list[Any]] = {}
        """These are the recording's own draws, for a replay that follows it with no rewinding."""
        self._drawn: set[int] = set()
        self._is_over = False
        self.stand_ins = [self._stand_in(x, i) for i, x in enumerate(arguments)]
        self.unseen: str | None = None
        """This names a generator that was used in another way than through `draw`."""
        self.uses_captured = False
        """The function has called a generator that is not among its arguments."""

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Bind stand-ins in place of the generators that the function reads by name."""
        links = [x for x in self._reach.links if x.put and type(x.value) in _STAND_INS]
        stand_ins = {id(link.value): self._stand_in(link.value, None) for link in links}
        for link in links:
            link.put(stand_ins[id(link.value)])  # type: ignore[misc]
        try:
            with setting(_RECORDING, self):
                yield
        finally:
            self._is_over = True
            for link in links:
                with contextlib.suppress(IndexError):
                    if link.look_up() is stand_ins[id(link.value)]:
                        link.put(link.value)  # type: ignore[misc]
            for key in self._generators:
                self._check(key)

    def rewind(self) -> None:
        self._first.clear()
        for key in self._drawn:  # only these, since another thread may be using the others
            set_state(*self._generators[key][1:])

    def is_recording(self, is_argument: bool) -> bool:
        """Return whether a draw is the function's. Other threads may share a captured one."""
        region = REGION.get()
        return not self._is_over and (is_argument or bool(region and region.call is self._call))

    def draw(
        self, real: Any, index: int | None, method: str, call: functools.partial[Any]
    ) -> Tracer | None:
        """Make a call that uses `real`, which is the `index`th such argument, or captured."""
        args, kwargs = call.args, call.keywords
        self.uses_captured |= index is None
        if method in _NOT_DRAWS or kwargs.get("out") is not None:
            refuse_compiling(f"{method} does not just return new numbers", _OUTSIDE)
        if any(_is_unknown(x) for _, x in reachable((args, kwargs))):
            refuse_compiling(f"{method} is given a traced array here", _STANDARD)
        args, kwargs = copy.deepcopy((_plain(args), {k: _plain(v) for k, v in kwargs.items()}))
        captured = call.func if index is None else None

        def draw_with(function: Any) -> list[Any]:
            drawn = function(*args, **kwargs)
            return [] if method in _SETTERS else [np.asarray(drawn)[()]]

        self._generators.setdefault(id(real), ("np.random", real, state_of(real)))
        self._check(id(real))
        self._drawn.add(id(real))
        first = draw_with(call.func)
        self._expected[id(real)] = fingerprint(real)
        if not all(is_numeric(getattr(x, "dtype", np.dtype(object))) for x in first):
            refuse_compiling(f"{method} does not return numbers here", _OUTSIDE)
        unused = self._first

        def fetch(generators: Sequence[Any]) -> list[Any]:
            if unused:
                return unused.pop(draw_with)
            return draw_with(captured if index is None else getattr(generators[index], method))

        unused[draw_with] = first
        tracers = feed(fetch, first, REGION.get() or inherited_region(self._call))
        return tracers[0] if tracers else None

    def _check(self, key: int) -> None:
        name, generator, _ = self._generators[key]
        if key in self._expected and fingerprint(generator) != self._expected[key]:
            self.unseen = self.unseen or name
            self._drawn.add(key)

    def _stand_in(self, real: Any, index: int | None) -> Any:
        is_legacy = isinstance(real, np.random.RandomState)
        stand_in = _STAND_INS[type(real)](real._bit_generator if is_legacy else real.bit_generator)
        stand_in.source = self, real, index
        return stand_in


class RecordedGenerator(np.random.Generator):
    """This stands in for a Generator, and its draws are traced."""

    source: tuple[Draws, Any, int | None]

    @property
    def bit_generator(self) -> Any:
        draws, real, index = self.source
        if index is not None and draws.is_recording(is_argument=True):
            refuse_compiling("the code reaches into a Generator here", "Call its methods.")
        return real.bit_generator


class RecordedRandomState(np.random.RandomState):
    """This stands in for a RandomState, and its draws are traced."""

    source: tuple[Draws, Any, int | None]


def _plain(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_plain, x))
    x = resolved(x)
    return x.term.data if type(x) is Tracer else x


def _is_unknown(x: Any) -> bool:
    x = resolved(x)
    return type(x) is Tracer and is_unknown(x)


def _draw_globally(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stand for a function of `np.random`, in any traced code."""
    call = functools.partial(original, *args, **kwargs)
    if (draws := _RECORDING.get()) and draws.is_recording(is_argument=False):
        return draws.draw(np.random.mtrand._rand, None, name, call)
    return idioms.adopted(call())


def _normal(
    original: Callable[..., Any], loc: Any = 0.0, scale: Any = 1.0, size: Any = None
) -> Any:
    """Stand for `np.random.normal`, which shifts and scales the same draws as this does."""
    if not (idioms.needs_tracer(loc) or idioms.needs_tracer(scale)):
        return _draw_globally("normal", original, loc, scale, size)
    shape = np.broadcast_shapes(np.shape(loc), np.shape(scale)) if size is None else size
    noise = _draw_globally("normal", original, 0.0, 1.0, shape)
    return (np.broadcast_to(loc, noise.shape) + np.broadcast_to(scale, noise.shape) * noise)[()]


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        draws, real, index = self.source
        call = functools.partial(getattr(real, name), *args, **kwargs)
        return (
            draws.draw(real, index, name, call) if draws.is_recording(index is not None) else call()
        )

    return method


_STAND_INS: dict[type, Any] = {
    np.random.Generator: RecordedGenerator,
    np.random.RandomState: RecordedRandomState,
}
for _real, _stand_in in _STAND_INS.items():
    for _name, _member in vars(_real).items():
        if callable(_member) and not _name.startswith("_"):
            setattr(_stand_in, _name, _method(_name))
for _name in np.random.mtrand.__all__:
    if hasattr(np.random.RandomState, _name) or _name in ("ranf", "sample"):
        idioms.substitute(f"numpy.random.{_name}", functools.partial(_draw_globally, _name))
idioms.substitute("numpy.random.normal", _normal)
