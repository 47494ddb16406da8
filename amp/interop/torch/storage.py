"""Cast a model's parameters and buffers for level O2, and describe a model that is cast already."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from amp.interop.torch.arrays import is_narrow
from amp.interop.torch.casting import CASTABLE
from amp.policy.policy import Policy, kept_entries
from amp.policy.site_entry import ROOT, SiteEntry, keeps_tensor

_MASK_OR_BOUND = re.compile(r"(^|_)(best|bounds?|limits?|mask|max|min|threshold)($|_)")
"""The names of tensors that hold infinities on purpose."""


class Stored(NamedTuple):
    """Describes a float parameter or buffer, at one of the places that hold it."""

    path: str
    module: torch.nn.Module
    name: str
    tensor: torch.Tensor

    @property
    def full_name(self) -> str:
        return self.name if self.path == ROOT else f"{self.path}.{self.name}"

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.tensor, torch.nn.Parameter)

    @property
    def entry(self) -> SiteEntry:
        return SiteEntry(module=self.path, tensor=self.name)


def stored_in(root: torch.nn.Module) -> Iterator[Stored]:
    for path, module in root.named_modules():
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, x in (*module.named_parameters(recurse=False), *buffers):
            if x.dtype in (*CASTABLE, torch.float64):
                yield Stored(path or ROOT, module, name, x)


def kept_by(policy: Policy, root: torch.nn.Module) -> list[Stored]:
    """Return the parameters and buffers that a policy of level O2 keeps in float32."""
    entries = kept_entries(policy)
    return [x for x in stored_in(root) if any(keeps_tensor(e, x.path, x.name) for e in entries)]


def casts(root: torch.nn.Module, policy: Policy) -> Iterator[tuple[Stored, torch.dtype]]:
    """Yield each tensor whose dtype a policy of level O2 changes, with its new dtype.

    A tied weight is kept if any of its places is.
    """
    kept = {id(x.tensor) for x in kept_by(policy, root)}
    for x in stored_in(root):
        dtype = torch.float32 if id(x.tensor) in kept else getattr(torch, policy.dtype)
        if x.tensor.dtype != dtype:
            yield x, dtype


def cast(root: torch.nn.Module, policy: Policy) -> None:
    """Cast a model in place, as `Module.to` would, but for the tensors that the policy keeps."""
    for stored, dtype in casts(root, policy):
        x = stored.tensor
        if stored.is_buffer:
            # A loaded buffer is often a view, and `torch.export` refuses one unlike its base.
            setattr(stored.module, stored.name, x.to(dtype))
        else:
            gradient, x.grad = x.grad, None
            x.data = x.data.to(dtype)
            x.grad = None if gradient is None else gradient.to(dtype)


def narrow_dtype(root: torch.nn.Module) -> torch.dtype | None:
    """Return the 16-bit dtype that most of a model's 16-bit parameters have, if it has any.

    A model with no parameters goes by its buffers.
    """
    stored = list(stored_in(root))
    tensors = [x.tensor for x in stored if not x.is_buffer] or [x.tensor for x in stored]
    counts = Counter(x.dtype for x in tensors if is_narrow(x.dtype))
    return counts.most_common(1)[0][0] if counts else None


def wide_entries(root: torch.nn.Module) -> list[SiteEntry]:
    """Return the entries under which `cast` leaves a partly cast model as it stands."""
    return [x.entry for x in stored_in(root) if not is_narrow(x.tensor.dtype)]


def ruined(root: torch.nn.Module) -> list[Stored]:
    """Return the 16-bit parameters and buffers that hold an infinity, and are no mask or bound."""
    return [x for x in stored_in(root) if is_narrow(x.tensor.dtype) and _is_ruined(x)]


def _is_ruined(stored: Stored) -> bool:
    x, name = stored.tensor.detach(), stored.name
    if x.layout != torch.strided or _MASK_OR_BOUND.search(name) or not x.isinf().any():
        return False
    if x.isposinf().any() or name.startswith("running_"):
        return True
    return not (stored.is_buffer or "bias" in name or x.unique().tolist() == [-torch.inf, 0])


def rounded_buffers(stored: list[Stored]) -> str:
    """Name the 16-bit buffers that a cast may have rounded, or return "" if there are none.

    A buffer that holds only small integers and infinities, as a mask does, has lost nothing.
    """
    by_name: dict[str, list[Stored]] = {}
    for x in stored:
        if x.is_buffer and is_narrow(x.tensor.dtype) and not _is_exact(x.tensor):
            by_name.setdefault(x.name, []).append(x)
    return ", ".join(
        repr(first.full_name) + f" and {len(others)} more of that name" * bool(others)
        for first, *others in by_name.values()
    )


def _is_exact(x: torch.Tensor) -> bool:
    if x.is_meta or x.layout != torch.strided:
        return True
    is_small_integer = (x == x.round()) & (x.abs() < 1 / torch.finfo(x.dtype).eps)
    return bool((is_small_integer | (x <= torch.finfo(x.dtype).min)).all())
