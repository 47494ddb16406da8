"""Each format's record agrees with the kernels and with the libraries whose codes it holds."""

import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from amp.base.formats import FORMATS, MATMUL_CODES, NARROW_FORMATS, format_named, is_extension
from amp.base.resources import KERNELS, LISTS
from amp.cli.inputs import load_batch

HEADER = (KERNELS / "common/rounding.h").read_text()

each_format = pytest.mark.parametrize("record", FORMATS.values(), ids=lambda f: f.name)


def test_the_kernels_number_the_formats_as_the_records_do():
    names = re.search(r"enum class Format : int \{(.*?)\}", HEADER)[1].replace(",", " ").split()
    declared = {dtype.name: code for dtype, code in MATMUL_CODES.items()}
    declared["boolean"] = declared.pop("bool")
    assert {name: code for code, name in enumerate(names)} == declared


def test_the_kernels_dispatch_each_format_to_its_type():
    dispatched = dict(re.findall(r"AMP_AS_FORMAT\((\w+), (\w+), __VA_ARGS__\)", HEADER))
    assert dispatched == {f.name: f.c_type.removeprefix("amp::") for f in FORMATS.values()}


def test_each_narrow_format_has_lists_and_a_tolerance():
    assert all((LISTS / f"{f.name}.yaml").exists() and f.rtol > 0 for f in NARROW_FORMATS)


def test_only_float16_needs_loss_scaling_and_only_bfloat16_is_an_extension():
    assert [f.name for f in FORMATS.values() if f.needs_loss_scaling] == ["float16"]
    assert [dtype.name for dtype in FORMATS if is_extension(dtype)] == ["bfloat16"]


@each_format
def test_every_spelling_finds_the_record(record):
    spellings = [record.name, record.dtype, record.dtype.type, *map(str.upper, record.synonyms)]
    assert all(format_named(spelling) is record for spelling in spellings)


@each_format
def test_the_onnx_code_is_onnxs_own(record):
    onnx = pytest.importorskip("onnx")
    assert onnx.helper.tensor_dtype_to_np_dtype(record.onnx) == record.dtype


@each_format
def test_the_command_line_reads_each_format_from_safetensors(record, tmp_path):
    save_file({"x": np.array([1.5, -2], record.dtype)}, tmp_path / "x.safetensors")
    loaded = load_batch(str(tmp_path / "x.safetensors"))["x"]
    assert (loaded.dtype, loaded.tolist()) == (record.dtype, [1.5, -2])


def test_the_command_line_refuses_a_safetensors_dtype_that_is_no_format(tmp_path):
    save_file({"x": np.zeros(2, ml_dtypes.float8_e4m3fn)}, tmp_path / "x.safetensors")
    with pytest.raises(ValueError, match=r"x\.safetensors .* not supported"):
        load_batch(str(tmp_path / "x.safetensors"))


@each_format
def test_the_cublas_code_is_cudas_own(record):
    runtime = pytest.importorskip("cupy_backends.cuda.api.runtime")
    name = {"float32": "32F", "float16": "16F", "bfloat16": "16BF"}[record.name]
    assert getattr(runtime, f"CUDA_R_{name}") == record.cublas
