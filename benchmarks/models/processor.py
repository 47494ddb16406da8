"""Hold every contender to AVX2, and find which formats PyTorch can multiply at full speed."""

import json
import os
import subprocess
import sys

AVX2 = {
    "AMP_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "haswell",
    "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip(),
}
"""oneDNN, ATen and amp report that they obey these. On AMD processors MKL's speed does not change,
and XLA's flag limits the code that it generates, which may not cover the products of a library."""


def slow_in_pytorch() -> list[str]:
    """Return the formats for which it has no fast matmul here. Their steps would take minutes.

    A child process finds them, since a worker's peak memory starts from that of its parent.
    """
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__]))


if __name__ == "__main__":
    from benchmarks.models.in_torch import multiplies_slowly

    print(json.dumps(list(filter(multiplies_slowly, ("bfloat16", "float16")))))
