"""Audit a pretrained model on the outputs of its head, by the metric that fits them."""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from amp.auditor.options import Options
from amp.auditor.report import Report
from amp.base.files import FilePath
from amp.interop.pretrained import decoding, inputs
from amp.interop.pretrained.inputs import Batch
from amp.interop.pretrained.loading import load_model, load_tokenizer
from amp.interop.torch import auditing
from amp.interop.torch.arrays import from_numpy
from amp.interop.torch.subject import TorchSubject
from amp.interop.torch.targets import Target
from amp.policy.policy import recipe_names

_DECODED_PROMPTS = 8
_EMBEDDINGS = ("embeds", "last_hidden_state", "pooler_output")
_IGNORED = -100
"""The label that the losses of transformers leave out."""
_NO_POOLER = "The checkpoint has no weights for the pooler, so pooler_output is left out."


class Pretrained:
    """Holds a loaded model, and makes its batches."""

    def __init__(self, name: str, text: FilePath | None) -> None:
        self._name, self._has_text = name, text is not None
        self._prompts = list(inputs.PROMPTS) if text is None else inputs.read_prompts(text)
        self.model, self._is_whole = load_model(name)
        self.signature = inspect.signature(self.model.forward)
        self._tokenizer: Any = None
        self._notes = [_NO_POOLER] * (not self._is_whole)

    def audit(self, given: Sequence[Mapping[str, Any]], options: Options) -> Report:
        """Audit on the `given` batches, or else on prompts or made-up images."""
        batches = [_tensors(batch) for batch in given] or self._batches(options.grad)
        if options.metric is None:
            with torch.no_grad():
                options = dataclasses.replace(
                    options, metric=self._metric(self._head(**batches[0]))
                )
        name = (
            os.path.basename(os.path.abspath(self._name))
            if os.path.isdir(self._name)
            else self._name
        )
        target, calls = Target(name, self.model, self._head), [((), batch) for batch in batches]

        def finish(report: Report, subject: TorchSubject) -> None:
            report.notes[:0] = self._notes
            if self._tokenizer is not None and self.model.can_generate():
                self._decode(report, subject)

        return auditing.audit(target, calls, options, finish)

    def _batches(self, with_labels: bool) -> list[Batch]:
        model = self.model
        if model.main_input_name == "pixel_values" and not self._has_text:
            self._notes.append("The images are SYNTHETIC. Give real ones with --inputs.")
            return inputs.made_up_images(model.config)
        if model.main_input_name != "input_ids":
            raise ValueError(f"{self._name} takes {model.main_input_name}, not text: give --inputs")
        if not self._has_text:
            self._notes.append("The prompts are built in. Give your own with --text.")
        self._tokenizer = load_tokenizer(self._name)
        lengths = inputs.check_lengths(self._prompts, self._tokenizer, model.config)
        groups = inputs.grouped(self._prompts, lengths)
        return [self._batch(part, with_labels) for group in groups for part in self._split(group)]

    def _split(self, prompts: list[str]) -> list[list[str]]:
        """Return prompts as one batch, or as one batch each if they cannot be padded.

        A decoder's classifier finds the last token by the pad token of its own configuration.
        """
        pad, model = self._tokenizer.pad_token_id, self.model
        is_known = model.can_generate() or pad == getattr(model.config, "pad_token_id", pad)
        return [prompts] if pad is not None and is_known else [[prompt] for prompt in prompts]

    @property
    def _pad(self) -> int:
        """The token that fills up an answer which ends early."""
        return self._tokenizer.pad_token_id or 0

    def _batch(self, prompts: list[str], with_labels: bool) -> Batch:
        """Encode prompts. The decoder of an encoder-decoder is given float32's own answers."""
        model, batch = self.model, self._encoded(prompts, "right")
        if not model.can_generate():
            if "decoder_input_ids" in self.signature.parameters:  # It has no answers to be fed.
                start = getattr(model.config, "decoder_start_token_id", None)
                batch["decoder_input_ids"] = _shifted(batch["input_ids"], start or 0)
                batch["decoder_attention_mask"] = batch["attention_mask"]
            return batch
        if model.config.is_encoder_decoder:
            tokens = decoding.greedy(model, batch, self._pad)
            is_real = tokens != self._pad
            is_real[:, 0] = True
            start = model.generation_config.decoder_start_token_id
            batch["decoder_input_ids"] = _shifted(tokens, start)
            batch["decoder_attention_mask"] = is_real.long()
        else:
            tokens, is_real = batch["input_ids"], batch["attention_mask"].bool()
        return batch | ({"labels": tokens.where(is_real, _IGNORED)} if with_labels else {})

    def _encoded(self, prompts: list[str], side: str) -> Batch:
        encoded = self._tokenizer(
            prompts, padding=len(prompts) > 1, padding_side=side, return_tensors="pt"
        )
        return {name: x for name, x in encoded.items() if name in self.signature.parameters}

    def _head(self, **batch: Any) -> dict[str, torch.Tensor]:
        """Run the model, and return what its head gives for the tokens that are not padding."""
        options = {"use_cache": False} if "use_cache" in self.signature.parameters else {}
        result = self.model(**options | batch, return_dict=True)
        tensors = {name: x for name, x in result.items() if isinstance(x, torch.Tensor)}
        head = {name: x for name, x in tensors.items() if "hidden_state" not in name}
        if not self._is_whole:
            head.pop("pooler_output", None)
        if head.keys() <= {"pooler_output"} and "last_hidden_state" in tensors:  # It has no head.
            head = {"last_hidden_state": tensors["last_hidden_state"], **head}
        if not head:
            raise ValueError(f"{self._name} gives only {', '.join(result)}, and none can be judged")
        logits, classes = head.get("logits"), self.model.config.num_labels
        if logits is not None and logits.ndim == 4 and logits.shape[1] == classes:
            head["logits"] = logits.movedim(1, -1)  # A row is one pixel's classes.
        is_decoded = "decoder_input_ids" in batch
        mask = batch.get("decoder_attention_mask" if is_decoded else "attention_mask")
        return {
            name: x[mask.bool()] if mask is not None and x.shape[:-1] == mask.shape else x
            for name, x in head.items()
        }

    def _metric(self, head: dict[str, torch.Tensor]) -> str:
        """Return "kl" for a head that gives distributions, "cosine" for embeddings, else "l2"."""
        outputs = {name: x for name, x in head.items() if name != "loss"}
        config = self.model.config
        if all(
            "logits" in name
            and x.shape[-1] > 1
            and (x.ndim < 4 or x.shape[-1] == config.num_labels)
            for name, x in outputs.items()
        ):
            problem = getattr(config, "problem_type", None)
            return "kl" if problem in (None, "single_label_classification") else "l2"
        are_embeddings = (name.endswith(_EMBEDDINGS) and x.ndim < 4 for name, x in outputs.items())
        return "cosine" if all(are_embeddings) else "l2"

    def _decode(self, report: Report, subject: TorchSubject) -> None:
        """Note where greedy decoding departs from float32's, as given and under the fix."""
        tokenizer, prompts = self._tokenizer, self._prompts[:_DECODED_PROMPTS]
        config, pad = self.model.config, self._pad
        side = "right" if config.is_encoder_decoder else "left"
        batches = [self._encoded(part, side) for part in self._split(prompts)]
        needed = max(batch["input_ids"].shape[1] for batch in batches) + decoding.NEW_TOKENS
        if not config.is_encoder_decoder and needed > inputs.context_length(tokenizer, config):
            report.notes.append(
                "A prompt leaves no room to generate, so decoding was not compared."
            )
            return
        expected = torch.cat([decoding.greedy(self.model, batch, pad) for batch in batches])
        given = report.given.policy
        formats = " and ".join(recipe_names(given)) or given.dtype
        runs = {"given": (given, subject.has_policy, f"In {formats}")}
        if report.policy is not None and not report.passed:
            runs["fix"] = (report.policy, True, "With the fix")
        details = report.details["greedy"] = {
            "prompts": len(prompts),
            "tokens": decoding.NEW_TOKENS,
            "fix": None,
        }
        notes = []
        for key, (policy, applied, when) in runs.items():
            try:
                actual = decoding.greedy_under(subject, policy, batches, pad, applied=applied)
            except RuntimeError as error:  # It ran in float32, so 16 bits are the cause.
                details[key] = None
                notes.append(f"{when}, greedy decoding stops with RuntimeError: {error}")
                continue
            found = decoding.departures(expected, actual, tokenizer)
            details[key] = [departure._asdict() for departure in found]
            notes.append(f"{when}, greedy decoding {decoding.described(found, len(prompts))}")
        report.notes[:0] = notes


def _shifted(tokens: torch.Tensor, start: int) -> torch.Tensor:
    return torch.cat([torch.full_like(tokens[:, :1], start), tokens[:, :-1]], 1)


def _tensors(batch: Mapping[str, Any]) -> Batch:
    return {name: from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in batch.items()}
