"""Join each optimizer to the parameters that it trains, and run the rules that have no kernel."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.updates import Counters, Method, MultiTensor, Weights
from amp.base import trees
from amp.base.arguments import real
from amp.base.errors import NonFiniteError, unknown_name
from amp.base.formats import FLOAT32, Array
from amp.optim import custom
from amp.optim.custom import Custom, State
from amp.optim.muon import Muon
from amp.optim.parameters import Parameters
from amp.optim.placement import kernels_for
from amp.optim.rules import Optimizer, check_optimizer
from amp.optim.schedules import Schedule, checked_rate

NewValue = tuple[int, Array, State | None]
"""A parameter's index, its value after a step, and the new state if the rule is the user's."""


class Group:
    def __init__(self, glob: str, optimizer: Optimizer, parameters: Parameters) -> None:
        self.glob, self.rule, self._parameters = glob, optimizer._rule, parameters
        given = optimizer._schedule
        self.schedule = None if given is None else checked_rate(given)
        self.first_rate = None if callable(self.schedule) else self.schedule
        """The rate that the optimizer was made with, if that was a number."""
        self.members = [i for i, own in enumerate(parameters.globs) if own == glob]
        rows = parameters.store.own.rows
        self.weights = Weights(rows[i] for i in self.members)
        self.counters: Array = None
        self.states: dict[int, State] = {}
        inner = optimizer._innermost
        self.array_rule = inner if isinstance(inner, Muon | Custom) else None
        """The rule, if it is array code and not a kernel."""
        if self.array_rule:
            self._names = parameters.names()
            # `STORING` clears the old value by weight decay, so `no_decay` must not turn that off.
            self._rows = {i: Weights([rows[i]._replace(decays=True)]) for i in self.members}
            self._start_state()

    def rate(self, applied: Callable[[], int]) -> float:
        if not callable(self.schedule):
            return self.schedule or 0.0
        step = applied()
        return real(f"the learning rate of step {step}", self.schedule(step), at_least=0)

    def is_paused(self, rate_of: Callable[["Group"], float]) -> bool:
        return self.schedule is not None and not rate_of(self)

    def counted(self, kernels: MultiTensor) -> Counters:
        return Counters(*kernels.fetch(self.counters).get()[0].tolist())

    def new_values(
        self, kernels: MultiTensor, grads: Sequence[Array], factor: float, applied: int, rate: float
    ) -> Iterable[NewValue]:
        """Apply the array rule to each gradient times `factor`.

        A user's rule runs at once, and changes nothing. Muon cannot fail, so it runs as the
        result is read, and only one parameter's temporaries are in memory.
        """
        values = self._new_values(kernels, grads, factor, applied, rate)
        if not isinstance(self.array_rule, Custom) or not (found := list(values)):
            return values
        (squares,) = kernels.fetch(kernels.squared_norms([x for _, x, _ in found])).get()
        if names := [self._names[found[k][0]] for k in np.flatnonzero(~np.isfinite(squares))]:
            raise NonFiniteError(
                f"update returned an inf or a NaN for {trees.summary(names)}, at step {applied} "
                "(the first is 0), though the gradients were finite. No weight has changed."
            )
        return found

    def store_values(self, kernels: MultiTensor, plan: Any, values: Iterable[NewValue]) -> None:
        """Round and store `new_values`, by a plan for `rules.STORING`."""
        for i, value, state in values:
            kernels.update(Method.SGD, plan, [np.negative(value, out=value)], self._rows[i])
            if state is not None:
                self.states[i] = state

    def _new_values(
        self, kernels: MultiTensor, grads: Sequence[Array], factor: float, applied: int, rate: float
    ) -> Iterator[NewValue]:
        rule, store = self.array_rule, self._parameters.store
        for i in self.members:
            (weight,) = kernels.values(self._rows[i])
            gradient = kernels.empty(weight.shape, FLOAT32)
            kernels.accumulate([gradient], [grads[i]], factor, first=True)
            if isinstance(rule, Custom):
                new = custom.stepped(
                    rule, weight, gradient, self.states[i], applied, self._names[i]
                )
                yield i, *new
            elif rule:
                row = store.own.rows[i]
                yield i, rule._update(weight, gradient, row.first_moment, rate, row.decays), None

    def _start_state(self) -> None:
        rule, working = self.array_rule, self._parameters.weights.working
        if isinstance(rule, Muon) and (odd := [i for i in self.members if working[i].ndim != 2]):
            names = trees.summary([self._names[i] for i in odd])
            raise ValueError(
                f"Muon trains only matrices, and not {names}. "
                'Give those another rule, as in {"*.w": Muon(), "*": AdamW()}.'
            )
        if isinstance(rule, Custom):
            with kernels_for(working[:1]) as kernels:
                for i in self.members:
                    (weight,) = kernels.values(self._rows[i])
                    self.states[i] = custom.first_state(rule, weight, self._names[i])


def by_glob(optimizer: Optimizer | Mapping[str, Optimizer]) -> dict[str, Optimizer]:
    """Check an `optimizer` argument. A single one is for the glob "*"."""
    rules = dict(optimizer) if isinstance(optimizer, Mapping) else {"*": optimizer}
    if not rules:
        raise ValueError('the dict of optimizers is empty; write {"*": amp.optim.AdamW(1e-3)}')
    for rule in rules.values():
        check_optimizer(rule)
    return rules


def name(rules: Mapping[str, Optimizer]) -> str:
    """Return what a checkpoint records of the optimizers, which must match when it is loaded."""
    if list(rules) == ["*"]:
        return rules["*"]._name
    return ", ".join(f"{glob}: {rule._name}" for glob, rule in rules.items())


def settings(rules: Mapping[str, Optimizer]) -> dict[str, Any]:
    """Return the hyperparameters but for the rate, for the ranks to compare."""
    facts: dict[str, Any] = {}
    for glob, optimizer in rules.items():
        own = optimizer._rule._asdict()
        if isinstance(inner := optimizer._innermost, Muon):
            own |= {x.name: repr(getattr(inner, x.name)) for x in dataclasses.fields(inner)[1:]}
        facts |= {key if glob == "*" else f"{key} of {glob!r}": x for key, x in own.items()}
    return facts


def check_shardable(rules: Mapping[str, Optimizer]) -> None:
    for inner in (optimizer._innermost for optimizer in rules.values()):
        if isinstance(inner, Custom | Muon):
            raise ValueError(f"{inner._name} takes whole arrays, and shard=True splits them")


def rated(groups: Sequence[Group]) -> list[Group]:
    """Return the groups that have a learning rate."""
    if found := [group for group in groups if group.schedule is not None]:
        return found
    raise AttributeError("a Custom rule has no lr: its update function holds the rate")


def set_rates(groups: Sequence[Group], given: Schedule | Mapping[str, Schedule]) -> None:
    known = {group.glob: group for group in rated(groups)}
    wanted = given if isinstance(given, Mapping) else dict.fromkeys(known, given)
    for glob in wanted.keys() - known.keys():
        raise unknown_name("group with a learning rate", glob, known)
    for glob, rate in {glob: checked_rate(rate) for glob, rate in wanted.items()}.items():
        known[glob].schedule = rate
