import numpy as np
import pytest

import amp
from amp.backends import cpu
from amp.compiling import record


@pytest.fixture
def plans(monkeypatch):
    """The plans that are made. None is built or run."""
    made = []

    class Program(cpu.Program):
        def __init__(self, plan):
            made.append(plan)
            self.outputs = plan.outputs

        def __call__(self, inputs):
            return [np.zeros(view.shape, view.base.dtype) for view in self.outputs]

    monkeypatch.setattr(cpu, "Program", Program)
    with amp.backends.use("cpu"):
        yield made


@pytest.fixture
def recordings(monkeypatch):
    """This has an item for each time that a function is run in order to record it."""
    made, trace = [], record._trace
    monkeypatch.setattr(record, "_trace", lambda *args: made.append(None) or trace(*args))
    return made
