"""Continue a prompt with a pretrained GPT-2, written in plain NumPy and compiled in 16 bits.

python examples/gpt2.py "Once upon a time" [--dtype bfloat16] [--int8] [--tokens N]
                        [--model NAME_OR_FOLDER]
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import amp

FORMATS = ("float32", "float16", "bfloat16")
DEFAULT_MODEL = "distilbert/distilgpt2"
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}

Position = int | np.ndarray
"""An index into the sequence. As an array of rank 0, it is read afresh by compiled code."""


@dataclass
class Linear:
    weight: Any
    """An array, or what `amp.ops.pack_int8` makes of one."""
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x @ self.weight + self.bias


@dataclass
class LayerNorm:
    gain: np.ndarray
    bias: np.ndarray
    epsilon: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred**2).mean(axis=-1, keepdims=True)
        return self.gain * centred / np.sqrt(variance + self.epsilon) + self.bias


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def gelu(x: np.ndarray) -> np.ndarray:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@dataclass
class Block:
    norm1: LayerNorm
    qkv: Linear
    out: Linear
    norm2: LayerNorm
    up: Linear
    down: Linear

    def __call__(self, x: np.ndarray, cache: np.ndarray, start: Position) -> np.ndarray:
        x = x + self.attend(self.norm1(x), cache, start)
        return x + self.down(gelu(self.up(self.norm2(x))))

    def attend(self, x: np.ndarray, cache: np.ndarray, start: Position) -> np.ndarray:
        """`x` has the positions from `start` on. Its keys and values go into `cache`."""
        new = len(x)
        keys, values = cache
        heads, length, depth = keys.shape
        q, k, v = self.qkv(x).reshape(new, 3, heads, depth).transpose(1, 2, 0, 3)
        keys[:, start : start + new], values[:, start : start + new] = k, v
        scores = q / math.sqrt(depth) @ keys.mT
        visible = np.arange(length) <= start + np.arange(new)[:, None]
        weights = softmax(np.where(visible, scores, -np.inf))
        return self.out((weights @ values).swapaxes(0, 1).reshape(x.shape))


@dataclass
class GPT2:
    embedding: np.ndarray
    positions: np.ndarray
    blocks: list[Block]
    norm: LayerNorm
    heads: int
    end_of_text: int | None

    def __call__(self, tokens: np.ndarray, cache: np.ndarray, start: Position = 0) -> np.ndarray:
        """The logits that follow each of `tokens`, given a cache of the `start` before them."""
        x = self.embedding[tokens] + self.positions[start : start + len(tokens)]
        for block, layer in zip(self.blocks, cache, strict=True):
            x = block(x, layer, start)
        return self.norm(x) @ self.embedding.T

    def pack(self) -> None:
        """Hold the layers' weights in int8. The head cannot take it, as an audit shows."""
        for block in self.blocks:
            for linear in (block.qkv, block.out, block.up, block.down):
                linear.weight = amp.ops.pack_int8(linear.weight)

    def empty_cache(self, length: int) -> np.ndarray:
        depth = self.embedding.shape[1] // self.heads
        return np.zeros((len(self.blocks), 2, self.heads, length, depth), self.embedding.dtype)


def generate(
    model: GPT2, prompt: list[int], count: int, temperature: float, rng: np.random.Generator
) -> Iterator[int]:
    """Up to `count` more tokens, computed in the format in which the model was loaded."""
    forward = amp.autocast(model.embedding.dtype)(model)
    step = amp.compile(forward)  # recorded once, since the position is passed as an array
    cache = model.empty_cache(len(prompt) + count)
    tokens, start = prompt, 0
    for _ in range(count):
        run = step if start else forward  # the prompt is read once, so it is not worth compiling
        logits = run(np.array(tokens), cache, np.array(start))[-1].astype(np.float32)
        # With Gumbel noise added, the largest logit is a sample of softmax(logits / temperature).
        token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
        if token == model.end_of_text:
            return
        yield token
        tokens, start = [token], start + len(tokens)


def fetch(name: str, file: str) -> str:
    """The path of a file of the model in the folder `name`, or of that name on huggingface.co."""
    return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)


def load(name: str, dtype: str) -> GPT2:
    """The matrices are cast here, once, which leaves autocast none to cast for each token.

    The positions stay float32, and so the residual stream that starts from them does too.
    """
    config = json.loads(Path(fetch(name, "config.json")).read_bytes())
    for key, value in ARCHITECTURE.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]!r}, and GPT-2's is {value!r}")
    stored = load_file(fetch(name, "model.safetensors"))
    tensors = {key.removeprefix("transformer."): x for key, x in stored.items()}

    def read(key: str, dtype: str = "float32") -> np.ndarray:
        if key not in tensors:
            raise ValueError(f"it has no tensor {key}")
        return tensors[key].astype(dtype)

    def linear(key: str) -> Linear:
        return Linear(read(f"{key}.weight", dtype), read(f"{key}.bias"))

    def norm(key: str) -> LayerNorm:
        return LayerNorm(read(f"{key}.weight"), read(f"{key}.bias"), config["layer_norm_epsilon"])

    def block(key: str) -> Block:
        attention = linear(f"{key}.attn.c_attn"), linear(f"{key}.attn.c_proj")
        mlp = linear(f"{key}.mlp.c_fc"), linear(f"{key}.mlp.c_proj")
        return Block(norm(f"{key}.ln_1"), *attention, norm(f"{key}.ln_2"), *mlp)

    return GPT2(
        embedding=read("wte.weight", dtype),
        positions=read("wpe.weight"),
        blocks=[block(f"h.{i}") for i in range(config["n_layer"])],
        norm=norm("ln_f"),
        heads=config["n_head"],
        end_of_text=config.get("eos_token_id"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--dtype", choices=FORMATS, default="float16", help="(default float16)")
    parser.add_argument("--int8", action="store_true", help="hold the layers' weights in int8")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add (default 40)")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a folder, or a name on huggingface.co (default %(default)s)",
    )
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default 0.8)")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default 0)")
    args = parser.parse_args()
    if not args.prompt:
        parser.error("the prompt is empty")
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not 0 <= args.temperature < math.inf:
        parser.error("--temperature must be finite, and 0 or more")
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    try:
        args.prompt.encode()
    except UnicodeEncodeError:
        parser.error("the prompt is not valid UTF-8")
    try:
        model = load(args.model, args.dtype)
        tokenizer = Tokenizer.from_file(fetch(args.model, "tokenizer.json"))
    except HFValidationError:
        parser.error(f"{args.model} is neither a folder nor a name such as {DEFAULT_MODEL}")
    except Exception as error:  # the errors of the three libraries have no narrower base
        parser.error(f"cannot load {args.model}: {error}")
    if args.int8:
        model.pack()
    prompt = tokenizer.encode(args.prompt).ids
    if len(prompt) + args.tokens > len(model.positions):
        parser.error(
            f"the prompt's {len(prompt)} tokens and --tokens {args.tokens} "
            f"exceed the model's context of {len(model.positions)}"
        )

    print(args.prompt, end="", flush=True)
    stream, times = DecodeStream(skip_special_tokens=True), []
    rng = np.random.default_rng(args.seed)
    for token in generate(model, prompt, args.tokens, args.temperature, rng):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    print(flush=True)
    if len(times) > 1:
        print(f"{1 / np.median(np.diff(times)):.1f} tokens/s in {args.dtype}", file=sys.stderr)


if __name__ == "__main__":
    main()
