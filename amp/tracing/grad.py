"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from amp import backends
from amp.ir import trees
from amp.ir.formats import Array, is_float, is_inexact
from amp.ir.graph import Value
from amp.ir.trees import Tree
from amp.passes.autodiff import CustomStep, Step, backward
from amp.primitives import movement
from amp.tracing.autocast import check_traceable
from amp.tracing.bind import bind
from amp.tracing.boundary import Boundary
from amp.tracing.context import REGION, Region, setting
from amp.tracing.tape import Tape
from amp.tracing.term import Term
from amp.tracing.tracer import Tracer, term_of


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a scalar function; with `has_aux`, `(gradient, aux)`.

    >>> grad(grad(lambda x: x**3))(2.0)
    np.float64(12.0)
    """
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `(value, gradient)`; with `has_aux`, `((value, aux), gradient)`.

    The gradient has its argument's tree, shapes and dtypes, with None for a leaf that is not a
    float. A sequence of `argnums` gives a tuple of gradients.

    >>> import numpy as np
    >>> value_and_grad(lambda p: (p["w"] ** 2).sum())({"w": np.array([1.0, 2.0]), "n": 3})
    (np.float64(5.0), {'w': array([2., 4.]), 'n': None})
    """
    check_traceable(fn, "grad")

    @functools.wraps(fn)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(argnums, len(args))
        with Boundary() as boundary:
            function, inner, inner_kwargs = boundary.enter((fn, [*args], kwargs))
            inner = list(inner)
            with _recording(boundary.region) as tape:
                watched = _Watched(tuple(inner[i] for i in positions), tape)
                for position, tree in zip(positions, watched.tree, strict=True):
                    inner[position] = tree
                result = function(*inner, **inner_kwargs)
                loss = scalar_loss(split_aux(result)[0] if has_aux else result)
            seed = Tracer(Term(np.ones((), loss.dtype)), boundary.region)
            seeds = [(loss.identity(), seed)] if tape in loss.tapes else []
            grads = watched.gradients(_draining(tape.steps), seeds)
            return boundary.release((result, grads if isinstance(argnums, Sequence) else grads[0]))

    return evaluate


