import dataclasses
import inspect
import re

import numpy as np
import pytest

import amp
from tests.auditor import faults
from tests.numerics import relative_l2


def marked_line(model):
    lines, first = inspect.getsourcelines(model)
    ((offset, match),) = [
        (i, m) for i, s in enumerate(lines) if (m := re.search(r"# (\w+) (\w+)$", s))
    ]
    return (f"{faults.__file__}:{first + offset}", *match.groups())


@pytest.mark.parametrize("name", faults.MODELS)
def test_the_first_finding_is_the_planted_line_and_the_policy_is_minimal(name):
    model, args, options = faults.MODELS[name]
    report = amp.audit(model, *args, **options)
    first = report.findings[0]
    assert not report.passed
    assert (first.site, first.kind, first.phase) == marked_line(model), report
    assert len(report.findings) == 1, report

    policy = report.policy
    assert amp.audit(model, *args, policy=policy, **options).passed
    for entry in policy.sites:
        without = dataclasses.replace(policy, sites=[e for e in policy.sites if e != entry])
        assert not amp.audit(model, *args, policy=without, **options).passed


@pytest.mark.parametrize("name", faults.MODELS)
def test_under_the_policy_the_model_gives_what_plain_numpy_gives(name):
    model, args, options = faults.MODELS[name]
    fixed = amp.autocast(policy=amp.audit(model, *args, **options).policy)(model)
    expected = model(*(np.float32(x) if isinstance(x, np.ndarray) else x for x in args))
    assert (
        relative_l2(fixed(*args), expected) < {"float16": 1e-2, "bfloat16": 5e-2}[options["dtype"]]
    )


@pytest.mark.parametrize(
    ("name", "said", "expected"),
    [
        ("projection_overflows", "matmul overflows float16 (largest value 7e+04", [1.4142, 0.0081]),
        ("positions_merge", "matmul rounds to bfloat16", [-0.0398, 0.8193, 0.9251, 0.1804]),
        ("router_ties", "changes 1 of the 1 results of argmax", [1]),
    ],
)
def test_the_classic_cases(name, said, expected):
    model, args, options = faults.MODELS[name]
    report = amp.audit(model, *args, **options)
    assert said in report.findings[0].message
    result = amp.autocast(policy=report.policy)(model)(*args)
    np.testing.assert_allclose(result.ravel(), expected, atol=1e-4)
