"""Train with Lightning in 16 bits, over float32 master weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import HalfPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.nn.modules.batchnorm import _NormBase

from amp.base.files import FilePath
from amp.base.formats import NARROW_NAMES, format_named, is_narrow
from amp.base.sites import caller
from amp.interop.torch import apply_policy, storage, wrap_optimizer
from amp.interop.torch import optimizer as wrapping
from amp.interop.torch.masters import Master, master_of
from amp.optim.monitor.writer import Monitor, check_monitor
from amp.optim.scaling import LossScaler, chosen_scaler
from amp.policy.policy import Policy, resolve

__all__ = ["MasterWeights"]


class MasterWeights(HalfPrecision):
    """A precision plugin: `Trainer(plugins=[MasterWeights("bfloat16")])`.

    It casts the model and its inputs as Lightning's "bf16-true" and "16-true" do, and gives each
    optimizer to `wrap_optimizer`. The masters start from the weights as they were before the cast.

    Args:
        dtype: "float16" or "bfloat16".
        scaler: A `LossScaler`, None, or "auto": dynamic for float16, and else none.
        policy: An audit's `Policy`, or its path. At level O2 it decides what is cast. At level O1
            nothing is, and the model runs under `torch.autocast`.
        monitor: An `amp.Monitor`. A second optimizer logs to `NAME.1.jsonl` beside it, and so on.

    Raises:
        ValueError: `dtype` is not a 16-bit format, or is not the policy's.

    >>> MasterWeights("float16").precision
    '16-true'
    """

    def __init__(
        self,
        dtype: Any = "bfloat16",
        *,
        scaler: LossScaler | str | None = "auto",
        policy: Policy | FilePath | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        low = format_named(str(dtype)[6:] if isinstance(dtype, torch.dtype) else dtype)
        if not is_narrow(low.dtype):
            raise ValueError(f"dtype must be {NARROW_NAMES}; for float32, use no plugin")
        super().__init__("16-true" if low.name == "float16" else "bf16-true")
        self._dtype, self._policy = getattr(torch, low.name), resolve(policy, "torch")
        if self._policy and self._policy.dtype != low.name:
            raise ValueError(f"the policy is for {self._policy.dtype}, but dtype is {low.name}")
        check_monitor(monitor)
        self._scaler, self._monitor = chosen_scaler(scaler, [low.dtype]), monitor
        self._is_cast = not (self._policy and self._policy.level == "O1")
        self._originals: dict[torch.Tensor, torch.Tensor] = {}
        """Each parameter's value from before the cast, until its master has been made."""
        self._wrappers: list[Any] = []
        """These hold the masters, which an optimizer that replaces one of them takes over."""
        self._module: Any = None

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
        strategy = module.trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            raise TypeError(f"{type(strategy).__name__} keeps master weights of its own")
        self._module = module
        if self._is_cast:
            _warn_of_averaging(module.trainer.callbacks)
        earlier = self._originals  # `validate` may have cast the model before `fit`.
        self._originals = {p: earlier.get(p, p.data) for p in module.parameters()}
        if self._policy:
            apply_policy(module, self._policy)
        else:
            # Running statistics would stall in 16 bits, and PyTorch's kernels take them in float32.
            kept = [path for path, m in module.named_modules() if isinstance(m, _NormBase)]
            sites = [{"module": path} for path in kept]
            storage.cast(module, Policy(str(self._dtype)[6:], level="O2", sites=sites))
        for part in module.modules() if self._is_cast else ():
            if isinstance(part, LightningModule):
                part._dtype = self._dtype  # `self.dtype`, which `Module.to` would have set
        return module

    def connect(
        self, model: torch.nn.Module, optimizers: list[Any], lr_schedulers: list[Any]
    ) -> tuple[torch.nn.Module, list[Any], list[Any]]:
        wrapped = [self._wrapped(each, i) for i, each in enumerate(optimizers)]
        if optimizers:
            self._originals, self._wrappers = {}, list(wrapped)
        return model, wrapped, lr_schedulers

    def convert_input(self, data: Any) -> Any:
        return super().convert_input(data) if self._is_cast else data

    def tensor_init_context(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # The masters start from float32 weights.

    def forward_context(self) -> contextlib.AbstractContextManager[None]:
        if self._policy is None:
            return super().forward_context()
        if self._is_cast:
            return contextlib.nullcontext()  # The audit ran with float32 as the default dtype.
        return torch.autocast(self._module.device.type, self._dtype)

    def backward(
        self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Under manual optimization Lightning names no optimizer. Any will do, since the scale is
        # recorded with each gradient.
        if (wrapper := self._wrapper_of(optimizer)) is None:
            model.backward(tensor, *args, **kwargs)
            return
        with _outside_the_model(tensor.device.type), wrapper._scaled(tensor) as scaled:
            model.backward(scaled, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def unscaled() -> Any:
            with self.forward_context() if is_manual else contextlib.nullcontext():
                result = closure()
            optimizer.unscale()
            return result

        # A training step logs and updates statistics, so an overflow skips it, and does not
        # repeat it.
        optimizer = self._wrapper_of(optimizer)
        is_manual = not model.automatic_optimization
        evaluate = functools.partial(self._wrap_closure, model, optimizer, unscaled)
        with _outside_the_model(model.device.type):
            return optimizer._stepping.step(evaluate, kwargs, repeats=False)

    def unscale_gradients(self, optimizer: Any) -> None:
        self._wrapper_of(optimizer).unscale()

    def clip_gradients(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self.unscale_gradients(optimizer)  # Under manual optimization nothing has yet.
        super().clip_gradients(optimizer, *args, **kwargs)

    def _wrapper_of(self, optimizer: Any) -> Any:
        """Return an optimizer's wrapper, or for None the first."""
        strategy = self._module.trainer.strategy
        # A callback may have put in new optimizers since `connect`.
        if any(not isinstance(x, wrapping.MasterWeights) for x in strategy.optimizers):
            strategy.optimizers = self.connect(self._module, strategy.optimizers, [])[1]
        optimizer = getattr(optimizer, "_optimizer", optimizer)  # Lightning's proxy
        return next((x for x in strategy.optimizers if optimizer in (None, x)), optimizer)

    def _wrapped(self, optimizer: Any, index: int) -> wrapping.MasterWeights:
        held = [p for group in optimizer.param_groups for p in group["params"]]
        # The list keeps the masters alive until the wrapper has taken them.
        masters = [master_of(p, self._originals[p]) for p in held if self._was_cast(p)]
        if not isinstance(optimizer, wrapping.MasterWeights):
            monitor = self._monitor
            if monitor and index:
                path = monitor.path.with_stem(f"{monitor.path.stem}.{index}")
                monitor = Monitor(path, monitor.every)
            optimizer = wrap_optimizer(optimizer, scaler=self._scaler, monitor=monitor)
        del masters
        optimizer._stepping.weights.names = {p: name for name, p in self._module.named_parameters()}
        return optimizer

    def _was_cast(self, p: torch.Tensor) -> bool:
        return not isinstance(p, Master) and p in self._originals and p.dtype == self._dtype


def _warn_of_averaging(callbacks: list[Any]) -> None:
    if any(base.__name__ == "WeightAveraging" for x in callbacks for base in type(x).__mro__):
        caller().warn(
            "WeightAveraging passes its average through the model's 16-bit weights at each "
            "validation, which rounds it, so a slow average stalls. To keep the weights in "
            "float32, give MasterWeights a policy of level O1.",
            RuntimeWarning,
        )


@contextlib.contextmanager
def _outside_the_model(device: str) -> Iterator[None]:
    """Undo `forward_context`, in which manual optimization would make 16-bit optimizer state."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32 if default.itemsize < 4 else default)
    try:
        with torch.autocast(device, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)
        torch.clear_autocast_cache()
