"""Fit a policy's module paths to a model, through the wrappers that put a prefix on them."""

import dataclasses
from collections.abc import Iterator

import torch

from amp.base.errors import unknown_name
from amp.policy.policy import Policy
from amp.policy.site_entry import ROOT, SiteEntry, covers_module, keeps_tensor

_WRAPPED = ("module", "base_model", "model")
"""The attributes in which DistributedDataParallel and PEFT's two wrappers hold a model."""
_PREFIXES = ("module.", "base_model.model.")
_ADAPTED = "base_layer"
"""The attribute in which a PEFT adapter holds the layer whose place it took."""


def modules_of(root: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {path or ROOT: module for path, module in root.named_modules()}


def layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield a module, then the one that it wraps, and so on inwards."""
    yield module
    children = dict(module.named_children())
    inner = [children[name] for name in _WRAPPED if name in children] or list(children.values())
    if len(inner) == 1 and not isinstance(module, torch.nn.Sequential):
        yield from layers(inner[0])


def fitted(model: torch.nn.Module, policy: Policy) -> tuple[torch.nn.Module, Policy]:
    """Return the outermost layer of `model` that has every module of the policy, and the policy.

    The policy loses its prefixes if it was written for a wrapped model, and this one is not.
    """
    attempts = []
    for candidate in (policy, dataclasses.replace(policy, sites=map(_unwrapped, policy.sites))):
        for root in layers(model):
            if not (misfits := list(_misfits(root, candidate))):
                return root, candidate
            attempts.append(misfits)
    nearest = min(attempts, key=len)[0]
    has_adapters = any(_ADAPTED in module._modules for module in model.modules())
    needs_adapters = not has_adapters and any(".lora_" in str(e.module) for e in policy.sites)
    order = " It names an adapter, so add the adapters first." * needs_adapters
    raise ValueError(f"the policy does not fit {type(model).__name__}: {nearest}{order}")


def _misfits(root: torch.nn.Module, policy: Policy) -> Iterator[ValueError]:
    modules = modules_of(root)
    for entry in policy.sites:
        if not any(covers_module(entry, path) for path in modules):
            yield unknown_name("module", entry.module, modules)
        elif entry.tensor is not None:
            names = [
                (path, name)
                for path, module in modules.items()
                if covers_module(entry, path)
                for name, _ in (
                    *module.named_parameters("", False),
                    *module.named_buffers("", False),
                )
            ]
            if not any(keeps_tensor(entry, path, name) for path, name in names):
                what = f"parameter or buffer of {entry.module!r}"
                yield unknown_name(what, entry.tensor, [name for _, name in names])


def _unwrapped(entry: SiteEntry) -> SiteEntry:
    path = f"{entry.module}."
    for prefix in _PREFIXES:
        path = path.removeprefix(prefix)
    return dataclasses.replace(entry, module=path[:-1].removesuffix(f".{_ADAPTED}") or ROOT)
