"""Notice a function that reads a differentiated array under another name."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Collection
from types import CodeType

from amp.base.code import captured, only_reads
from amp.base.containers import Attribute
from amp.tracing.bypasses.survey import Gradients, Path, Survey, shown
from amp.tracing.context import current_region
from amp.tracing.tape import Tape
from amp.tracing.tracer import Tracer

_REMEDY = (
    "Differentiate the object that the function reads, as in amp.grad(Model.loss)(model, x), or "
    "have the function use the argument. If the other is meant as a constant, give it a copy."
)

_CLEARED: weakref.WeakSet[CodeType] = weakref.WeakSet()
"""The functions whose closures and globals were searched in vain. The search may be long."""


class Aliases:
    """An argument that is a bare array, or a tree of the same layout, is never suspected.

    Those are data or a target network. Reading another alias is a mistake if its variable goes
    unused, or if the variable was gathered from an object into a list or a dict.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        sources = {path: survey.sources[value] for path, value in survey.variables.items()}
        self._variable_of = {
            id(x): path
            for path, x in sources.items()
            if type(x) is Tracer and x is not survey.slots[path].held
        }
        places = defaultdict(list)
        for path, slot in survey.slots.items():
            if id(slot.held) in self._variable_of:
                places[id(slot.held)].append(path)
        self._suspects: dict[Path, tuple[Path, bool]] = {}
        """Maps an alias to its variable, and to whether that was gathered from an object."""
        for key, paths in places.items():
            variable = self._variable_of[key]
            in_object = all(Attribute in map(type, path) for path in paths)
            renamed = all(path[-1] != variable[-1] for path in paths)
            if any(len(path) == 1 or path[1:] == variable[1:] for path in paths):
                del self._variable_of[key]
            elif in_object or renamed:
                self._suspects[paths[0]] = variable, in_object and renamed and len(variable) > 1
        survey.mark(self._suspects)

    def close(self) -> None:
        self._captured = self._find_captured() if self._variable_of else None
        self._is_only_route = not self._survey.tape.steps and self._is_reachable()

    def problem(self, gradients: Gradients, met: Collection[Tape]) -> str | None:
        for path, (variable, is_gathered) in self._suspects.items():
            if self._survey.marks[path] in met and (is_gathered or gradients[variable] is None):
                return _message(shown(path), variable)
        if self._captured:
            name, variable = self._captured
            return _message(f".{name} of an object in a closure or a global", variable)
        if self._is_only_route and all(g is None for g in gradients.values()):
            return (
                "the gradient is zero: the function does not use the argument that is "
                "differentiated, but can reach the same arrays through another argument, a "
                f"closure or a global. {_REMEDY}"
            )
        return None

    def _variables_by_id(self) -> dict[int, Path]:
        """Map the id of each differentiated array, traced or plain, to its variable."""
        survey, traced = self._survey, self._variable_of
        homes = {path: survey.sources[survey.variables[path]].home for path in traced.values()}
        stand_ins = current_region().call.stand_ins.items()
        plain = {id(home): path for path, home in homes.items() if home is not None}
        return traced | plain | {key: traced[id(x)] for key, x in stand_ins if id(x) in traced}

    def _is_reachable(self) -> bool:
        """Return whether the function can reach a differentiated array outside its argument."""
        wanted = self._variables_by_id()
        differentiated = {path[0] for path in self._survey.variables}
        others = [x for key, x in self._survey.arguments.items() if key not in differentiated]
        return bool(wanted) and any(id(x) in wanted for _, x in captured(others))

    def _find_captured(self) -> tuple[str, Path] | None:
        """Return an attribute of a captured object that the code reads, and its variable.

        Ops on a captured array are plain NumPy, so only the code can show that it is read.
        """
        function = self._survey.arguments[None]
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or code in _CLEARED:
            return None
        wanted, found = self._variables_by_id(), list(captured([function]))
        suspects = {
            key.name: variable
            for key, x in found
            if type(key) is Attribute and type(x) is not Tracer
            if len(variable := wanted.get(id(x), ())) > 1 and variable[-1] != key
        }
        for name, variable in suspects.items():
            if only_reads(name, [x for _, x in found]):
                return name, variable
        _CLEARED.add(code)
        return None


def _message(alias: str, variable: Path) -> str:
    return (
        f"the function reads {alias}, which is the same array as the differentiated "
        f"{shown(variable)}, but no gradient flows through it under that name. {_REMEDY}"
    )
