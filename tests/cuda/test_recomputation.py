"""On a GPU too, what a backward pass recomputes has the bits of the forward value."""

import numpy as np

from amp.base.devices import to_host
from tests.backends.recomputation import (
    SAMPLE,
    assert_gradient_finds_the_maximum,
    assert_places_agree,
)
from tests.cuda.machine_code import check_machine_code


def test_elements_and_rows_equal_the_eager_kernels(cp):
    assert_places_agree(SAMPLE[:3], cp.asarray, to_host)


def test_the_compiled_gradient_of_a_maximum_is_the_eager_one(cp, emulator):
    assert_gradient_finds_the_maximum(
        lambda x: np.cos(x.sum(-1)).max(), (5, 33), cp.asarray, to_host, count=4
    )
    source = next(source for source in emulator.sources if "call<op_cos>" in source)
    check_machine_code("fused", source, architectures=[90])
