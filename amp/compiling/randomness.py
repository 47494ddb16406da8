"""Sources of values that differ from call to call, and that a recording would freeze."""

import contextlib
import inspect
import io
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from amp.base.errors import TracingError
from amp.base.sites import caller
from amp.base.trees import flatten
from amp.compiling.reach import Reach

_GLOBAL = (("np.random", "numpy.random.mtrand", "_rand"), ("random", "random", "_inst"))


@contextlib.contextmanager
def refusing_frozen_draws(reach: Reach) -> Iterator[None]:
    """Raise if the block uses a generator or an iterator that the function reaches."""
    names = {id(x): link.name for _, link, x in reach.links}
    named = [(names.get(key, type(x).__name__), x) for key, x in reach.found.items()]
    for name, x in named if "next" in reach.names else ():
        if hasattr(type(x), "__next__") and not isinstance(x, io.IOBase):
            problem = f"with {name}, each call of a compiled function would repeat its first item"
            raise TracingError(caller().explain(problem, "Call next() outside, and pass the item."))

    states = [(name, x, _state(x)) for name, x in (*named, *_global_generators(reach))]
    # The state of `cupy.random` cannot be read. But with none there, a draw would make one.
    on_gpus = getattr(sys.modules.get("cupy.random._generator"), "_random_states", {})
    set_aside = on_gpus.copy()
    on_gpus.clear()
    try:
        yield
        if on_gpus:
            _refuse("cupy.random")
    finally:
        on_gpus.update(set_aside)
    for name, x, state in states:
        if state is not None and _state(x) != state:
            _refuse(name)


def _global_generators(reach: Reach) -> Iterator[tuple[str, Any]]:
    """Another thread may draw from them too. With one running, only if the code names them."""
    owners = {
        id(getattr(x, "__self__", None)) for x in reach.found.values() if inspect.isroutine(x)
    }
    for name, module, attribute in _GLOBAL:
        generator = getattr(sys.modules.get(module), attribute, None)
        is_named = "random" in reach.names or id(generator) in owners
        if generator is not None and (is_named or threading.active_count() == 1):
            yield name, generator


def _state(x: Any) -> object:
    """None for what is no generator."""
    package = str(type(x).__module__)
    if package.startswith("cupy.random"):
        return object()  # it cannot be read, so it is taken to have changed
    if package == "random":
        with contextlib.suppress(AttributeError, NotImplementedError):
            return x.getstate()
    if package.startswith("numpy.random") and hasattr(x, "standard_normal"):
        state = x.bit_generator.state if hasattr(x, "bit_generator") else x.get_state(legacy=False)
        return [np.asarray(leaf).tolist() for leaf in flatten(state)[0]]
    return None


def _refuse(name: str) -> NoReturn:
    problem = f"with {name}, each call of a compiled function would repeat its first random draws"
    remedy = "Pass a np.random.Generator as an argument, and draw from that."
    raise TracingError(caller().explain(problem, remedy))
