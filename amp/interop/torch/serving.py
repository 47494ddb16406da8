"""Confirm a verdict by running the model as it is served, with nothing watching its calls.

Under a `TorchFunctionMode`, as in every measured run, PyTorch leaves its fused inference paths.
Those round in other places, so only a run without one shows what the user will get.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import torch

from amp.auditor import blame, text
from amp.auditor.outcome import PlainFix
from amp.auditor.report import Report
from amp.auditor.search import search
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import Criterion, compare
from amp.interop.torch import plain, storage
from amp.interop.torch.applied import install
from amp.interop.torch.mode import AppliedPolicy
from amp.interop.torch.subject import Preparation, TorchSubject
from amp.policy.policy import Policy

_NO_FAST_PATH = "torch.backends.mha.set_fastpath_enabled(False)"
_FUSED = (
    "The cause is the fused path that nn.TransformerEncoderLayer and nn.MultiheadAttention take in "
    "inference. Op by op, as under apply_policy or with gradients on, the model passes."
)
_NO_KERNEL = (
    "On this CPU, oneDNN has no {} kernel for an op of this model, and raises. That is no fault of "
    "precision. The verdict was confirmed with `torch.backends.mkldnn.enabled = False`."
)


class Server:
    """Repeats trials that passed, as a user would run them."""

    def __init__(self, bench: Bench, subject: TorchSubject) -> None:
        self._bench, self._subject = bench, subject

    def confirm_pass(self, report: Report) -> None:
        """Fail a model that passes only while it is measured, and give it a fix."""
        measured, subject = report.given, self._subject
        served = self._repeat(measured, self._as_given)
        if served.passed:
            return
        report.status, report.given = "failed", served
        report.notes.append(
            "The model fails when it is run as it is served, though each op passes when measured."
        )
        if served.exception:
            report.notes.append(f"It stops with {served.exception}")
        if (unfused := self._unfused(measured, self._as_given)).passed:
            report.notes.append(_FUSED)
            if not subject.has_policy:
                report.plain_fix = plain.verified(unfused, _NO_FAST_PATH)

    def confirm_fix(self, report: Report) -> None:
        """Withdraw a policy that fails under `apply_policy`, unless a stricter search mends it."""
        assert report.fixed is not None
        served = self._repeat(report.fixed, _with_amp)
        if served.passed:
            return
        # Real kernels sum in another order, which can tip an error that is near the tolerance.
        criterion = served.criterion
        strict = Criterion(criterion.metric, criterion.rtol / 2, criterion.l2_rtol / 2)
        start = self._bench.trial(served.policy, strict, measured=True)
        if not start.passed and (found := search(self._bench, start)).entries:
            again = dataclasses.replace(found.verified, criterion=criterion)
            if (again := self._repeat(again, _with_amp)).passed:
                report.fixed, report.held_out = again, found.held_out
                report.findings += blame.findings(start, found, self._bench.headroom)
                return
        report.status, report.fixed = "unfixable", None
        report.notes.append(
            "A policy passes while the audit measures it, but not when the model is run as it is "
            f"served ({served.exception or text.figures(served)})."
        )

    def confirm_code(self, measured: Trial, code: str) -> PlainFix | None:
        """Return a plain fix if it holds, if need be with the fused paths turned off."""

        def prepare(module: torch.nn.Module, policy: Policy) -> None:
            plain.apply(module, code)

        if self._repeat(measured, prepare).passed:
            return plain.verified(measured, code)
        if self._unfused(measured, prepare).passed:
            return plain.verified(measured, f"{code}\n{_NO_FAST_PATH}".lstrip())
        return None

    def passes_here(self, measured: Trial) -> bool:
        """Return whether the model as given passes on the device that it is on."""
        return self._repeat(measured, self._as_given).passed

    def _as_given(self, module: torch.nn.Module, policy: Policy) -> None:
        self._subject.cast(module, policy)
        if self._subject.has_policy:
            install(module, AppliedPolicy(policy))

    def _unfused(self, measured: Trial, prepare: Preparation) -> Trial:
        mha = torch.backends.mha
        with _turned_off(mha.get_fastpath_enabled(), mha.set_fastpath_enabled):
            return self._repeat(measured, prepare)

    def _repeat(self, measured: Trial, prepare: Preparation) -> Trial:
        """Return a trial with the errors of a served run. With `grad` nothing is served."""
        if self._subject.is_trained:
            return measured
        served = self._served(measured, prepare)
        if "could not create a primitive" in served.exception:
            with _turned_off(torch.backends.mkldnn.enabled, torch._C._set_mkldnn_enabled):
                served = self._served(measured, prepare)
            if served.passed:
                self._subject.note(_NO_KERNEL.format(measured.policy.dtype))
        return served

    def _served(self, measured: Trial, prepare: Preparation) -> Trial:
        self._bench.doing = "running as it is served"
        self._bench.count()
        policy, criterion, serve = measured.policy, measured.criterion, self._subject.serve
        trial = dataclasses.replace(measured, errors=[], exception="")
        for batch, reference in enumerate(self._bench.references):
            try:
                outputs = serve(policy, batch, prepare)
            except Exception as error:  # It ran when it was measured, so this is a verdict.
                outputs, trial.exception = [], f"{type(error).__name__}: {error}"
            errors = compare(outputs, reference.outputs, batch, criterion)
            if outputs and not all(error.passed for error in errors):
                # A fused path may differ in float32 too: TransformerEncoder's zeroes the padding.
                with contextlib.suppress(Exception):
                    wide = serve(
                        dataclasses.replace(policy, dtype="float32"), batch, lambda *_: None
                    )
                    others = compare(outputs, wide, batch, criterion)
                    errors = min(errors, others, key=lambda xs: max(x.excess for x in xs))
            trial.errors += errors
        return trial


def _with_amp(module: torch.nn.Module, policy: Policy) -> None:
    install(module, AppliedPolicy(policy))
    if policy.level == "O2":
        storage.cast(module, policy)


@contextlib.contextmanager
def _turned_off(was_on: bool, switch: Callable[[bool], None]) -> Iterator[None]:
    switch(False)
    try:
        yield
    finally:
        switch(was_on)
