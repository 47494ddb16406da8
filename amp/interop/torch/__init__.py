"""Apply an audit's policy under `torch.autocast`, and train a 16-bit PyTorch model."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'amp.interop.torch needs PyTorch: run `pip install ".[torch]"` in a clone', name="torch"
    )

from amp.interop.torch.applied import apply_policy
from amp.interop.torch.optimizer import wrap_optimizer

__all__ = ["apply_policy", "wrap_optimizer"]
