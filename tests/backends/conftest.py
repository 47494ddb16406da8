from unittest import mock

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from amp import backends
from amp.backends import cpu
from amp.backends.cpu import dispatch

# These test the code that is written for each instruction set.
_QUICK_WITH_AVX2 = {"test_casts", "test_fused", "test_matmul"}


def pytest_itemcollected(item):
    """Leave to `make test-full` most of the AVX2 build, and the portable build of every op."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    isa, module = params.get("isa"), item.path.stem
    repeats_native = isa == "avx2" and module not in _QUICK_WITH_AVX2
    sweeps_ops = isa == "portable" and module == "test_elementwise" and "op" in params
    if repeats_native or sweeps_ops:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", params=["native", "avx2", "portable"])
def isa(request):
    """Runs a module's tests on each build, with more threads than divide the work evenly."""
    if request.param == "avx2" and not all(map(__cpu_features__.get, ("AVX2", "FMA3", "F16C"))):
        pytest.skip("this processor lacks AVX2, FMA or F16C")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMP_CPU_ISA", request.param)
        patch.setenv("AMP_NUM_THREADS", "3")
        cpu.restart()
        with backends.use("cpu"):
            yield request.param
    cpu.restart()


@pytest.fixture(scope="module")
def compiled(isa):
    """Like `cpu.run`, but fails if the op is handed to the reference."""

    class NoReference:
        def run(op, *_):
            raise AssertionError(f"{op} fell back to the reference in the {isa} build")

    def run(op, operands, attrs, dtype):
        with mock.patch.object(dispatch, "reference", NoReference):
            return cpu.run(op, operands, attrs, dtype)

    return run
