"""Decode with a model that is written in plain NumPy, as it is or compiled."""

from collections.abc import Callable
from typing import Any

import gpt2
import numpy as np

import amp
from benchmarks.decoders import llama


def decoder(
    name: str, dtype: str, prompt: list[int], length: int, *, compiled: bool
) -> Callable[[int, int], np.ndarray]:
    """Read the prompt, and return a function from a token and its position to the next logits."""
    packs, dtype = dtype == "int8", dtype.replace("int8", "float16")
    model: Any = (gpt2 if "gpt2" in name else llama).load(name, dtype)
    cache = model.empty_cache(length)
    if packs:
        model.pack()
    if not compiled:  # NumPy need not keep its shapes fixed, so it attends only to what it has seen
        model(np.array(prompt), cache)
        return lambda token, t: model(np.array([token]), cache[..., : t + 1, :], t)[0]
    amp.autocast(dtype)(model)(np.array(prompt), cache)

    @amp.compile
    @amp.autocast(dtype)
    def step(model: Any, token: np.ndarray, cache: np.ndarray, t: np.ndarray) -> np.ndarray:
        return model(token, cache, t)[0].astype(np.float32)

    return lambda token, t: step(model, np.array([token]), cache, np.array(t))
