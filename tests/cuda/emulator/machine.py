"""The emulated GPU: its memory, and the sanitized process (device.cpp) that runs its kernels."""

import atexit
import collections
import contextlib
import functools
import mmap
import os
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from amp.backends.cache import BuildError, cache_directory, source_key
from amp.base.resources import KERNELS

HERE = Path(__file__).parent
BASE, CAPACITY = 0x2000_0000_0000, 64 << 30
_RED_ZONE = 4096
_SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_KERNEL_FLAGS = (
    *("-std=c++17", "-O0", "-g1", "-shared", "-fPIC", "-nostdlib", "-pipe", "-ffp-contract=off"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-strict-aliasing"),
    # A template's shared memory gets its red zones only if it is not a weak symbol.
    "-fno-weak",
    *("-fno-sanitize-address-use-after-scope", "-fno-sanitize=pointer-overflow,null"),
    f"-I{KERNELS}",
)


class KernelFault(RuntimeError):
    """A sanitizer or the scheduler stopped a kernel. The message is its report."""


class Block:
    """One allocation. Kernels may touch exactly its bytes, and only while it lives."""

    def __init__(self, size, device_id):
        self.size, self.device_id, self._machine = size, device_id, machine()
        self.ptr = self._machine.allocate(size)

    def __del__(self):
        if hasattr(self, "ptr"):
            self._machine.freed.append(self.ptr)


class Machine:
    def __init__(self):
        self._file = os.memfd_create("device memory")
        os.ftruncate(self._file, CAPACITY)
        self.memory = np.frombuffer(mmap.mmap(self._file, CAPACITY), np.uint8)
        self.freed = collections.deque()
        self._live, self._spare = {}, collections.defaultdict(collections.deque)
        self._top = BASE + _RED_ZONE
        self._lock = threading.RLock()
        self._process, self._commands = None, bytearray()
        atexit.register(self._stop)

    def view(self, address, shape, dtype, strides=None):
        """Device memory as the host sees it."""
        return np.ndarray(shape, dtype, self.memory, address - BASE, strides)

    def address_of(self, view):
        """The device's address for a view, or None if it is of ordinary host memory."""
        offset = view.ctypes.data - self.memory.ctypes.data
        return BASE + offset if 0 <= offset < CAPACITY else None

    def holds(self, start, size):
        """Whether these bytes lie within one live allocation."""
        with self._lock:
            self._collect()
            return any(at <= start and start + size <= at + n for at, n in self._live.items())

    def allocate(self, size):
        with self._lock:
            self._collect()
            room = _room_for(size)
            if self._spare[room]:
                address = self._spare[room].popleft()
            elif self._top + room > BASE + CAPACITY:
                raise MemoryError(f"the emulated GPU cannot allocate {size} bytes")
            else:
                address, self._top = self._top, self._top + room
                self._mark(b"F", address, room)
            self._live[address] = size
            self._mark(b"A", address, size)
        if size < 1 << 28:  # a NaN in every format; larger ones stay sparse
            self.view(address, size, np.uint8)[:] = 0xFF
        return address

    def launch(self, library, grid, threads, arguments, backwards):
        path, sizes = os.fsencode(library) + b"\0", [len(x) for x in arguments]
        header = struct.pack("7I", *(*grid, 1, 1)[:3], threads, backwards, len(path), len(sizes))
        message = b"".join([b"L", header, path, struct.pack(f"{len(sizes)}I", *sizes), *arguments])
        with self._lock:
            self._collect()
            process = self._process or self._start()
            commands, self._commands = self._commands + message, bytearray()
            try:
                process.stdin.write(commands)
                process.stdin.flush()
                finished = process.stdout.read(1)
            except BaseException:
                self._stop()
                raise
            if not finished:
                report = process.stderr.read().decode(errors="replace")
                self._stop()
                raise KernelFault(report.partition("Shadow bytes around")[0])

    def _collect(self):
        while self.freed:
            address = self.freed.popleft()
            room = _room_for(self._live.pop(address))
            self._mark(b"F", address, room)
            self._spare[room].append(address)

    def _mark(self, command, address, size):
        self._commands += command + struct.pack("QQ", address, size)

    def _start(self):
        self._process = subprocess.Popen(
            [_device_program(), str(self._file), str(BASE), str(CAPACITY)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
            pass_fds=[self._file],
            env={"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        )
        self._commands = bytearray()
        self._mark(b"F", BASE, self._top - BASE)
        for address, size in self._live.items():
            self._mark(b"A", address, size)
        return self._process

    def _stop(self):
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def machine():
    return Machine()


def compile_kernel(name, source):
    """The path of a library that runs the kernel `amp_<name>` under the sanitizers."""
    source += f"\nEMULATOR_EXPORT(amp_{name})\n"
    return _built(f"emulated-{name}", source, (*_SANITIZE, *_KERNEL_FLAGS), _including_builtins)


@functools.cache
def _including_builtins():
    """What every kernel starts with is compiled once, which saves a quarter of the time."""
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    header = Path(directory.name, "start.h")
    header.write_text(f'#include "{HERE / "builtins.h"}"\n#include "cuda/pack.cuh"\n')
    command = ["g++", "-x", "c++-header", header, *_SANITIZE, *_KERNEL_FLAGS]
    subprocess.run(command, capture_output=True)  # if it fails, so will the kernel, and say why
    return "-include", header


def _device_program():
    # The scheduler switches stacks, so it gets the sanitizers' libraries but not their checks.
    # Without PIE it cannot be loaded into the range that older sanitizers reserve.
    flags = ("-O2", "-no-pie", "-rdynamic", "-fcf-protection=none", "-U_FORTIFY_SOURCE")
    libraries = ("-Wl,--no-as-needed", "-lasan", "-lubsan", "-lm", "-ldl")
    return _built("emulator", (HERE / "device.cpp").read_text(), (*flags, *libraries))


def _built(name, source, flags, more_flags=tuple):
    portable = [flag for flag in flags if str(KERNELS.parent) not in flag]
    key = source_key(source, portable, _compiler_version(), (HERE / "builtins.h").read_text())
    path = cache_directory() / "emulator" / f"{name}-{key}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as workspace:
            command = ["g++", "-x", "c++", "-", *flags, *more_flags(), "-o", f"{workspace}/output"]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise BuildError(f"g++ cannot compile {name}:\n{done.stderr[:4000]}")
            Path(workspace, "output").replace(path)
    return path


@functools.cache
def _compiler_version():
    return subprocess.check_output(["g++", "--version"])


def _room_for(size):
    return (1 << max(size - 1, 511).bit_length()) + _RED_ZONE
