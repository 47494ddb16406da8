import moe
import numpy as np
import pytest

import amp
from tests.compiling.programs import assert_identical

both_formats = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


@both_formats
def test_recomputed_experts_get_the_same_gradients_and_an_idle_one_gets_zeros(dtype):
    rng = np.random.default_rng(0)
    arguments = moe.init(rng), rng.random((5, 64), np.float32), rng.integers(10, size=5)
    gradient = amp.grad(amp.autocast(dtype)(moe.loss), has_aux=True)
    grads, measures = gradient(*arguments, recompute=True)
    assert_identical(grads, gradient(*arguments, recompute=False)[0])
    assert [g["up"].any() for g in grads["experts"]] == list(measures["load"] > 0)
    assert 0 in measures["load"]


def test_the_router_runs_in_float32_and_the_experts_do_not():
    rng = np.random.default_rng(0)
    graph = amp.make_graph(amp.autocast("bfloat16")(moe.loss))(
        moe.init(rng), np.ones((2, 64)), [0, 1]
    )
    dtypes = {(n.site.function, n.output.dtype.name) for n in graph.nodes if n.op.name == "matmul"}
    assert dtypes == {("loss", "bfloat16"), ("mixture", "float32"), ("expert", "bfloat16")}


@both_formats
@pytest.mark.parametrize(
    ("epochs", "floor"), [(2, 0.9), pytest.param(8, 0.95, marks=pytest.mark.slow)]
)
def test_it_learns_the_digits(dtype, epochs, floor):
    assert moe.train(dtype, epochs) > floor
