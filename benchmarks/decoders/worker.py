"""One contender, in a process of its own. A step is one token of greedy decoding."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.models.worker import serve

Decoder = Callable[[int, int], np.ndarray]
"""Given a token and its position, a decoder returns the logits of the next token."""


def decoder(contender: str, name: str, dtype: str, prompt: list[int], length: int) -> Decoder:
    module = "in_torch" if contender.startswith("torch") else "in_numpy"
    make = importlib.import_module(f"benchmarks.decoders.{module}").decoder
    return make(name, dtype, prompt, length, compiled=contender.endswith(".compile"))


def greedily(decode: Decoder, token: int, positions: range) -> Iterator[np.ndarray]:
    """Yield the logits at each position, starting from `token`."""
    for t in positions:
        yield (logits := decode(token, t))
        token = int(logits.argmax())


def divergence(logits: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean Kullback-Leibler divergence, in nats, from the expected predictions."""
    p, q = (
        x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.array([expected, logits], float)
    )
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def main(contender: str, name: str, dtype: str) -> None:
    """The file that $REFERENCE names has a text, and transformers' logits after its prompt."""
    with np.load(os.environ["REFERENCE"]) as reference:
        tokens, expected = reference["tokens"].tolist(), reference["logits"]
    positions = range(len(tokens))[-len(expected) :]
    decode = decoder(contender, name, dtype, tokens[: positions[0]], len(tokens))

    def forever() -> Iterator[np.ndarray]:
        while True:
            yield from greedily(decode, tokens[positions[0]], positions)

    serve(
        lambda: divergence(np.array([decode(tokens[t], t) for t in positions]), expected),
        forever().__next__,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
