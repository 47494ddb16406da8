"""The optimizer's CUDA kernels: the suite that the CPU's pass, and their machine code."""

import pytest

from amp.backends.cuda import multi_tensor
from tests.backends import test_multi_tensor as suite
from tests.cuda.machine_code import ARCHITECTURES, check_machine_code

globals().update(
    (name, test)
    for name, test in vars(suite).items()
    if name.startswith("test_") and "too_large_for_the_cache" not in name
)

NOT_STREAMING = {"sum_chunks", "zero_if", "update_loss_scaling", "decide"}
STREAMING = [kernel for kernel in multi_tensor.KERNELS if kernel.name not in NOT_STREAMING]


@pytest.fixture(scope="module")
def kernels(cp):
    return multi_tensor


@pytest.mark.parametrize("kernel", multi_tensor.KERNELS, ids=lambda kernel: kernel.name)
def test_a_kernel_compiles_without_spills(kernel):
    check_machine_code(kernel.name, kernel.source)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(a, marks=() if a == 90 else pytest.mark.slow) for a in ARCHITECTURES],
)
@pytest.mark.parametrize("kernel", STREAMING, ids=lambda kernel: kernel.name)
def test_a_kernel_streams_in_128_bits(kernel, architecture):
    check_machine_code(kernel.name, kernel.source, streams=True, architectures=[architecture])


def test_a_step_does_not_depend_on_the_order_of_threads(emulator):
    emulator.backwards = True
    suite.test_a_step_in_every_storage_equals_the_reference(multi_tensor, suite.Method.LAMB, False)
