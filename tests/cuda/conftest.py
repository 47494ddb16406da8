from unittest import mock

import numpy as np
import pytest

from amp.backends import reference
from amp.primitives import Kind
from amp.primitives.elementwise import cast
from tests.cuda.layouts import brought_back, sent


def pytest_itemcollected(item):
    """Leave most reductions' sweeps to `make test-full`: each takes dozens of kernels."""
    is_sweep = getattr(item, "originalname", None) == "test_reduction_agrees_with_float64"
    if is_sweep and item.callspec.params["op"].name != "sum":
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def compiled(request, cp):
    """Like `cuda.run`, but from and to host arrays; it fails if the op is handed to CuPy."""
    from amp.backends import cuda
    from amp.backends.cuda import fallback

    def refuse(op, *_):
        raise AssertionError(f"{op} fell back to CuPy")

    def run(op, operands, attrs, dtype):
        copies = [sent(cp, x) if isinstance(x, np.ndarray) else x for x in operands]
        with mock.patch.object(fallback, "run", refuse):
            result = cuda.run(op, copies, attrs, dtype)
        result = brought_back(cp, result, operands[0], copies[0])
        if op is cast and request.config.getoption("--gpu"):  # its conversions keep no NaN's bits
            expected = reference.run(op, operands, attrs, dtype)
            np.copyto(result, expected, where=(result != result) & (expected != expected))
        gives_scalars = op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and op is not cast
        return result[()] if gives_scalars else result

    return run
