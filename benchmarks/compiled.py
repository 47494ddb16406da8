"""`amp.compile` beside PyTorch and JAX: loss and gradients, each contender in its own process.

python -m benchmarks.compiled [PART or MODEL ...] [--avx2] [--peers NAME ...] [--chart FILE]

`--rounds 0` only fills the compilers' caches. The peak memory of a later run is then without them.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.models import growth, processor
from benchmarks.models.race import OURS, PEERS, Entry, Results, race
from benchmarks.timing import machine

PARTS = {
    "sizes": ("small", "long", "gpt2"),
    "attention": ("einsum", "loop", "op", "rotary"),
    "others": ("odd", "mlp", "llama", "cnn"),
    "memory": ("growth",),
    "start": ("first-call",),
}
LIKE_LONG = ("long", "einsum", "loop", "op")
"""These compute one function, which the peers spell with their fused attention."""
TARGETS = {"small": (1.6, 1.05), "gpt2": (1.35, 1.05)}
TARGETS |= dict.fromkeys(("long", *PARTS["attention"]), (1.7, 1.3))
"""These are the speed-ups to reach, with bfloat16 instructions and without."""
TIMES = (1024, 2048, 4096, 10240)


@dataclass
class Field:
    """A field is the peers that amp runs against, on this processor."""

    peers: Sequence[str]
    slow_in_pytorch: Sequence[str]
    rounds: int

    @property
    def has_bfloat16(self) -> bool:
        return "bfloat16" not in self.slow_in_pytorch

    def compare(self, models: Sequence[str], dtype: str) -> Results:
        """Race spellings of one model. With no bfloat16 instructions, peers may use float32 too."""
        theirs = "long" if models[0] in LIKE_LONG else models[0]
        formats = [dtype] if self.has_bfloat16 else dict.fromkeys([dtype, "float32"])
        entries = [Entry(OURS, model, dtype) for model in models] + [
            Entry(peer, theirs, each)
            for peer in self.peers
            for each in formats
            if not (peer.startswith("torch") and each in self.slow_in_pytorch)
        ]
        results = race(entries, self.rounds)
        losses = [result.loss for result in results.values()]
        # Each framework draws its own dropout mask.
        assert max(losses) < min(losses) * (1.25 if theirs == "cnn" else 1.01), losses
        self._report(results)
        return results

    def _report(self, results: Results) -> None:
        peers = [result for entry, result in results.items() if entry.contender != OURS]
        fastest = min((x.ms for x in peers), default=math.nan)
        leanest = min((x.peak for x in peers), default=math.nan)
        print()
        for (contender, model, dtype), x in results.items():
            row = f"{model:8}{dtype:10}{contender:15}{x.ms:9.1f}{x.peak:10.0f}{x.first:10.1f}"
            if contender == OURS and peers:
                target = TARGETS.get(model, (1.0, 1.0))[not self.has_bfloat16]
                row += f"{fastest / x.ms:10.2f}{target:8.2f}{x.peak / leanest:16.2f}"
            print(row, flush=True)


def print_growth() -> None:
    print(f"\nThe long GPT's memory in MiB, as its time grows\n{growth.HEADER}", flush=True)
    for time in TIMES:
        subprocess.run([sys.executable, "-m", growth.__name__, str(time)], check=True)


def print_first_call() -> None:
    print()
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            (result,) = race([Entry(OURS, "small", "bfloat16")], 0, AMP_CACHE_DIR=cache).values()
            print(f"The small GPT's first call, with a {state} cache: {result.first:.2f} s")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    listing = "; ".join(f"{part} ({', '.join(names)})" for part, names in PARTS.items())
    parser.add_argument("names", nargs="*", default=list(PARTS), help=listing)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--chart", help="where to draw the sizes")
    args = parser.parse_args()
    args.names = [name for given in args.names for name in PARTS.get(given, [given])]
    if unknown := set(args.names).difference(*PARTS.values()):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {listing}")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.update(processor.AVX2 if args.avx2 else {})
    field = Field(args.peers, processor.slow_in_pytorch(), args.rounds)
    print(machine("torch", "jax") + ", held to AVX2" * args.avx2)
    for dtype in field.slow_in_pytorch:
        print(f"PyTorch has no fast {dtype} matmul here, and is not run in that format.")
    if set(args.names).difference(PARTS["memory"], PARTS["start"]):
        print(f"\n{'':33}{'ms':>9}{'peak MiB':>10}{'first, s':>10}", end="")
        print(f"{'speed-up':>10}{'target':>8}{'peak / leanest':>16}")
    sizes = {}
    for group in (("small",), LIKE_LONG, ("gpt2",), ("rotary",)):
        if models := [model for model in group if model in args.names]:
            results = field.compare(models, "bfloat16")
            if (size := models[0]) in PARTS["sizes"]:
                sizes[size] = {entry: x for entry, x in results.items() if entry.model == size}
    for model in PARTS["others"]:
        for dtype in ("bfloat16", "float16", "float32") if model in args.names else ():
            field.compare([model], dtype)
    if "growth" in args.names:
        print_growth()
    if "first-call" in args.names:
        print_first_call()
    if args.chart and sizes:
        from benchmarks.models.chart import draw  # the workers' peaks must not count Matplotlib

        draw(sizes, args.chart)


if __name__ == "__main__":
    main()
