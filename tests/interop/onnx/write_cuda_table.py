"""Print lists/onnx_cuda.yaml from the kernel registry of the installed onnxruntime-gpu.

onnxruntime loads its CUDA and TensorRT providers to list their kernels, so their libraries must be
on the loader's path. No kernel runs, so stubs of the libraries serve as well as a GPU does.
"""

import itertools
import textwrap

import onnxruntime as ort

FIRST_OPSET, OPEN_ENDED = 7, 2**31 - 1
HEADER = f"""\
# The standard ONNX ops that onnxruntime's CUDA provider has a 16-bit kernel for, by opset.
# "7-21" means opsets 7 to 21, and "13-" means 13 and later. amp converts no opset below 7.
# A kernel may take a format that the op's schema does not, and a node needs both.
#
# Source: the kernel registry of onnxruntime-gpu {ort.__version__} (Microsoft, MIT licence),
# from which onnxruntime generates its docs/OperatorKernels.md.
# tests/interop/onnx/write_cuda_table.py prints this file.
version: 1"""


def opsets_by_op(dtype, api):
    schemas = [x for x in api.get_all_operator_schema() if not x.domain]
    newest = max(schema.since_version for schema in schemas)
    found = {}
    for kernel in api.get_all_opkernel_def():
        takes = any(f"tensor({dtype})" in types for types in kernel.type_constraints.values())
        if kernel.provider != "CUDAExecutionProvider" or kernel.domain or not takes:
            continue
        first, last = kernel.version_range
        last = first if last == OPEN_ENDED else last  # It does not serve a later schema.
        versions = [x.since_version for x in schemas if x.name == kernel.op_name]
        for opset in range(FIRST_OPSET, newest + 1):
            if first <= max((v for v in versions if v <= opset), default=0) <= last:
                found.setdefault(kernel.op_name, set()).add(opset)
    return found, newest


def ranges(opsets, newest):
    for _, run in itertools.groupby(enumerate(sorted(opsets)), lambda x: x[1] - x[0]):
        numbers = [opset for _, opset in run]
        yield numbers[0], OPEN_ENDED if numbers[-1] == newest else numbers[-1]


def main():
    print(HEADER)
    for dtype in ("float16", "bfloat16"):
        found, newest = opsets_by_op(dtype, ort.capi._pybind_state)
        pairs = sorted(
            (span, op) for op, opsets in found.items() for span in ranges(opsets, newest)
        )
        print(f"\n{dtype}:")
        for (first, last), group in itertools.groupby(pairs, lambda pair: pair[0]):
            ops = ", ".join(op for _, op in group)
            line = f"{first}-{'' if last == OPEN_ENDED else last}: [{ops}]"
            print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))


if __name__ == "__main__":
    main()
