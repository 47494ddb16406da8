"""Each format's record agrees with the kernels and with the libraries whose codes it holds."""

import re

import numpy as np
import pytest

from amp.base.formats import FORMATS, KERNEL_CODES, NARROW_FORMATS, format_named, is_extension
from amp.base.resources import KERNELS, LISTS

HEADER = (KERNELS / "common/rounding.h").read_text()

each_format = pytest.mark.parametrize("record", FORMATS.values(), ids=lambda f: f.name)


def test_the_kernels_number_the_formats_as_the_records_do():
    names = re.search(r"enum class Format : int \{(.*?)\}", HEADER)[1].replace(",", " ").split()
    declared = {dtype.name: code for dtype, code in KERNEL_CODES.items()}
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
def test_the_safetensors_name_is_the_one_that_safetensors_writes(record):
    safetensors = pytest.importorskip("safetensors")
    saved = pytest.importorskip("safetensors.numpy").save({"x": np.zeros(1, record.dtype)})
    assert safetensors.deserialize(saved)[0][1]["dtype"] == record.safetensors


@each_format
def test_the_cublas_code_is_cudas_own(record):
    runtime = pytest.importorskip("cupy_backends.cuda.api.runtime")
    name = {"float32": "32F", "float16": "16F", "bfloat16": "16BF"}[record.name]
    assert getattr(runtime, f"CUDA_R_{name}") == record.cublas
