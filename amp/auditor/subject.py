"""Define the interface between the audit and a model of any framework."""

import functools
import os
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from amp.base.formats import FLOAT32, Array, normal_range
from amp.base.recipes import Rounded
from amp.base.sites import Site
from amp.policy import Policy
from amp.policy.site_entry import ROOT, SiteEntry

Key = Hashable
"""Names one value of one batch, and is the same under every policy."""
Keys = tuple[Key, ...]

Phase = Literal["forward", "backward"]
Role = Literal["result", "operand", "gradient"]
Terms = Literal["two", "many"]


@dataclass(frozen=True)
class Place:
    """Locates an op by a line of source, by a name, or by both."""

    file: str = ""
    line: int = 0
    function: str = ""
    path: tuple[str, ...] = ()
    """The functions that led here, outermost first."""
    text: str = ""
    span: tuple[int, int] = (0, 0)
    """The op's own part of `text`."""
    name: str = ""
    """An ONNX node's name, or a PyTorch module's path."""

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.name

    def __str__(self) -> str:
        if not self.line:
            return "the outermost module" if self.name == ROOT else self.name
        line = f"{os.path.basename(self.site)} in {self.function}"
        return f"{self.name} ({line})" if self.name not in ("", ROOT) else line


@functools.lru_cache(maxsize=1 << 14)
def place_of(site: Site, path: tuple[str, ...] = (), name: str = "") -> Place:
    return Place(site.file, site.line, site.function, path, site.line_text, site.columns, name)


@dataclass(slots=True)
class Event:
    """Describes one value of a run: an op's result, an operand that it narrows, or a gradient."""

    key: Key
    op: str
    """The op's name, for display only."""
    place: Place
    entries: tuple[SiteEntry, ...] = ()
    """The policy entries that bear on its precision."""
    adds: Terms | None = None
    """How many terms the op adds up: two in an addition or a subtraction, many in a sum."""
    role: Role = "result"
    rounded_to: np.dtype | None = None
    """The 16-bit format that it was rounded to here, if it was."""
    sources: Keys = ()
    flops: float = 0
    """The op's FLOPs, if it is a matmul or a convolution."""
    low_flops: bool = False
    fill: float = 0.0
    """The constant that it fills in, if it is a masking op."""
    saturates: bool = False
    """Whether the op gives the same for inf as for any large value, as `tanh` does.

    The audit then experiments, by writing to the values that it is shown before this op. So a front
    end sets it only where those are the run's own arrays, and not copies.
    """

    def sibling(self, key: Key, role: Role, to: np.dtype | None, sources: Keys) -> "Event":
        """Return the event of another value of the same op, which is rounded to `to`."""
        return Event(key, self.op, self.place, self.entries, self.adds, role, to, sources)

    @property
    def phase(self) -> Phase:
        return "backward" if self.role == "gradient" else "forward"

    @property
    def limit(self) -> float:
        """The largest finite value of the format that the value is stored in."""
        return normal_range(self.rounded_to or FLOAT32)[1]


class Output(NamedTuple):
    name: str
    values: np.ndarray
    sources: Keys
    is_gradient: bool = False


class Matmul(NamedTuple):
    """Names a matmul of the source, which may run many times."""

    entry: SiteEntry
    """The entry that would give it a recipe, if it had a `matmul`."""
    op: str
    place: Place


ProductWatcher = Callable[[Matmul, Rounded, Array, Array], None]
"""Is shown each product that a recipe rounds, with its operands before that."""


class Observer(Protocol):
    products: ProductWatcher | None

    def see(self, event: Event, values: np.ndarray) -> None:
        """Observe one value, without keeping `values`. Gradients carry the loss scale."""

    def loss_scale(self, low_gradients: Sequence[Key], low_loss: bool) -> float:
        """Return the loss scale for the backward pass, given which gradients will be 16-bit."""


class Subject(Protocol):
    name: str
    batches: int
    notes: list[str]
    """What the user should know of how the model was run."""
    recipes: Set[str]
    """The recipes that the model's own code was seen to ask for."""

    def run(self, policy: Policy, batch: int, observer: Observer) -> list[Output]:
        """Run one batch from the same state as every other time. Gradients come back unscaled."""
