"""Report a run's tensors and their gradients to the audit, and track what each came from."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amp.auditor.subject import Event, Key, Observer
from amp.interop.torch.arrays import NARROW_DTYPES, is_measurable, is_narrow, to_numpy
from amp.policy.site_entry import SiteEntry


class Provenance(NamedTuple):
    """Records which observed values a tensor came from."""

    sources: tuple[Key, ...] = ()
    entries: tuple[SiteEntry, ...] = ()
    """The site entries that would make the tensor float32, if it is 16-bit."""


class Tracker:
    """Holds the provenance of each live tensor of one run."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.origins = WeakIdKeyDictionary()
        self.backward = False
        """Whether the audit's own backward pass has begun. The model may take gradients too."""
        self.low_gradients: list[Key] = []
        self._users: defaultdict[Key, list[Key]] = defaultdict(list)

    def origin(self, tensors: Iterable[torch.Tensor]) -> Provenance:
        """Return the provenance of a value that is computed from `tensors`."""
        found = [(x, self.origins[x]) for x in tensors if x in self.origins]
        return Provenance(
            tuple(dict.fromkeys(key for _, origin in found for key in origin.sources)),
            tuple(dict.fromkeys(e for x, of in found if is_narrow(x.dtype) for e in of.entries)),
        )

    def gradients_into(self, key: Key) -> tuple[Key, ...]:
        return tuple((user, "gradient") for user in self._users[key])

    def see(self, event: Event, x: torch.Tensor, values: torch.Tensor | None = None) -> None:
        """Report `x` now, by its `values` if they are given, and its gradient when that comes."""
        self.observer.see(event, to_numpy(x if values is None else values))
        self.origins[x] = Provenance((event.key,), event.entries)
        for source in event.sources:
            self._users[source].append(event.key)
        if x.requires_grad and not x.is_leaf:
            x.register_hook(functools.partial(self._see_gradient, event))
            self.low_gradients += [(event.key, "gradient")] * is_narrow(x.dtype)

    def _see_gradient(self, of: Event, gradient: torch.Tensor | None) -> None:
        if self.backward and gradient is not None and is_measurable(gradient):
            low, sources = NARROW_DTYPES.get(gradient.dtype), (*self.gradients_into(of.key), of.key)
            event = of.sibling((of.key, "gradient"), "gradient", low, sources)
            self.observer.see(event, to_numpy(gradient))
