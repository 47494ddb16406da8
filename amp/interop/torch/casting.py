"""Decide what a policy does to one call of a PyTorch function.

`torch.compile` traces `chosen_dtype` and `run_as_cast`, so they read only plain tables.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch

from amp.interop.torch.arrays import NARROW_DTYPES
from amp.interop.torch.calls import TorchCall
from amp.policy.lists import group, listed_ops
from amp.policy.policy import Policy, listing

LISTED = frozenset(listed_ops("torch"))
CASTABLE = (*NARROW_DTYPES, torch.float32)  # as in torch.autocast, float64 is never touched

Action = Literal["narrow", "widen", "promote", "narrow if mixed", "promote if mixed"]
"""What happens to an op's operands. To promote is to cast them to the widest of their dtypes."""

CAST_BY_AUTOCAST = ("bmm", "conv1d", "conv2d", "conv3d", "linear", "matmul")
"""Autocast narrows these on every device, and caches their weights' casts, so amp need not."""
_NEED_ONE_DTYPE = group("torch", "follow", "needs_one_dtype")
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
_WRITE_ONE_DTYPE = ("masked_scatter", "scatter", "scatter_reduce", "setitem")
_RECURRENT = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_DEVICES = ("cpu", "cuda", "mps", "xpu", "hpu", "mtia", "xla")


@functools.lru_cache(maxsize=64)
def actions(policy: Policy) -> Mapping[str, Action]:
    """Return what the lists do to each op that PyTorch alone may treat otherwise."""
    chosen = {
        op: (_in_cast_model if policy.level == "O2" else _in_autocast)(policy, op) for op in LISTED
    }
    if policy.level == "O2":
        chosen |= dict.fromkeys(_WRITE_ONE_DTYPE, "promote if mixed")
    return {op: action for op, action in chosen.items() if action}


def _in_autocast(policy: Policy, op: str) -> Action | None:
    listed = listing(policy, op).list
    if policy.dtype == "float32" or listed == "deny":
        return "widen"
    if listed == "allow":
        return None if op in CAST_BY_AUTOCAST else "narrow"
    return "promote" if op in _NEED_ONE_DTYPE or op in policy.follow else None


def _in_cast_model(policy: Policy, op: str) -> Action | None:
    """A cast model has no lists. An op needs help only where float32 meets 16 bits."""
    if op in policy.deny or op in policy.allow:
        return "widen" if op in policy.deny else "narrow"
    listed = listing(policy, op).list
    if listed == "allow":
        return "narrow if mixed"
    refuses = listed == "deny" or op in (*_NEED_ONE_DTYPE, *_UPDATE_STATISTICS, *policy.follow)
    return "promote if mixed" if refuses else None


def device_of(operands: Iterable[torch.Tensor]) -> str:
    """Return the type of device that an op runs on."""
    for x in operands:
        if not x.is_cpu:
            return x.device.type
    return "cpu"


def in_autocast(device: str) -> bool:
    return device in _DEVICES and torch.is_autocast_enabled(device)


def chosen_dtype(
    action: Action | None, call: TorchCall, device: str, low: torch.dtype
) -> torch.dtype | None:
    """Return the dtype to cast a call's operands to, or None to leave the call to PyTorch."""
    if action is None or action == "widen":
        return action and torch.float32
    if action == "narrow":
        # cuDNN casts these weights into one block, and warns if they come one by one.
        return None if device == "cuda" and call.op in _RECURRENT else low
    floats = [x for x in call.operands() if x.dtype in CASTABLE]
    dtypes = [x.dtype for x in [x for x in floats if x.ndim] or floats]
    if not dtypes:
        return None
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0] if action == "promote" else None
    if call.in_place:
        return call.args[0].dtype if call.args[0].dtype in CASTABLE else None
    if action != "narrow if mixed":
        return torch.float32
    # Attention takes a float32 mask beside 16-bit operands, and the mask may not fit 16 bits.
    is_attention = call.op == "scaled_dot_product_attention"
    return None if is_attention and all(dtype == low for dtype in dtypes[:3]) else low


def run_as_cast(cast: TorchCall, original: TorchCall, device: str) -> Any:
    """Run `cast` with autocast off, so that its operands keep the dtypes that they were given."""
    if in_autocast(device) or torch.compiler.is_exporting():
        # A graph records this block, but would not record `torch.set_autocast_enabled`.
        with torch.autocast(device, torch.get_autocast_dtype(device), enabled=False):
            result = cast.run()
    else:
        result = cast.run()
    if cast.op in _UPDATE_STATISTICS and _is_training(cast):
        for used, given in zip(cast.operands()[1:], original.operands()[1:], strict=True):
            if used is not given and not isinstance(given, torch.nn.Parameter):
                given.data.copy_(used.detach())
    return result


def _is_training(norm: TorchCall) -> bool:
    """Return whether a batch or an instance norm may update its running statistics."""
    flags = [x for x in (*norm.args, *norm.kwargs.values()) if isinstance(x, bool)]
    return not flags or flags[0]
