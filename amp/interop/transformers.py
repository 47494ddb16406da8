"""Train with Hugging Face's `Trainer` in 16 bits, over float32 master weights."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from amp.interop.torch import wrap_optimizer
from amp.interop.torch.optimizer import MasterWeights
from amp.optim.monitor.writer import Monitor, check_monitor
from amp.optim.scaling import LossScaler

__all__ = ["MasterWeightsMixin"]


class MasterWeightsMixin:
    """Goes before `Trainer`, or a subclass of it, among a class's bases.

    It gives the optimizer to `wrap_optimizer`, and routes the backward pass and clipping through
    that. The model keeps the dtype that it was loaded in.

    Args:
        scaler: A `LossScaler`, None, or "auto": dynamic if the model or `fp16=True` uses float16.
        monitor: An `amp.Monitor`.

    The other arguments are the trainer's.

    Raises:
        TypeError: The trainer uses DeepSpeed or FSDP, which keep master weights of their own.

    >>> from transformers import Trainer
    >>> class MasterTrainer(MasterWeightsMixin, Trainer):
    ...     pass
    """

    accelerator: Any
    args: Any
    model: Any
    optimizer: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[1 : cls.__mro__.index(MasterWeightsMixin)]
        for base in earlier:
            if "create_optimizer" in vars(base) and not issubclass(base, MasterWeightsMixin):
                raise TypeError(
                    f"MasterWeightsMixin has no effect after {base.__name__}: "
                    f"write `class {cls.__name__}(MasterWeightsMixin, {base.__name__})`"
                )

    def __init__(
        self,
        *args: Any,
        scaler: LossScaler | str | None = "auto",
        monitor: Monitor | None = None,
        **kwargs: Any,
    ) -> None:
        check_monitor(monitor)
        self._amp_scaler, self._amp_monitor = scaler, monitor
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Make the accelerator, and take over what it does for a `GradScaler`."""
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        accelerator = self.accelerator
        if (kind := accelerator.distributed_type.value) in ("DEEPSPEED", "FSDP"):
            raise TypeError(f"{kind} keeps master weights of its own, so leave out the mixin")
        prepare = accelerator.prepare_optimizer

        def prepare_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            # Here it is seen however it was made: by `optimizers=`, or by a subclass.
            prepared = prepare(self._with_masters(optimizer), *args, **kwargs)
            prepared.__class__ = _Prepared
            return prepared

        def backward(loss: torch.Tensor, **options: Any) -> None:
            self._wrapper().backward(loss / accelerator.gradient_accumulation_steps, **options)

        accelerator.scaler = None
        accelerator.prepare_optimizer = prepare_optimizer
        accelerator.backward = backward
        accelerator.unscale_gradients = lambda optimizer=None: self._wrapper().unscale()

    def _wrapper(self) -> MasterWeights:
        return _unprepared(self.optimizer)

    def _with_masters(self, optimizer: Any) -> Any:
        if not isinstance(_unprepared(optimizer), MasterWeights):
            # The optimizer may hold only float32 adapters, whose gradients come through float16.
            is_half = self.args.fp16 or any(
                p.dtype == torch.float16 for p in self.model.parameters()
            )
            needs_one = self._amp_scaler == "auto" and is_half
            scaler = LossScaler() if needs_one else self._amp_scaler
            optimizer = wrap_optimizer(optimizer, scaler=scaler, monitor=self._amp_monitor)
        names = {p: name for name, p in self.model.named_parameters()}
        _unprepared(optimizer)._stepping.weights.names = names
        return optimizer


class _Prepared(AcceleratedOptimizer):
    @property
    def step_was_skipped(self) -> bool:
        """The trainer holds the schedule back after such a step."""
        return _unprepared(self).skipped


def _unprepared(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
