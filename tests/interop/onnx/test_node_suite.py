"""ONNX's own tests of each op, as the onnx package provides them."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.loader import load_model_tests

from amp.interop.onnx import convert, run

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform", "RandomUniformLike"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        everything = load_model_tests(kind="node")
    return [
        case
        for case in everything
        if any(x.dtype == np.float32 for x in arrays([*case.data_sets[0]]))
        # onnxruntime exchanges these with NumPy as bytes, or not at all
        and all(x.dtype.isbuiltin < 2 for x in arrays([*case.data_sets[0]]))
    ]


def plain(x):
    if isinstance(x, list | tuple):
        return list(map(plain, x))
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    return None if x is None else np.asarray(x)


def arrays(x):
    x = plain(x)
    return [a for item in x for a in arrays(item)] if type(x) is list else [x] * (x is not None)


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)


def agree(actual, expected, tolerance):
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        assert got.shape == wanted.shape
        if wanted.dtype.kind in "bO":
            np.testing.assert_array_equal(got, wanted)
            continue
        # An op that masks fills in the lowest number of its type, and inf is as good.
        lowest = -65504 if tolerance > 1e-4 and wanted.dtype.kind == "f" else -np.inf
        with np.errstate(over="ignore"):
            got, wanted = (x.astype(got.dtype).astype(float).clip(lowest) for x in (got, wanted))
        scale = np.abs(wanted[np.isfinite(wanted) & (wanted > lowest)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def check(case, folder):
    """Returns False if onnxruntime does not run the case as it is."""
    source, kept, narrowed = (folder / f"{name}.onnx" for name in ("source", "kept", "narrowed"))
    onnx.save(case.model, source)
    names = [x.name for x in case.model.graph.input]
    feeds = dict(zip(names, plain(case.data_sets[0][0]), strict=True))
    try:
        original = session(source)
        expected = original.run(None, feeds)
    except Exception:
        return False

    def compare(actual, wanted, tolerance):
        if "training_dropout" not in case.name and not RANDOM & ops(case):
            agree(list(actual), wanted, tolerance)

    compare(run(source, feeds).values(), expected, 1e-5)

    convert(source, kept)
    onnx.checker.check_model(kept, full_check=True)
    written = onnx.load(kept).graph
    assert [*written.input, *written.output] == [*case.model.graph.input, *case.model.graph.output]
    compare(session(kept).run(None, feeds), expected, 1e-2)
    compare(run(kept, feeds).values(), expected, 1e-2)

    # Only with 16-bit inputs do the ops that follow their operands run in 16 bits.
    convert(source, narrowed, keep_io_types=False)
    onnx.checker.check_model(narrowed, full_check=True)
    loaded = session(narrowed)
    halves = {x.name for x in loaded.get_inputs() if x.type == "tensor(float16)"}
    with np.errstate(over="ignore"):
        low = feeds | {name: feeds[name].astype(np.float16) for name in halves}
    expected = original.run(None, feeds | {x: low[x].astype(feeds[x].dtype) for x in halves})
    compare(loaded.run(None, low), expected, 1e-2)
    compare(run(narrowed, low).values(), expected, 1e-2)
    return True


def ops(case):
    return frozenset(node.op_type for node in case.model.graph.node)


def sweep(cases, folder):
    ran, failures = 0, {}
    for case in cases:
        try:
            ran += check(case, folder)
        except Exception as error:
            failures[case.name] = " ".join(f"{error!r}".split())[:400]
    assert not failures, "\n".join(f"{name}: {cause}" for name, cause in failures.items())
    return ran


@pytest.mark.slow
def test_a_case_of_each_op_checks_loads_and_agrees_in_float16(cases, tmp_path):
    assert sweep({ops(case): case for case in cases}.values(), tmp_path) > 100


@pytest.mark.slow
def test_every_case_checks_loads_and_agrees_in_float16(cases, tmp_path):
    ran = sweep(cases, tmp_path)
    print(f"{ran} of {len(cases)} float32 cases run in onnxruntime")
    assert ran > 900
