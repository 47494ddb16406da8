"""The thread pool, the memory cache, and the choice of a backend."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

from amp import backends
from amp.backends import cpu, reference
from amp.base.formats import BFLOAT16, FLOAT32
from amp.primitives import PRIMITIVES

MIB = 2**20


def python(script, **variables):
    """Runs a new interpreter, and returns what it prints."""
    environment = {name: v for name, v in os.environ.items() if not name.startswith("AMP_B")}
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(script)],
        env=environment | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def threaded_results(seed):
    x = np.random.default_rng(seed).standard_normal((700, 530), FLOAT32)
    half = x.astype(BFLOAT16)
    results = [cpu.run(PRIMITIVES["tanh"], (x,), {}, FLOAT32)]
    for axis in ((0,), (1,), (0, 1)):
        results.append(cpu.run(PRIMITIVES["sum"], (x,), {"axis": axis, "keepdims": True}, FLOAT32))
    for operands in ((x.T, x), (half[:200], half[:150].T), (x, x[:1].T), (x[:, :1].T, x)):
        results.append(cpu.run(PRIMITIVES["matmul"], operands, {}, FLOAT32))
    return [result.tobytes() for result in results]


@pytest.mark.parametrize("threads", [2, 3, 7, 32])
def test_results_do_not_depend_on_the_thread_count(configure, threads):
    configure(AMP_NUM_THREADS=1)
    alone = threaded_results(0)
    configure(AMP_NUM_THREADS=threads)
    assert threaded_results(0) == alone


def test_python_threads_can_share_the_pool(configure):
    configure(AMP_NUM_THREADS=3)
    expected = [threaded_results(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(threaded_results, [0, 1, 2, 3] * 6)) == expected * 6


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_both_sides_of_a_fork_get_their_threads_even_in_mid_kernel():
    script = """
        import os, signal, threading, warnings
        import numpy as np
        from amp.backends import cpu
        from amp.primitives.elementwise import add

        def doubles():
            return (cpu.run(add, (x, x), {}, x.dtype) == 2).all()

        def keep_busy():
            while not done:
                assert doubles()

        warnings.simplefilter("ignore", DeprecationWarning)  # about the thread started here
        x, done = np.ones(2**20, np.float32), False
        doubles()
        busy = threading.Thread(target=keep_busy)
        busy.start()
        statuses = set()
        for _ in range(20):
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(len(os.listdir("/proc/self/task")) if doubles() else 0)
            statuses.add(os.waitstatus_to_exitcode(os.wait()[1]))
        done = True
        busy.join()
        print(statuses, doubles(), len(os.listdir("/proc/self/task")) >= 3)
    """
    assert python(script, AMP_NUM_THREADS="3") == "{3} True True"


def test_a_dead_result_lends_its_memory_to_the_next():
    first, alive = cpu.empty((MIB,), FLOAT32), cpu.empty((MIB,), FLOAT32)
    first[:] = 7
    address = first.ctypes.data
    del first
    second = cpu.empty((2, MIB), BFLOAT16)
    assert second.ctypes.data == address != alive.ctypes.data
    assert (second.view(FLOAT32) == 7).all()  # the same pages, not just the same address


def test_idle_memory_is_bounded(configure):
    configure(AMP_IDLE_MEMORY_MB=10)
    arrays = [cpu.empty((MIB,), FLOAT32) for _ in range(6)]
    del arrays
    assert cpu.runtime.core.amp_idle_bytes() == 8 * MIB


@pytest.mark.parametrize(("setting", "idle"), [("", "640 512 512"), ("128", "128 128 128")])
def test_a_reservation_raises_the_default_limit_but_never_the_peak(setting, idle):
    script = """
        from amp.backends.cpu import runtime

        def allocate(*mib):  # the pages are never touched
            return [runtime.empty((n << 20,), "uint8") for n in mib]

        owner = set()
        runtime.reserve(owner, 2 << 30)
        allocate(*[64] * 10)
        print(runtime.core.amp_idle_bytes() >> 20, end=" ")
        other = allocate(256)  # no idle block fits
        print(runtime.core.amp_idle_bytes() >> 20, end=" ")
        del other, owner
        print(runtime.core.amp_idle_bytes() >> 20)
    """
    assert python(script, AMP_IDLE_MEMORY_MB=setting) == idle


def test_results_are_ordinary_arrays_and_the_users_own_are_untouched():
    usual = get_handler_name(np.empty(MIB))
    tracemalloc.start()
    x = cpu.empty((MIB,), FLOAT32)
    traced, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert traced >= 4 * MIB
    assert (type(x), x.base, x.flags.owndata, x.flags.writeable) == (np.ndarray, None, True, True)
    assert get_handler_name(np.empty(MIB)) == usual != get_handler_name(x)
    x[:] = 3
    x.resize(2 * MIB, refcheck=False)
    assert (x[:MIB] == 3).all()
    assert (x[MIB:] == 0).all()


def test_kernels_leak_no_references():
    x = np.ones((200, 200), FLOAT32)
    cpu.run(PRIMITIVES["add"], (x, x), {}, BFLOAT16)
    before = sys.getrefcount(x), sys.getrefcount(BFLOAT16)
    for _ in range(100):
        result = cpu.run(PRIMITIVES["add"], (x, x), {}, BFLOAT16)
    alone = np.ones(3)
    assert sys.getrefcount(result) == sys.getrefcount(alone)
    del result
    assert (sys.getrefcount(x), sys.getrefcount(BFLOAT16)) == before


def test_importing_amp_loads_no_kernels():
    assert python("import sys, amp; print('amp.backends.cpu.runtime' in sys.modules)") == "False"


@pytest.mark.parametrize(("value", "name"), [("", "cpu"), ("cpu", "cpu"), ("reference",) * 2])
def test_the_environment_chooses_the_backend(configure, monkeypatch, value, name):
    monkeypatch.setattr(backends, "_default", None)
    configure(AMP_BACKEND=value)
    assert backends.current().__name__ == f"amp.backends.{name}"


def test_use_lasts_for_its_block():
    with backends.use("cpu"):
        with backends.use("reference"):
            assert backends.current() is reference
        assert backends.current() is cpu


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AMP_BACKEND", "refrence", "did you mean 'reference'"),
        ("AMP_CPU_ISA", "avx", "did you mean 'avx2'"),
        ("AMP_NUM_THREADS", "0", "AMP_NUM_THREADS must be a whole number, 1 or more"),
        ("AMP_NUM_THREADS", "two", "not 'two'"),
        ("AMP_IDLE_MEMORY_MB", "-1", "AMP_IDLE_MEMORY_MB must be"),
    ],
)
def test_a_bad_setting_is_an_error(configure, monkeypatch, variable, value, message):
    monkeypatch.setattr(backends, "_default", None)
    configure(**{"AMP_BACKEND": "", variable: value})
    with pytest.raises(ValueError, match=message):
        backends.current()


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "", "PATH": ""}, "no C++ compiler was found"),
        ({"CXX": "no-such-compiler"}, "cannot run the compiler 'no-such-compiler'"),
        ({"CXX": "false"}, "the compiler 'false' failed"),
    ],
)
def test_without_a_compiler_the_reference_runs_after_one_warning(variables, reason):
    script = """
        import warnings
        from amp import backends
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert backends.current() is backends.current() is backends.reference
        (warning,) = caught
        print(warning.category.__name__, warning.message)
    """
    printed = python(script, **variables)
    assert printed.startswith("RuntimeWarning")
    assert reason in printed


def test_forcing_the_cpu_backend_without_a_compiler_is_an_error(configure, monkeypatch):
    monkeypatch.setattr(backends, "_default", None)
    configure(AMP_BACKEND="cpu", CXX="no-such-compiler")
    with pytest.raises(RuntimeError, match="no-such-compiler"):
        backends.current()
