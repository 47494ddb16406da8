"""Decode with transformers: eagerly with its growing cache, or compiled with its static one."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.utils import logging


def load(name: str, dtype: str) -> Any:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    return model.eval().requires_grad_(False)


def decoder(
    name: str, dtype: str, prompt: list[int], length: int, *, compiled: bool
) -> Callable[[int, int], np.ndarray]:
    """Read the prompt, and return a function from a token and its position to the next logits."""
    model = load(name, dtype)
    torch.set_grad_enabled(False)
    cache: Any = (
        StaticCache(model.config, length) if compiled else DynamicCache(config=model.config)
    )

    def forward(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return model(tokens, position_ids=positions, cache=cache).logits[0, -1].float()

    forward(torch.tensor([prompt]), torch.arange(len(prompt))[None])
    options = {"freezing": True}
    step = torch.compile(forward, fullgraph=True, options=options) if compiled else forward

    def decode(token: int, t: int) -> np.ndarray:
        if t == len(prompt):
            cache.crop(t - int(cache.get_seq_length()))
        return step(torch.tensor([[token]]), torch.tensor([[t]])).numpy()

    return decode
