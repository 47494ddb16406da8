"""Define `Job`, the loaded model and policy from which an audit or a conversion starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amp.auditor import procedure
from amp.auditor.report import Report
from amp.base.arguments import flag
from amp.base.files import FilePath
from amp.base.trees import summary
from amp.interop.onnx import caveats, feeds, tensors
from amp.interop.onnx.feeds import Shapes
from amp.interop.onnx.loading import load
from amp.interop.onnx.operators import NodeError
from amp.interop.onnx.planner import Planner
from amp.interop.onnx.subject import Feeds, OnnxSubject
from amp.policy.policy import chosen_policy

LabelledBatches = Sequence[tuple[str, Any]]
"""Batches of inputs, each with what an error should call it."""


class Audited(NamedTuple):
    report: Report
    subject: OnnxSubject
    unverified: list[str]
    """The report's notes that name something which its verdict does not cover."""


class Job:
    def __init__(
        self, path: FilePath, dtype: Any, level: str | None, policy: Any, keep_io_types: bool
    ) -> None:
        self.policy = chosen_policy("onnx", None, policy, dtype, level)
        keep_io_types = flag("keep_io_types", keep_io_types)
        self.source = load(path)
        self.planner = Planner(self.source.model, keep_io_types=keep_io_types)
        if converted := self.planner.converted:
            refusal = f"{path} is already in {converted.numpy()}; start from the float32 model for"
            asked = dtype is not None or policy is not None
            if asked and tensors.type_of(self.policy.dtype) != converted:
                raise ValueError(f"{refusal} {self.policy.dtype}")
            graph = self.source.model.graph
            edges = (x for x in (*graph.inputs, *graph.outputs) if not x.is_initializer())
            if not keep_io_types and any(x.dtype == tensors.FLOAT for x in edges):
                raise ValueError(f"{refusal} 16-bit inputs and outputs")
            self.policy = chosen_policy("onnx", None, self.policy, converted.numpy(), None)

    def audit(
        self,
        inputs: LabelledBatches,
        shapes: Shapes,
        rtol: float | None,
        headroom: float,
        metric: Any = None,
    ) -> Audited:
        graph, planner, policy = self.source.model.graph, self.planner, self.policy
        if inputs and shapes:
            raise ValueError("shapes are for made-up inputs, so give them or real inputs, not both")
        made_up = {} if inputs else feeds.synthetic(graph, shapes)
        batches: list[Feeds] = []
        for label, given in inputs or [("the made-up inputs", made_up)]:
            try:
                batches.append(feeds.checked(graph, given))
            except (ValueError, TypeError, RuntimeError) as error:  # as from a tensor's __array__
                raise ValueError(f"{label}: {error}") from None
        described = summary([f"{k}={','.join(map(str, x.shape))}" for k, x in made_up.items()])
        warning = f"The inputs are SYNTHETIC ({described}), and real ones may reach other ranges."

        subject = OnnxSubject(self.source.path.name, planner, batches, policy)
        synthetic = [warning] * bool(made_up)
        subject.notes += synthetic + caveats.of_model(planner, policy)
        try:
            report = procedure.audit(subject, policy, rtol, headroom, metric)
        except NodeError as error:
            if made_up:
                error.add_note(f"The inputs were made up ({described}): give shapes, or real ones.")
            raise
        gaps = caveats.of_runs(planner, report.policy or policy, subject.reached)
        if subject.is_empty:
            gaps.append("NOT VERIFIED: these inputs give no value to compare.")
        report.notes += gaps
        return Audited(report, subject, synthetic + gaps)
