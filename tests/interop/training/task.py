"""The small transformer that every trainer is tested on, and the text that it learns."""

from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM

TIME, BATCH, ACCUMULATE, RATE, CLIP = 32, 4, 2, 3e-3, 0.5
_TOKENS = torch.tensor(list("\n".join(topics.values()).encode("ascii", "ignore")))
_WINDOWS = _TOKENS[: len(_TOKENS) // TIME * TIME].view(-1, TIME)
_WINDOWS = _WINDOWS[torch.randperm(len(_WINDOWS), generator=torch.Generator().manual_seed(0))]


def transformer():
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, use_cache=False)
    return LlamaForCausalLM(config)


def examples(steps, ranks=1):
    return [{"input_ids": x, "labels": x} for x in _WINDOWS[: steps * BATCH * ACCUMULATE * ranks]]


def loader(rows):
    return torch.utils.data.DataLoader(rows, BATCH)


def adamw(parameters, steps):
    optimizer = torch.optim.AdamW(parameters, RATE)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


@torch.no_grad()
def held_out_loss(model):
    return model(_WINDOWS[-256:], labels=_WINDOWS[-256:]).loss.item()


def assert_same_state(first, second):
    """Compare two state dicts of the wrapper, masters and scale included, bit for bit."""
    assert first["amp"]["masters"]
    assert first["param_groups"] == second["param_groups"]
    for key in ("state", "amp"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
