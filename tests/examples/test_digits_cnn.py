import digits_cnn
import pytest


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_it_reaches_97_percent_on_held_out_digits(dtype):
    assert digits_cnn.train(dtype, epochs=10) >= 0.97
