"""Dynamic loss scaling: two pure functions, and the state around them.

A float16 gradient under 6e-8 is zero. So the loss is multiplied by a large scale before the
backward pass, and the gradients are divided by it in float32. The scale falls when they overflow,
and rises after a run of steps in which they did not.
"""

import copy
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import Any

import numpy as np

from amp import backends
from amp.backends import reference
from amp.backends.updates import Scaling, ScalingRule
from amp.ir import trees
from amp.ir.arguments import count, real
from amp.ir.formats import FLOAT32, is_float, normal_range, widened
from amp.ir.trees import Tree
from amp.primitives.elementwise import multiply

_SMALLEST_SCALE, _LARGEST_SCALE = normal_range(FLOAT32)


def check_finite_and_unscale(grads: Tree, scale: float) -> tuple[Tree, bool]:
    """Return new gradients divided by `scale`, and whether any of them holds an inf or a NaN.

    16-bit gradients come back as float32, since unscaling them in 16 bits would undo the scaling.

    >>> check_finite_and_unscale({"w": np.array([512, 1], np.float16)}, 1024)
    ({'w': array([0.5       , 0.00097656], dtype=float32)}, False)
    """
    inverse = float(np.float32(1) / np.float32(_scale("scale", scale)))
    backend = backends.current()
    leaves, structure = trees.flatten(grads)
    unscaled = []
    for i, leaf in enumerate(leaves):
        if leaf is not None and is_float((g := np.asarray(leaf)).dtype):
            leaves[i] = np.asarray(backend.run(multiply, [g, inverse], {}, widened(g.dtype)))
            unscaled.append(leaves[i])
        elif leaf is not None:
            path = trees.paths(structure)[i]
            raise TypeError(f"the gradient {path!r} must be a float array or None, not {g.dtype}")
    singles = [x.ravel("K") for x in unscaled if x.dtype == FLOAT32]
    finite = np.isfinite(backend.multi_tensor.squared_norms(singles)).all() and all(
        np.isfinite(x).all() for x in unscaled if x.dtype != FLOAT32
    )
    return structure.unflatten(leaves), not finite


def update_loss_scaling(
    found_inf: bool,
    scale: float,
    good_steps: int,
    bad_steps: int,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
    min_scale: float = 1,
    stop_update: bool = False,
    grads: Tree = None,
) -> tuple[float, int, int]:
    """Return the next `(scale, good_steps, bad_steps)`, and zero `grads` in place if `found_inf`.

    The counters count steps in a row. The scale is computed in float32, never falls below
    `min_scale`, and does not rise if it would overflow. `stop_update` keeps all three as they are.

    >>> update_loss_scaling(True, 1024, 7, 0, incr_every_n_steps=2000,
    ...                     decr_every_n_nan_or_inf=1, incr_ratio=2, decr_ratio=0.5)
    (512.0, 0, 0)
    """
    rule = _rule(
        not stop_update,
        incr_every_n_steps,
        decr_every_n_nan_or_inf,
        incr_ratio,
        decr_ratio,
        min_scale,
    )
    state = new_scaling(scale, good_steps, bad_steps)
    if found_inf:
        _zero(grads)
    reference.multi_tensor.update_scaling(rule, found_inf, state)
    return float(state.scale), int(state.good_steps), int(state.bad_steps)


def _entry(name: str) -> Any:
    """A number of a scaler's state. Reading one that is on a device waits for it."""

    def read(scaler: "LossScaler") -> Any:
        return getattr(scaler._state, name).item()

    def write(scaler: "LossScaler", value: Any) -> None:
        numbers = {key: getattr(scaler, key) for key in Scaling._fields}
        scaler._state = new_scaling(**numbers | {name: value})

    return property(read, write)


@dataclass(eq=False)
class LossScaler:
    """A loss scale and its counters. With `dynamic=False` the scale never changes.

    Give it to `MixedPrecision`, or use it in a loop of your own:

    >>> scaler = LossScaler(1024)
    >>> grads, found_inf = scaler.unscale([np.array([np.inf], np.float16)])
    >>> scaler.update(found_inf)
    >>> scaler.scale
    512.0
    """

    init_scale: InitVar[float] = 2.0**16
    _: KW_ONLY
    incr_every_n_steps: int = 2000
    decr_every_n_nan_or_inf: int = 1
    incr_ratio: float = 2
    decr_ratio: float = 0.5
    min_scale: float = 1
    dynamic: bool = True

    scale = _entry("scale")
    good_steps = _entry("good_steps")
    bad_steps = _entry("bad_steps")

    def __post_init__(self, init_scale: float) -> None:
        self._state = new_scaling(_scale("init_scale", init_scale), 0, 0)
        if self._rule().min_scale > self.scale and self.dynamic:
            raise ValueError(f"init_scale {init_scale:g} is below min_scale {self.min_scale:g}")

    def __copy__(self) -> "LossScaler":
        return copy.deepcopy(self)  # a shallow copy would share the state

    def unscale(self, grads: Tree) -> tuple[Tree, bool]:
        """`check_finite_and_unscale` at the current scale."""
        return check_finite_and_unscale(grads, self.scale)

    def update(self, found_inf: bool) -> None:
        """Move on by one step."""
        reference.multi_tensor.update_scaling(self._rule(), found_inf, self._state)

    def _rule(self) -> ScalingRule:
        return _rule(
            self.dynamic,
            self.incr_every_n_steps,
            self.decr_every_n_nan_or_inf,
            self.incr_ratio,
            self.decr_ratio,
            self.min_scale,
        )


def _rule(
    dynamic: bool, interval: int, patience: int, growth: float, backoff: float, min_scale: float
) -> ScalingRule:
    return ScalingRule(
        bool(dynamic),
        count("incr_every_n_steps", interval, at_least=1),
        count("decr_every_n_nan_or_inf", patience, at_least=1),
        _rounded(real("incr_ratio", growth, at_least=1, at_most=_LARGEST_SCALE)),
        _rounded(real("decr_ratio", backoff, above=0, below=1)),
        _scale("min_scale", min_scale),
    )


def new_scaling(scale: float, good_steps: int, bad_steps: int) -> Scaling:
    return Scaling(
        np.array(_scale("scale", scale), FLOAT32),
        np.array(count("good_steps", good_steps, at_least=0), np.int64),
        np.array(count("bad_steps", bad_steps, at_least=0), np.int64),
    )


def _scale(name: str, value: float) -> float:
    return _rounded(real(name, value, at_least=_SMALLEST_SCALE, at_most=_LARGEST_SCALE))


def _rounded(value: float) -> float:
    return float(np.float32(value))


def _zero(grads: Tree) -> None:
    leaves, structure = trees.flatten(grads)
    arrays = {
        path: g for path, g in zip(trees.paths(structure), leaves, strict=True) if g is not None
    }
    for path, g in arrays.items():
        if not (isinstance(g, np.ndarray) and g.flags.writeable):
            raise TypeError(
                f"the gradient {path!r} is not a writable array, so it cannot be zeroed"
            )
    for g in arrays.values():
        g[...] = 0
