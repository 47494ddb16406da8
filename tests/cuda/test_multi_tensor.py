"""The optimizer's CUDA kernels: the suite that the CPU's pass."""

import pytest

from amp.backends.cuda import multi_tensor
from tests.backends import test_multi_tensor as suite

globals().update(
    (name, test)
    for name, test in vars(suite).items()
    if name.startswith("test_") and "too_large_for_the_cache" not in name
)


@pytest.fixture(scope="module")
def kernels(cp):
    return multi_tensor


def test_a_step_does_not_depend_on_the_order_of_threads(emulator):
    emulator.backwards = True
    suite.test_a_step_in_every_storage_equals_the_reference(multi_tensor, suite.Method.LAMB, False)
