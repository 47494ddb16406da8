"""Real ONNX models with real inputs, downloaded or exported once.

Run: python -m benchmarks.workloads.onnx_models NAME FOLDER

A model's folder has model.onnx, inputs.npz for the search, and unseen.npz to judge the result on.
"""

import argparse
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

Batches = list[dict[str, np.ndarray]]

SENTENCES = [
    [
        "Translate English to German: The house is wonderful and the garden is full of flowers.",
        "Summarize: The central bank raised interest rates by half a point on Tuesday, citing "
        "persistent inflation.",
    ],
    [
        "Answer the question: which planet has the longest day?",
        "Is this review positive or negative? The battery died in a week, and support never wrote "
        "back, though the screen was lovely while it lasted.",
        "Translate English to French: My train leaves at 7:45 from platform nine.",
    ],
]
PHONEMES = [
    "ðə bˈɜːtʃ kənˈuː slˈɪd ɔnðə smˈuːð plˈæŋks.",  # noqa: RUF001
    "ɡlˈuː ðə ʃˈiːt tə ðə dˈɑːɹk blˈuː bˈækɡɹaʊnd.",  # noqa: RUF001
]


def folder(name: str) -> Path:
    """The model's folder in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amp-onnx-models"
    if not (cache / name).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            make(name, Path(scratch, name))
            Path(scratch, name).rename(cache / name)
    return cache / name


def make(name: str, into: Path) -> None:
    into.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own
        seen, unseen = MODELS[name](into / "model.onnx")
    np.savez(into / "inputs.npz", allow_pickle=False, **seen)
    np.savez(into / "unseen.npz", allow_pickle=False, **unseen)


def _minilm(path: Path) -> Batches:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    return _tokens("sentence-transformers/all-MiniLM-L6-v2", names)


def _t5(repository: str, path: Path) -> Batches:
    import torch
    from transformers import T5EncoderModel

    model = T5EncoderModel.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager"
    )

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = model.encoder

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.encoder(input_ids, attention_mask).last_hidden_state

    batches = _tokens(repository, ["input_ids", "attention_mask"])
    _export(Encoder(), batches[0], path, {0: "batch", 1: "tokens"}, "last_hidden_state")
    return batches


def _resnet18(path: Path) -> Batches:
    import torch
    from safetensors.torch import load_file
    from sklearn.datasets import load_sample_images
    from torch.nn import functional

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(x: Any, conv: str, norm: str, stride: int) -> Any:
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    class ResNet(torch.nn.Module):
        def forward(self, image: Any) -> Any:
            x = functional.max_pool2d(layer(image, "conv1", "bn1", 2).relu(), 3, 2, 1)
            for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
                stride = 2 if f"{at}.downsample.0.weight" in weights else 1
                y = layer(x, f"{at}.conv1", f"{at}.bn1", stride).relu()
                if stride == 2:
                    x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
                x = (x + layer(y, f"{at}.conv2", f"{at}.bn2", 1)).relu()
            return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    batches = []
    for photo in load_sample_images().images:
        crops = np.stack([photo[100:324, left : left + 224] for left in (100, 300)]) / 255
        scaled = (crops - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        batches.append({"image": np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)})
    _export(ResNet(), batches[0], path, {0: "batch"}, "logits")
    return batches


def _piper(path: Path) -> Batches:
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
    settings = Path(hf_hub_download("rhasspy/piper-voices", f"{voice}.json")).read_text("utf-8")
    table = json.loads(settings)["phoneme_id_map"]
    spoken = [[table[symbol][0] for symbol in "_".join(f"^{text}$")] for text in PHONEMES]
    without_noise = np.array([0, 1, 0], np.float32)
    return [
        {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": without_noise}
        for ids in spoken
    ]


def _tokens(repository: str, names: list[str]) -> Batches:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    batches = (tokenizer(texts, padding=True, return_tensors="np") for texts in SENTENCES)
    return [{name: batch[name] for name in names} for batch in batches]


def _export(
    module: Any, inputs: dict[str, np.ndarray], path: Path, axes: dict[int, str], output: str
) -> None:
    import torch

    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=[output],
        opset_version=18,
        dynamo=True,
        dynamic_shapes=dict.fromkeys(inputs, axes),
        external_data=False,
        verbose=False,
    )


MODELS: dict[str, Callable[[Path], Batches]] = {
    "minilm": _minilm,
    "resnet18": _resnet18,
    "t5-small": functools.partial(_t5, "google/flan-t5-small"),
    "t5-base": functools.partial(_t5, "google/flan-t5-base"),
    "piper": _piper,
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a model and its inputs to a folder.")
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    make(*vars(parser.parse_args()).values())