def vjp(fn: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """Evaluate `fn`, and return `(result, pullback)`; with `has_aux`, `(result, pullback, aux)`.

    `pullback` maps a cotangent of the result to a tuple of cotangents, one for each primal. It
    may be called many times, and is not disturbed by later writes to the primals or the result.

    >>> import numpy as np
    >>> _, pullback = vjp(np.square, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    check_traceable(fn, "vjp")
    with Boundary() as boundary:
        function, inner = boundary.enter((fn, primals))
        with _recording(boundary.region) as tape:
            watched = _Watched(inner, tape)
            result = function(*watched.tree)
            result, aux = split_aux(result) if has_aux else (result, None)
            leaves, structure = trees.flatten(result)
            terms = [leaf.term if type(leaf) is Tracer else None for leaf in leaves]
        outputs = [term.identity() if term and tape in term.tapes else None for term in terms]
        tape.detach(*boundary.region.call.arguments)
        steps, tape.steps = tape.steps, []
        result, aux = boundary.release(trees.map_leaves(_copied, (result, aux)))

    def pullback(cotangent: Tree) -> tuple[Tree, ...]:
        with Boundary() as boundary:
            given = trees.flatten_like(boundary.enter(cotangent), structure, "cotangent", "result")
            seeds = [
                (output, _copied(as_cotangent(g, output, f"the cotangent {path}".strip())))
                for output, g, path in zip(outputs, given, trees.paths(structure), strict=True)
                if output is not None and g is not None
            ]
            return boundary.release(watched.gradients(reversed(steps), seeds))

    return (result, pullback, aux) if has_aux else (result, pullback)


def stop_gradient(x: Tree) -> Tree:
    """The same values, through which no gradient flows.

    >>> grad(lambda x: x * stop_gradient(x))(3.0)
    np.float64(3.0)
    """
    return trees.map_leaves(
        lambda leaf: bind(movement.stop_gradient, leaf) if type(leaf) is Tracer else leaf, x
    )


def as_cotangent(g: Array, value: Value, what: str) -> Tracer:
    """A cotangent that the user supplied for `value`, checked and made a tracer."""
    if np.shape(g) != value.shape:
        raise ValueError(f"{what} has shape {np.shape(g)}, but its value has {value.shape}")
    if type(g) is not Tracer:
        g = Tracer(Term(np.asarray(g)), current_region())
    same_kind = is_inexact(g.term.dtype) and is_float(g.term.dtype) == is_float(value.dtype)
    return g if same_kind else g.astype(value.dtype)


def current_region() -> Region:
    region = REGION.get()
    assert region is not None
    return region


def fresh_term(x: Array) -> Term:
    """A new term with the value of `x`, which outer gradients flow through."""
    if type(x) is not Tracer:
        return Term(np.array(x)[()])
    return bind(movement.identity, x).term


class _Watched:
    """The arguments that a gradient is taken with respect to."""

    def __init__(self, arguments: tuple[Tree, ...], tape: Tape) -> None:
        leaves, self._structure = trees.flatten(arguments)
        self._values: list[Value | None] = []
        self._scalars: list[bool] = []
        region = current_region()
        for i, leaf in enumerate(leaves):
            self._scalars.append(not isinstance(leaf, np.ndarray))
            if not _is_differentiable(leaf):
                self._values.append(None)
                continue
            if type(leaf) is Tracer and leaf.root.home is not None:
                # Listed twice, it cannot be written to under another name either.
                region.call.arguments.append(leaf.root.home)
            term = fresh_term(leaf)
            term.tapes += (tape,)
            self._values.append(term.identity())
            leaves[i] = tracer = Tracer(term, region)
            tracer.lock = "the gradient is being taken with respect to it"
        self.tree = self._structure.unflatten(leaves)

    def gradients(
        self, steps: Iterable[Step | CustomStep], seeds: list[tuple[Value, Tracer]]
    ) -> tuple[Tree, ...]:
        region = current_region()

        in_dtype = functools.cache(lambda dtype: Region(region.call, fixed=dtype))

        def emit_in(step: Step | CustomStep | None, dtype: np.dtype) -> None:
            inside = in_dtype(dtype)
            inside.backward_of = step
            REGION.set(inside)

        wanted = [value for value in self._values if value is not None]
        with setting(REGION, Region(region.call)):
            found = dict(zip(wanted, backward(steps, seeds, wanted, emit_in), strict=True))

        handed_out: set[int] = set()

        def finish(value: Value, is_scalar: bool) -> Tracer:
            g = found[value]
            term = Term(np.zeros(value.shape, value.dtype)) if g is None else g.term
            data = np.asarray(term.data)
            # Rules pass arrays along and return views; each gradient must be its own array.
            if data.base is not None or not data.flags.c_contiguous or id(data) in handed_out:
                data = backends.current().run(movement.copy, [data], {"order": "C"}, None)
            handed_out.add(id(data))
            return Tracer(term.holding(data[()] if is_scalar else data), region)

        pairs = zip(self._values, self._scalars, strict=True)
        return self._structure.unflatten([value and finish(value, flag) for value, flag in pairs])


@contextmanager
def _recording(region: Region) -> Iterator[Tape]:
    tape = Tape()
    region.call.tapes.append(tape)
    try:
        yield tape
    except BaseException:
        tape.steps.clear()
        raise
    finally:
        tape.open = False


def _draining(steps: list[Step | CustomStep]) -> Iterator[Step | CustomStep]:
    """Last first, letting go of what each step saved as soon as it has been used."""
    while steps:
        yield steps.pop()


def _copied(leaf: Any) -> Any:
    return leaf.copy("K") if type(leaf) is Tracer else leaf


def _is_differentiable(leaf: Any) -> bool:
    if type(leaf) is Tracer:
        return is_inexact(leaf.term.dtype)
    if isinstance(leaf, float | complex | np.generic):
        return is_inexact(np.asarray(leaf).dtype)
    if is_inexact(leaf.dtype) if isinstance(leaf, np.ndarray) else hasattr(leaf, "__array__"):
        raise TypeError(f"cannot differentiate a {type(leaf).__name__}; pass a plain NumPy array")
    return False


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= number < count for number in numbers):
        raise TypeError(f"argnums={argnums}, but the call has {count} positional arguments")
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice")
    return positions


def split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("with has_aux=True the function must return a pair, (value, aux)")
    return result[0], result[1]


def scalar_loss(loss: Any) -> Term:
    if not isinstance(loss, float | int | np.ndarray | np.generic):
        hint = " To return more than the loss, pass has_aux=True." if loss is not None else ""
        raise TypeError(f"a gradient needs a scalar, but got {type(loss).__name__}.{hint}")
    term = term_of(loss)
    if np.ndim(term.data) or not is_float(term.dtype):
        raise TypeError(
            f"a gradient needs a real scalar, but the function returned {term.identity().type}. "
            "Reduce it with .sum() or .mean(), or use amp.vjp."
        )
    return term
