"""These are the TF32 variants of the products: float32 whose factors keep 10 bits of their 23."""

import dataclasses
from typing import Any

import numpy as np

from amp.base.formats import FLOAT32, Array
from amp.primitives import convolution, linalg
from amp.primitives.declaration import Kind, Primitive


def rounded(x: Array) -> Array:
    """Round to the nearest TF32 value, with ties away from zero, as the GPU's instruction does."""
    x = np.asarray(x, FLOAT32)
    return np.where(np.isnan(x), x, ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(FLOAT32))


def _variant(op: Primitive) -> Primitive:
    def reference(x: Array, y: Array, *rest: Array, **attrs: Any) -> Array:
        return op.reference(rounded(x), rounded(y), *rest, **attrs)

    return dataclasses.replace(
        op,
        name=f"{op.name}_tf32",
        reference=op.reference if op.kind is Kind.FUSED else reference,
        listed_as=op.listed_name,
        variant_of=op,
        tf32=True,
    )


IN_TF32 = {
    op: _variant(op)
    for op in (
        *(linalg.matmul, linalg.addmm, linalg.multi_dot),
        *(linalg.attention_scores, linalg.attention_values),
        *(convolution.conv, convolution.conv_transpose, convolution.conv_weight),
    )
}
