"""Decide what a policy does to one call under `torch.autocast`."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from amp.interop.torch.arrays import NARROW_DTYPES
from amp.interop.torch.calls import TorchCall
from amp.policy.lists import group, listed_ops
from amp.policy.policy import Policy, listing

LISTED = listed_ops("torch")

CASTABLE = {*NARROW_DTYPES, torch.float32}  # as in torch.autocast, float64 is never touched
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
_CAST_BY_AUTOCAST = ("bmm", "conv1d", "conv2d", "conv3d", "linear", "matmul")
"""Autocast narrows these on every device, and caches their weights' casts, so amp need not."""
_NEED_ONE_DTYPE = group("torch", "follow", "needs_one_dtype")
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_has_autocast = functools.cache(torch.amp.is_autocast_available)


@functools.lru_cache(maxsize=64)
def departures(policy: Policy) -> frozenset[str]:
    """Return the ops for which `torch.autocast` alone may not do what the lists say."""

    def departs(op: str) -> bool:
        listed = listing(policy, op)
        if listed.list == "follow":
            return _is_promoted(policy, op)
        return listed.list == "deny" or op not in _CAST_BY_AUTOCAST

    return frozenset(LISTED if policy.dtype == "float32" else filter(departs, LISTED))


def autocast_device(operands: Iterable[torch.Tensor]) -> str | None:
    """Return the type of device that an op runs on, if autocast is on there."""
    device = next((x.device.type for x in operands if not x.is_cpu), "cpu")
    return device if _has_autocast(device) and torch.is_autocast_enabled(device) else None


def chosen_dtype(policy: Policy, call: TorchCall, device: str, pinned: bool) -> torch.dtype | None:
    """Return the dtype to cast a listed op's operands to, or None to leave the op to PyTorch."""
    listed = listing(policy, call.op)
    if pinned or policy.dtype == "float32" or listed.list == "deny":
        return torch.float32
    if listed.list == "allow":
        # cuDNN casts these weights into one block, and warns if they come one by one.
        is_cudnns = device == "cuda" and call.op in _RECURRENT
        return None if is_cudnns else torch.get_autocast_dtype(device)
    if not _is_promoted(policy, call.op):
        return None
    floats = [x for x in call.operands() if x.dtype in CASTABLE]
    dtypes = {x.dtype for x in [x for x in floats if x.ndim] or floats}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def run_as_cast(cast: TorchCall, original: TorchCall, device: str) -> Any:
    """Run `cast` with autocast off, so that its operands keep the dtypes that they were given."""
    was_enabled = torch.is_autocast_enabled(device)
    torch.set_autocast_enabled(device, False)
    try:
        result = cast.run()
    finally:
        torch.set_autocast_enabled(device, was_enabled)
    if cast.op in _UPDATE_STATISTICS:
        for used, given in zip(cast.operands()[1:], original.operands()[1:], strict=True):
            if used is not given and not isinstance(given, torch.nn.Parameter):
                given.data.copy_(used.detach())
    return result


def _is_promoted(policy: Policy, op: str) -> bool:
    """Return whether amp casts a follow op's operands to one dtype, instead of leaving them."""
    return op in _NEED_ONE_DTYPE or op in policy.follow
