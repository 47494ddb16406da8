"""Declare the floating-point formats, and answer questions about dtypes.

Each format is one `Format` record in `FORMATS`. The backends, the optimizer, the audit and the
ONNX and PyTorch front ends derive what they know of a format from that record.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from amp.base.errors import unknown_name

Array: TypeAlias = Any
"""A NumPy array or scalar, a Python number, or a tracer that stands for one."""

BOOL: np.dtype = np.dtype(np.bool_)
INT8: np.dtype = np.dtype(np.int8)
FLOAT16: np.dtype = np.dtype(np.float16)
BFLOAT16: np.dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT32: np.dtype = np.dtype(np.float32)
COMPLEX64: np.dtype = np.dtype(np.complex64)


@dataclass(frozen=True)
class Format:
    """Describes a floating-point format that a policy can choose and the kernels can store."""

    dtype: np.dtype
    """Its name is the format's name in policies, in `lists/` and in PyTorch."""
    synonyms: tuple[str, ...]
    """The other spellings that `parse_format` accepts."""
    c_type: str
    """The element type in C++ and CUDA."""
    code: int
    """Its value in the kernels' `enum class Format`."""
    cublas: int
    """Its `cudaDataType_t`."""
    nccl: int
    """Its `ncclDataType_t`."""
    onnx: int
    """Its `TensorProto.DataType`."""
    rtol: float = 0.0
    """The relative error that an audit allows by default."""
    cublas_architecture: int = 0
    """The first GPU architecture on which cuBLAS multiplies it, such as 80 for sm_80."""

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def needs_loss_scaling(self) -> bool:
        """Whether gradients that float32 holds can underflow in this format."""
        return normal_range(self.dtype)[0] > normal_range(FLOAT32)[0]


_DECLARED = (
    Format(FLOAT16, ("fp16", "half"), "amp::Float16", code=1, cublas=2, nccl=6, onnx=10, rtol=1e-2),
    Format(BFLOAT16, ("bf16",), "amp::BFloat16", code=2, cublas=14, nccl=9, onnx=16,
           rtol=5e-2, cublas_architecture=80),
    Format(FLOAT32, ("fp32",), "float", code=0, cublas=0, nccl=7, onnx=1),
)  # fmt: skip

FORMATS = {f.dtype: f for f in _DECLARED}
"""Every format by its dtype. `dtype in FORMATS` asks whether the float kernels take a dtype."""

NARROW_FORMATS = tuple(f for f in _DECLARED if f.dtype.itemsize < FLOAT32.itemsize)
"""The formats that are only stored: arithmetic on them is done in float32."""

NARROW_NAMES = " or ".join(f.name for f in NARROW_FORMATS)
"""The phrase that messages and help texts offer, such as "float16 or bfloat16"."""

NARROW = frozenset(f.dtype for f in NARROW_FORMATS)
"""The dtypes of `NARROW_FORMATS`, for hot paths that cannot afford a call of `is_narrow`."""

EXTENSIONS = frozenset(dtype for dtype in NARROW if not issubclass(dtype.type, np.floating))
"""The dtypes for which `is_extension` holds."""

MINIFLOATS = frozenset(
    np.dtype(getattr(ml_dtypes, name)) for name in ml_dtypes.__all__ if name.startswith("float")
)
"""The floats of 8 bits or fewer. No policy chooses one, but traced code can cast to them."""

STORAGE_ONLY = NARROW | MINIFLOATS
"""The dtypes whose arithmetic is done in float32."""

KERNEL_CODES = {f.dtype: f.code for f in _DECLARED} | {BOOL: len(_DECLARED)}
"""The dtypes that elementwise kernels read and write, with their values in `amp::Format`."""

MATMUL_CODES = KERNEL_CODES | {INT8: len(KERNEL_CODES)}
"""Those, and the dtype of a packed weight, which only a matmul reads."""

_SPELLINGS = {name: f.dtype for f in _DECLARED for name in (f.name, *f.synonyms)}


def parse_format(spelling: object) -> np.dtype:
    """Return the dtype for a name such as "float16" or "BF16", or for a NumPy type."""
    if isinstance(spelling, np.dtype):
        name = spelling.name
    elif isinstance(spelling, type) and issubclass(spelling, np.generic):
        name = spelling.__name__
    else:
        name = str(spelling)
    if (dtype := _SPELLINGS.get(name.strip().lower())) is None:
        error = unknown_name("dtype", name, [f.name for f in _DECLARED])
        is_narrower = re.search(r"[a-z][48]($|_)", name.lower())
        raise ValueError(
            f"{error}{' Below 16 bits, give a recipe as `matmul`.' * bool(is_narrower)}"
        )
    return dtype


def format_named(spelling: object) -> Format:
    """Return the record of the format that `parse_format` finds for `spelling`."""
    return FORMATS[parse_format(spelling)]


def is_narrow(dtype: np.dtype | None) -> bool:
    """Return whether `dtype` is a storage format, whose arithmetic is done in float32."""
    return dtype in NARROW


def is_extension(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a format that ml_dtypes adds to NumPy, such as bfloat16."""
    return dtype in EXTENSIONS


def is_float(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a real float. `dtype.kind == "f"` would miss bfloat16."""
    return dtype.kind == "f" or dtype in STORAGE_ONLY


def is_inexact(dtype: np.dtype) -> bool:
    """Return whether values of this dtype can carry a gradient."""
    return dtype.kind in "fc" or dtype in STORAGE_ONLY


def is_numeric(dtype: np.dtype) -> bool:
    """Return whether `dtype` holds booleans or numbers."""
    return dtype.kind in "biufc" or dtype in NARROW


def is_discrete(dtype: np.dtype) -> bool:
    """Return whether `dtype` holds booleans, integers or text, so that a cast has no gradient."""
    return dtype.kind in "biumMSTU" or dtype.name.startswith(("int", "uint"))  # ml_dtypes has int4


def is_inexact_number(x: object) -> bool:
    """Return whether `x` is a Python or NumPy scalar that can carry a gradient."""
    return isinstance(x, float | complex | np.generic) and is_inexact(np.asarray(x).dtype)


def widened(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in STORAGE_ONLY else dtype


def cotangent_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a value's cotangent. A minifloat would round most of them to 0 or NaN."""
    return FLOAT32 if dtype in MINIFLOATS else dtype


def widest(first: np.dtype, second: np.dtype) -> np.dtype:
    """Return the narrowest dtype that holds both. For float16 with bfloat16 that is float32."""
    return first if first == second else np.promote_types(widened(first), widened(second))


@functools.cache
def normal_range(dtype: np.dtype) -> tuple[float, float]:
    """Return the smallest and largest magnitudes that `dtype` holds at its full precision."""
    info = ml_dtypes.finfo(dtype)
    return float(info.smallest_normal), float(info.max)
