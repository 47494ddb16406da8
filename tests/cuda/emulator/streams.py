"""Stand-ins for `cupy.cuda`: devices, streams, graphs, modules and memory.

Work runs as soon as it is queued, unless its stream is being captured.
"""

import contextlib
import itertools
import os
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.cuda.emulator.machine import Block, machine


class Launch(NamedTuple):
    name: str
    """Ours start with "amp_", CuPy's with "cupy_" and cuBLAS's with "cublas"."""
    device: int
    stream: int


@dataclass
class Emulator:
    """What the emulated GPUs have been asked to do, and how they behave."""

    launches: list[Launch] = field(default_factory=list)
    synchronisations: int = 0
    """How often the host has waited for a stream, or read from the device."""
    event_waits: int = 0
    """How often it has waited for an event, which leaves later work queued."""
    stream_waits: list[tuple[int, int]] = field(default_factory=list)
    """Each stream that was made to wait for an event of another, with that other."""
    lags: bool = True
    """No event is done, and no download has arrived, until the host waits for it."""
    uploads: int = 0
    backwards: bool = False
    """Blocks run from last to first. Threads do so in every other block, and this swaps which."""
    architecture: int = 90
    gemms: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Each one's m, n, k and batch count, as cuBLAS was told them."""
    sources: dict[str, str] = field(default_factory=dict)
    """The source of each of our kernels that was launched, with its name."""

    def reset(self):
        vars(self).update(vars(Emulator()))

    def names(self):
        return [launch.name for launch in self.launches]


STATE = Emulator()


class CaptureError(RuntimeError):
    """Something was done that a stream's capture does not allow, or would not replay."""


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams, self.allocators = [0], {0: [], 1: []}, [None]


_current = _Current()
_pending = []


def get_device():
    return _current.devices[-1]


def get_current_stream():
    return (_current.streams[get_device()] or [Stream.null])[-1]


def enqueue(name, work):
    stream = get_current_stream()
    if stream.captured is None:
        STATE.launches.append(Launch(name, get_device(), stream.ptr))
        work()
    else:
        stream.captured.append(work)


def refuse_in_capture(what):
    if get_current_stream().is_capturing():
        raise CaptureError(f"{what} during stream capture")


def synchronise():
    refuse_in_capture("the host waited for the device")
    STATE.synchronisations += 1
    _catch_up(len(_pending))


def when_done(finish):
    """Have the host see something only once the device has got this far."""
    refuse_in_capture("a download or an event was queued")
    _pending.append(finish)
    if not STATE.lags:
        _catch_up(len(_pending))


def _catch_up(count):
    for _ in range(count):
        _pending.pop(0)()


class Device:
    def __init__(self, device=None):
        self.id = get_device() if device is None else int(device)

    compute_capability = property(lambda self: str(STATE.architecture))

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *exception):
        _current.devices.pop()

    def synchronize(self):
        synchronise()


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self.done = True

    def record(self, stream=None):
        self.done, self.stream = False, (stream or get_current_stream()).ptr
        when_done(self._finish)

    def synchronize(self):
        STATE.event_waits += 1
        if not self.done:
            _catch_up(_pending.index(self._finish) + 1)

    def _finish(self):
        self.done = True


class Stream:
    _serial = itertools.count(16)

    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.ptr, self.captured = 0 if null else next(self._serial), None
        self.device_id = -1 if null else get_device()

    def __enter__(self):
        if self.device_id not in (-1, get_device()):
            raise RuntimeError("this stream was not created on the current device")
        _current.streams[get_device()].append(self)
        return self

    def __exit__(self, *exception):
        _current.streams[get_device()].pop()

    def synchronize(self):
        synchronise()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.stream != self.ptr:
            STATE.stream_waits.append((self.ptr, event.stream))

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph

    def is_capturing(self):
        return self.captured is not None


Stream.null = Stream(null=True)


class Graph:
    """Like a real one it holds addresses, and does not keep their memory alive."""

    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self, stream=None):
        with stream or contextlib.nullcontext():
            enqueue("graph", lambda: [work() for work in self._nodes])

    def upload(self, stream=None):
        pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __int__(self):
        return self.ptr

    def copy_from_device_async(self, src, size, stream=None):
        target, source = (machine().view(x.ptr, size, np.uint8) for x in (self, src))
        enqueue("cupy_memcpy", lambda: np.copyto(target, source))

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class MemoryPool:
    """A private pool: what it has handed out stays valid for as long as the pool lives."""

    def __init__(self, allocator=None):
        self._blocks = []

    def malloc(self, size):
        self._blocks.append(Block(size, get_device()))
        return MemoryPointer(self._blocks[-1], 0)


class _Pinned(bytearray):
    pass


def alloc_pinned_memory(size):
    return _Pinned(b"\xff" * size)


def before_upload(host):
    """An upload from pinned memory is queued, and so sees the downloads queued before it."""
    while isinstance(host, np.ndarray | memoryview):
        host = host.base if isinstance(host, np.ndarray) else host.obj
    if isinstance(host, _Pinned):
        _catch_up(len(_pending))


def alloc(size):
    allocator = _current.allocators[-1]
    return allocator(size) if allocator else MemoryPointer(Block(size, get_device()), 0)


@contextlib.contextmanager
def using_allocator(allocator=None):
    _current.allocators.append(allocator)
    try:
        yield
    finally:
        _current.allocators.pop()


class Module:
    """Its "cubin" is the path of a host library, and the source that this was built from."""

    def load(self, cubin):
        path, _, source = cubin.partition(b"\0")
        self._path, self._source, self._device = os.fsdecode(path), source.decode(), get_device()

    def get_function(self, name):
        def function(grid, block, args, shared_mem=0, stream=None):
            arguments = [_bytes_of(x) for x in args]
            assert self._device == get_device(), "the module was loaded on another device"
            assert sum(map(len, arguments)) <= 4096, "a kernel takes 4 KB of arguments"
            assert len(block) == 1 and 0 < block[0] <= 1024 and not shared_mem and not stream  # noqa: PT018
            STATE.sources[self._source] = name.removeprefix("amp_")
            enqueue(
                name,
                lambda: machine().launch(self._path, grid, block[0], arguments, STATE.backwards),
            )

        return function


def _bytes_of(x):
    """What CuPy passes for a kernel argument."""
    if x is None or hasattr(x, "ptr"):
        return (0 if x is None else x.ptr).to_bytes(8, "little")
    if not isinstance(x, int | float | np.generic | np.ndarray) or np.size(x) != 1:
        raise TypeError(f"a {type(x).__name__} cannot be passed to a kernel")
    return np.asarray(x).tobytes()
