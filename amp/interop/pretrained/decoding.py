"""Find where a 16-bit model's greedy decoding first departs from float32's."""

from typing import Any, NamedTuple

import torch

from amp.interop.pretrained.inputs import Batch
from amp.interop.torch.applied import install
from amp.interop.torch.emulation import Emulation
from amp.interop.torch.mode import AppliedPolicy
from amp.interop.torch.subject import TorchSubject
from amp.policy.policy import Policy

NEW_TOKENS = 16


class Departure(NamedTuple):
    prompt: int
    """The prompt's position, from 1."""
    token: int
    """The position of the first new token that differs, from 1."""
    before: str
    """The new text up to that token."""
    expected: str
    actual: str


def greedy(model: Any, batch: Batch, pad: int) -> torch.Tensor:
    """Return the new tokens for each prompt, padded to one length."""
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": NEW_TOKENS}
    tokens = model.generate(**batch, **options, num_return_sequences=1, pad_token_id=pad)
    new = tokens[:, 1 if model.config.is_encoder_decoder else batch["input_ids"].shape[1] :]
    return torch.nn.functional.pad(new, (0, NEW_TOKENS - new.shape[1]), value=pad)


def greedy_under(
    subject: TorchSubject, policy: Policy, batches: list[Batch], pad: int, *, applied: bool
) -> torch.Tensor:
    """Decode with a copy of the model, at a policy's level and format, and with it if `applied`."""
    with subject.prepared(policy, (tuple(batches), {})) as (model, _, (inputs, _)):
        install(model, AppliedPolicy(policy) if applied else None)
        with Emulation(), subject.autocast(policy):
            return torch.cat([greedy(model, dict(batch), pad) for batch in inputs])


def departures(expected: torch.Tensor, actual: torch.Tensor, tokenizer: Any) -> list[Departure]:
    """Return where each prompt that departs does so, earliest first."""
    found = []
    for prompt, (wanted, got) in enumerate(zip(expected.tolist(), actual.tolist(), strict=True)):
        if wanted != got:
            i = next(i for i, (a, b) in enumerate(zip(wanted, got, strict=True)) if a != b)
            texts = map(tokenizer.decode, (wanted[:i], wanted[i : i + 1], got[i : i + 1]))
            found.append(Departure(prompt + 1, i + 1, *texts))
    return sorted(found, key=lambda departure: departure.token)


def described(found: list[Departure], prompts: int) -> str:
    if not found:
        return f"gives float32's first {NEW_TOKENS} tokens for all {prompts} prompts."
    first = found[0]
    after = f" after {first.before!r}" * bool(first.before)
    return (
        f"departs from float32's for {len(found)} of {prompts} prompts, first at token "
        f"{first.token} of prompt {first.prompt}: {first.actual!r} for {first.expected!r}{after}."
    )
