"""The cache of compiled kernels, and what is said when a part of CUDA is missing."""

import runpy
import subprocess
import sys

import pytest
from cuda import pathfinder

from amp.backends.cache import BuildError
from amp.backends.cuda import compiler, cublas, driver
from amp.base.errors import DeviceError

SOURCE = 'extern "C" __global__ void one(int* x) { *x = 1; }'


def test_code_is_cached_for_each_architecture_and_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("AMP_CACHE_DIR", str(tmp_path))
    code = compiler.cubin("one", SOURCE, 80)
    (path,) = tmp_path.glob("*/*.cubin")
    assert compiler.cubin("one", SOURCE, 90) != code
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "build")
        assert compiler.cubin("one", SOURCE, 80) == code
    path.write_bytes(code[:100])
    assert compiler.cubin("one", SOURCE, 80) == code


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AMP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiler.cubin("one", SOURCE, 80).startswith(b"\x7fELF")


def test_a_compile_error_quotes_nvrtc():
    with pytest.raises(BuildError, match='"y" is undefined'):
        compiler.build("one", SOURCE.replace("= 1", "= y"), 80)


def test_an_unknown_architecture_is_named():
    with pytest.raises(DeviceError, match=r"sm_35: it knows sm_\d+ to"):
        compiler.build("one", SOURCE, 35)


def test_a_missing_driver_is_named(monkeypatch):
    def no_driver():
        raise driver.cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(driver.cupy.cuda, "Device", no_driver)
    with pytest.raises(DeviceError, match=r"no GPU can be used.*InsufficientDriver.*nvidia-smi"):
        driver.architecture()


def test_a_missing_cublas_says_what_to_install(monkeypatch):
    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(DeviceError, match=r"cuBLAS cannot be loaded.*cuda13"):
        cublas.function.__wrapped__("cublasCreate_v2")


def test_without_cupy_the_doctor_says_what_to_install():
    program = "import sys; sys.modules['cupy'] = None; from amp.cli import main; main()"
    said = subprocess.check_output([sys.executable, "-c", program, "doctor"], text=True)
    assert "cuda       unavailable: the CUDA backend needs CuPy" in said
    assert 'pip install ".[cuda13]"' in said


def test_an_old_cupy_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(driver.cupy, "__version__", "13.6.0")
    with pytest.raises(DeviceError, match=r"CuPy 14 or later, not 13\.6\.0"):
        runpy.run_path(driver.__file__)
