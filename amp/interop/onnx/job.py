"""`Job`: a model and the policy for it, which is where an audit and a conversion both begin."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from amp.auditor import procedure
from amp.auditor.report import Report
from amp.auditor.subject import Output, Progress
from amp.interop.onnx import feeds, tensors
from amp.interop.onnx.loading import load
from amp.interop.onnx.operators import PRODUCTS, NodeError
from amp.interop.onnx.planner import FIRST_OPSET, Planner
from amp.interop.onnx.subject import OnnxSubject
from amp.ir.arguments import flag
from amp.ir.trees import summary
from amp.policy.policy import chosen_policy

Labelled = Sequence[tuple[str, Any]]
"""Batches of inputs, each with what an error should call it."""


class Example(NamedTuple):
    feeds: dict[str, Any]
    expected: list[Output]


class Job:
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: Any,
        level: str | None,
        policy: Any,
        keep_io_types: bool,
        progress: Progress = lambda doing, runs: None,
    ) -> None:
        self.policy = chosen_policy("onnx", None, policy, dtype, level)
        self.progress = progress
        self.source = load(path)
        self.planner = Planner(
            self.source.model, keep_io_types=flag("keep_io_types", keep_io_types)
        )
        if converted := self.planner.converted:
            if dtype is not None and tensors.type_of(self.policy.dtype) != converted:
                raise ValueError(
                    f"{path} is already in {converted.numpy()}; for {self.policy.dtype}, "
                    "start from the float32 model"
                )
            self.policy = chosen_policy("onnx", None, self.policy, converted.numpy(), None)

    def audit(
        self,
        inputs: Labelled,
        shapes: Mapping[str, Sequence[int]],
        rtol: float | None,
        headroom: float,
    ) -> tuple[Report, list[Example]]:
        graph, notes = self.source.model.graph, self.notes()
        if inputs and shapes:
            raise ValueError("shapes are for made-up inputs, so give them or real inputs, not both")
        made_up = {} if inputs else feeds.synthetic(graph, shapes)
        batches = []
        for label, given in inputs or [("the made-up inputs", made_up)]:
            try:
                batches.append(feeds.checked(graph, given))
            except ValueError as error:
                raise ValueError(f"{label}: {error}") from None
        described = summary(
            [f"{name}={','.join(map(str, x.shape))}" for name, x in made_up.items()]
        )
        warning = f"The inputs are SYNTHETIC ({described}), and real ones may reach other ranges."

        subject = OnnxSubject(self.source.path.name, self.planner, batches, self.policy)
        subject.notes += [warning] * bool(made_up) + notes
        try:
            report = procedure.audit(subject, self.policy, rtol, headroom, self.progress)
        except NodeError as error:
            if made_up:
                error.add_note(f"The inputs were made up ({described}): give shapes, or real ones.")
            raise
        return report, [Example(x, subject.expected[i]) for i, x in enumerate(batches)]

    def notes(self) -> list[str]:
        """What keeps the model from being as the user may expect."""
        planner, model, dtype = self.planner, self.source.model, self.policy.dtype
        notes = [
            f"The policy's site entry ({x}) matched no node." for x in planner.stale(self.policy)
        ]
        if planner.converted:
            notes.append(
                f"The model is already in {dtype}, and is taken as it stands. Its reference is "
                "its own graph and weights in float32, so harm done to those is not seen."
            )
        barred = Counter(
            node.op_type
            for node, tied in planner.ties.items()
            if node.op_type in PRODUCTS and tensors.type_of(dtype) not in tied.halves
        )
        if (opset := model.opset_imports.get("", FIRST_OPSET)) < FIRST_OPSET:
            notes.append(f"Opset {opset} is older than {FIRST_OPSET}, so no node changes its type.")
        if barred:
            ops = ", ".join(f"{op} ({n})" for op, n in barred.items())
            notes.append(f"Opset {opset} has no {dtype} for {ops}, which stay in float32.")
        if listed := [str(x.name) for x in model.graph.inputs if x.is_initializer()]:
            notes.append(f"Weights that are also inputs keep their types: {summary(listed)}.")
        return notes
