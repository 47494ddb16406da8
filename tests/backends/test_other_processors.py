"""Each processor takes its own branches of the matmuls, and a machine can run only some of them."""

import platform
import subprocess

import pytest

from amp.backends.cache import KERNELS
from amp.backends.cpu.compiler import AMX_FLAG, find_compiler
from amp.backends.cpu.runtime import including

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86")


@pytest.mark.parametrize(
    "processor",
    [
        "sapphirerapids",  # AMX, AVX512-BF16 and VNNI
        pytest.param("alderlake", marks=pytest.mark.slow),  # VNNI on AVX2's registers
        pytest.param("skylake-avx512", marks=pytest.mark.slow),  # AVX-512 alone
    ],
)
@pytest.mark.parametrize("files", ["matmul steps", "layers", "scaled"])
def test_the_matmuls_compile_for_it(processor, files):
    source = including(*(f"cpu/{name}.cpp" for name in files.split()))
    target = (f"-march={processor}", AMX_FLAG, f"-I{KERNELS}", "-fsyntax-only", "-x", "c++", "-")
    command = [*(x for x in find_compiler().command if not x.startswith("-m")), *target]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
