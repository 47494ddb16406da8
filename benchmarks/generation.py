"""Greedy decoding with pretrained models: `amp.compile` beside plain NumPy and PyTorch.

python -m benchmarks.generation [MODEL ...] [--without CONTENDER ...]
"""

import argparse
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.decoders import in_torch
from benchmarks.models.race import OURS, Entry, race
from benchmarks.timing import machine

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")
CONTENDERS = {
    "numpy": ("float32",),
    OURS: ("float32", "bfloat16", "float16", "int8"),
    "torch": ("float32", "bfloat16"),
    "torch.compile": ("float32", "bfloat16"),
}
PROMPT, NEW, ROUNDS = 64, 64, 7
TEXT = (
    "A computer stores a number in a fixed count of bits, and so must round it. With fewer bits "
    "the rounding is coarser, but twice as many numbers pass from memory to the processor in each "
    "second. A language model reads every one of its weights for each word that it writes, and "
    "does little else with them. It follows that the speed at which it writes depends on"
)
MOST_DIVERGENCE = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 5e-2, "int8": 0.1}
"""In nats. GPT-2's logits are near -100, where bfloat16 moves in steps of a half."""


def write_reference(name: str, path: Path) -> None:
    """Save transformers' greedy continuation in float32, with its logits from an uncached pass."""
    model = in_torch.load(name, "float32")
    prompt = AutoTokenizer.from_pretrained(name).encode(TEXT)[-PROMPT - 1 :]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=NEW - 1, eos_token_id=None)
    np.savez(path, tokens=tokens[0].numpy(), logits=model(tokens).logits[0, PROMPT:].numpy())


def compare(name: str, without: Collection[str]) -> None:
    entries = [Entry(x, name, d) for x in CONTENDERS if x not in without for d in CONTENDERS[x]]
    with tempfile.TemporaryDirectory() as folder:
        write_reference(name, path := Path(folder, "reference.npz"))
        results = race(entries, ROUNDS, "benchmarks.decoders.worker", REFERENCE=str(path))
    print(f"\n{name:28}{'tokens/s':>10}{'first, s':>10}{'divergence':>12}")
    for (contender, _, dtype), x in results.items():
        print(f"{f'{contender} {dtype}':28}{1e3 / x.ms:10.1f}{x.first:10.1f}{abs(x.loss):12.1e}")
    for peer, target in (("numpy", 1.7), ("torch", 1)):
        if theirs := [x.ms for entry, x in results.items() if entry.contender.startswith(peer)]:
            for dtype in ("bfloat16", "float16"):
                ratio = min(theirs) / results[Entry(OURS, name, dtype)].ms
                print(
                    f"Our {dtype} / the best of {peer}: {ratio:.2f} (target {target})", flush=True
                )
    narrow = min(results[Entry(OURS, name, dtype)].ms for dtype in ("bfloat16", "float16"))
    ratio = narrow / results[Entry(OURS, name, "int8")].ms
    print(f"Our int8 / the better of our 16-bit formats: {ratio:.2f} (target 1.5)")
    for entry, x in results.items():
        assert abs(x.loss) < MOST_DIVERGENCE[entry.dtype], f"{entry} disagrees with transformers"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="a GPT-2 or a Llama, by name")
    parser.add_argument("--without", nargs="+", default=(), choices=CONTENDERS.keys() - {OURS})
    args = parser.parse_args()
    print(machine("torch", "transformers"))
    print(f"{NEW} tokens after a prompt of {PROMPT}. The first {NEW} include any compiling.")
    for name in args.models:
        compare(name, args.without)


if __name__ == "__main__":
    main()
