"""Runs a plan on a GPU: once launch by launch, and from then on as a CUDA graph.

A graph holds addresses. An input that stays where it is, as a weight does, is read there, and any
other is first copied to a place of its own. The outputs are copied out in a few blocks.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from amp.backends.cuda import dispatch, driver, elementwise, fusion, matmul
from amp.base.formats import Array
from amp.ir.graph import Value
from amp.ir.plan import Access, Action, Call, Kernel, Matmul, Plan, View, nbytes, padded
from amp.primitives import Kind

_CAPTURED = {
    *("checked_index", "concatenate", "copy", "dropout", "getitem", "index_add", "scatter_add"),
    *("conv", "conv_transpose", "conv_weight", "setitem", "argmax", "argmin", "any", "all"),
}
"""Beside elementwise ops and reductions, the calls that neither wait nor upload."""

Addresses = dict[Value, Any]
"""A `MemoryPointer` for each value that is in memory."""
Blocks = Mapping[int, Array]
"""The outputs' memory, by `_size_class`."""


class Program:
    @staticmethod
    def block_rows(rows: int, columns: int) -> int:
        """How many rows one thread sums, on the way to a sum down columns."""
        return rows if rows <= 32 else max(8, min(32, rows // 512))

    def __init__(self, plan: Plan) -> None:
        cupy, self._plan = driver.cupy, plan
        self._launchers = {kernel: fusion.launcher(kernel) for kernel in plan.kernels()}
        read = {x for step in plan.steps for x in step.reads if x.constant is not None}
        self._constants = {x: cupy.asarray(np.ravel(x.constant)).data for x in read}
        self._uploaded = cupy.cuda.get_current_stream().record()
        self._outputs: dict[Value, int] = {}
        self._block_bytes: Counter[int] = Counter()
        for x in dict.fromkeys(view.base for view in plan.outputs):
            self._outputs[x] = self._block_bytes[_size_class(x)]
            self._block_bytes[_size_class(x)] += padded(x)
        self._can_capture = all(_can_capture(x) for x in plan.steps if isinstance(x, Call))
        self._lock = threading.Lock()
        self._homes: list[int] | None = None
        """The inputs' addresses in the first run, which loads the kernels and starts cuBLAS."""
        self._graph: _Graph | None = None

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs must be on the current device, and laid out as the plan says."""
        results = self._new_blocks()
        driver.cupy.cuda.get_current_stream().wait_event(self._uploaded)
        with self._lock:
            if self._homes is None or not self._can_capture:
                self.launch([x.data for x in inputs], _bytes(self._plan.arena), results)
                self._homes = [x.data.ptr for x in inputs]
            else:
                if self._graph is None:
                    self._graph = _Graph(self._homes, _bytes(self._plan.arena), self._new_blocks())
                self._graph.replay(self.launch, inputs, results)
        pointers = self._output_addresses(results)
        return [_array(view, pointers) for view in self._plan.outputs]

    def launch(self, inputs: Sequence[Any], arena: Array, results: Blocks) -> None:
        """Queue each step."""
        plan = self._plan
        memory = self._constants | dict(zip((x.base for x in plan.inputs), inputs, strict=True))
        memory |= {x: arena.data + at for x, at in plan.offsets.items()}
        memory |= self._output_addresses(results)
        last_reader = {x: step for step in plan.steps for x in step.reads}
        for step in plan.steps:
            if isinstance(step, Call):
                _call(step, memory)
            elif isinstance(step, Matmul):
                views = (step.left, step.right, step.out)
                matmul.product(*(_array(x, memory) for x in views), tf32=step.op.tf32)
            if isinstance(kernel := getattr(step, "epilogue", step), Kernel):
                self._launchers[kernel]([_start(x, memory) for x in kernel.accesses(*Action)])
            for x in step.reads:
                if last_reader[x] is step:
                    memory.pop(x, None)

    def _new_blocks(self) -> Blocks:
        return {key: _bytes(count) for key, count in self._block_bytes.items()}

    def _output_addresses(self, results: Blocks) -> Addresses:
        return {x: results[_size_class(x)].data + at for x, at in self._outputs.items()}


class _Graph:
    """A program's launches, with all the memory that they name.

    When an input moves they are captured again over the same memory, so nothing has to wait.
    """

    def __init__(self, homes: Sequence[int], arena: Array, results: Blocks) -> None:
        cuda = driver.cupy.cuda
        self._finished = cuda.get_current_stream().record()
        self._homes, self._arena, self._results = dict(enumerate(homes)), arena, results
        self._staged: dict[int, Array] = {}
        self._pool = cuda.MemoryPool()  # what the calls allocate, which nothing else may be given
        self._recorder = cuda.Stream(non_blocking=True)
        self._graph: Any = None

    def replay(self, launch: Callable[..., None], inputs: Sequence[Array], results: Blocks) -> None:
        cupy = driver.cupy
        for i in [i for i, home in self._homes.items() if inputs[i].data.ptr != home]:
            self._staged[i], self._graph = _bytes(inputs[i].nbytes), None
            del self._homes[i]
        if self._graph is None:
            self._graph = self._capture(launch, inputs)
        stream = cupy.cuda.get_current_stream()
        stream.wait_event(self._finished)  # the last replay may be on another stream
        for i, staged in self._staged.items():
            cupy.copyto(staged, cupy.ndarray(staged.shape, np.uint8, inputs[i].data))
        self._graph.launch(stream)
        for key, block in results.items():
            cupy.copyto(block, self._results[key])
        self._finished = stream.record()

    def _capture(self, launch: Callable[..., None], inputs: Sequence[Array]) -> Any:
        pointers = [self._staged.get(i, x).data for i, x in enumerate(inputs)]
        with self._recorder as stream, driver.cupy.cuda.using_allocator(self._pool.malloc):
            stream.begin_capture()
            try:
                launch(pointers, self._arena, self._results)
            finally:
                graph = stream.end_capture()
        return graph

    def __del__(self) -> None:
        """Its memory goes back to pools that know nothing of the stream of its last replay."""
        if hasattr(self, "_finished"):
            self._finished.synchronize()


def _size_class(x: Value) -> int:
    """Outputs share a block only with those of like size, so a kept loss keeps no gradients."""
    return nbytes(x).bit_length() // 4


def _can_capture(call: Call) -> bool:
    if call.op.kind in (Kind.ELEMENTWISE, Kind.REDUCTION):
        return isinstance(call.op.reference, np.ufunc) or call.op.scalar is not None
    masks = (x for x in call.operands[1:] if isinstance(x, View) and x.base.dtype == np.bool_)
    return call.op.plain_name in _CAPTURED and not any(masks)


def _call(call: Call, memory: Addresses) -> None:
    operands = [_array(x, memory) if isinstance(x, View) else x for x in call.operands]
    if not call.reads:
        operands[0] = elementwise.full((), operands[0], np.result_type(operands[0]))
    result, out = dispatch.run(call.op, operands, call.attrs, call.dtype), call.out
    if out.base not in memory:
        if call.op.kind is not Kind.MOVEMENT and out.is_layout_of(result):
            memory[out.base] = result.data
            return
        memory[out.base] = _bytes(nbytes(out.base)).data
    elementwise.assign(_array(out, memory), result)


def _bytes(count: int) -> Array:
    return driver.cupy.empty(count, np.uint8)


def _array(view: View, memory: Addresses) -> Array:
    dtype = view.base.dtype
    if not view.size:
        return driver.cupy.empty(view.shape, dtype)
    start = memory[view.base] + view.offset * dtype.itemsize
    return driver.cupy.ndarray(view.shape, dtype, start, [s * dtype.itemsize for s in view.strides])


def _start(access: Access, memory: Addresses) -> Array:
    return _array(View(access.base, access.offset, (), ()), memory)
