"""Give an op the narrower of the dtypes that the CPU's autocast and CUDA's would give it.

An audit runs on one device, and its verdict must hold on both.
"""

import torch

from amp.interop.torch import casting
from amp.interop.torch.arrays import is_narrow
from amp.interop.torch.calls import TorchCall
from amp.policy.lists import built_in, group

_LISTS = built_in("float16", "torch")
_HIDE_MATMULS = group("torch", "deny", "hides_matmuls")
_LOSSES = group("torch", "deny", "is_a_loss") - {"log_softmax", "logsumexp"}
_WIDENED_BY_BOTH = _LOSSES | {"cdist", "grid_sample", "grid_sampler", "prod"}

AS_ON_CUDA: dict[str, casting.Action] = {"pad": "promote"}
"""Only the CPU's autocast widens a pad that reflects or replicates. `apply_policy` lets it."""


def worse_alone(call: TorchCall, device: str) -> torch.dtype | None:
    """Return the dtype to impose on an op that no policy governs, or None to leave it alone."""
    op = call.op
    if call.in_place or op not in _LISTS or not casting.in_autocast(device):
        return None
    action = AS_ON_CUDA.get(op)
    if _LISTS[op].list == "allow" and op not in casting.CAST_BY_AUTOCAST:
        action = "narrow"
    elif _LISTS[op].list == "deny" and op not in _WIDENED_BY_BOTH | _HIDE_MATMULS:
        action = "promote"  # One of the devices leaves it in the dtype of its operands.
    return casting.chosen_dtype(action, call, device, torch.get_autocast_dtype(device))


def may_be_narrow(call: TorchCall) -> bool:
    """Return whether autocast alone may run in 16 bits, or refuse, a call that amp widens."""
    if call.op in _WIDENED_BY_BOTH:
        return False
    return call.op in _HIDE_MATMULS or any(is_narrow(x.dtype) for x in call.operands())
