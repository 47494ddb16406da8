import numpy as np
import pytest
import torch
import torch.nn.functional as F

import amp
from amp.ops import attention
from tests.numerics import BF16, assert_agrees_with_pytorch

RNG = np.random.default_rng(0)
Q, K, V = RNG.standard_normal((3, 2, 3, 5, 4))
KEEP = RNG.random((2, 1, 5, 5)) < 0.6
KEEP[0, 0, 1] = False
BIAS = np.where(KEEP, RNG.random(KEEP.shape), -np.inf)


@pytest.mark.parametrize("mask", [None, KEEP, BIAS], ids=["none", "boolean", "added"])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_it_agrees_with_pytorch_even_on_a_row_that_is_all_masked(mask, scale):
    theirs = None if mask is None else torch.tensor(mask)
    assert_agrees_with_pytorch(
        lambda *qkv: attention(*qkv, mask, scale=scale),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, theirs, scale=scale),
        *(Q, K, V),
    )


def test_causal_queries_are_the_last_positions():
    expected = F.scaled_dot_product_attention(*map(torch.tensor, (Q, K, V)), is_causal=True)
    np.testing.assert_allclose(attention(Q, K, V, causal=True), expected)
    np.testing.assert_allclose(attention(Q[:, :, 3:], K, V, causal=True), expected[:, :, 3:])


def test_scores_beyond_float16s_range_do_no_harm(backend):
    q, v = np.array([[300], [-300]], np.float16), np.array([[1], [2]], np.float16)
    for run in (attention, amp.autocast(attention)):
        np.testing.assert_array_equal(run(q, q, v), v, strict=True)


def test_what_enters_the_matmuls_is_rounded_and_nothing_else(backend):
    def rounded(x):
        return torch.tensor(np.float64(np.asarray(x).astype(BF16)))

    weights = torch.softmax(rounded(Q) @ rounded(K).mT / 2, -1)
    expected = (rounded(weights) @ rounded(V)).numpy().astype(BF16)
    np.testing.assert_array_equal(
        amp.autocast("bfloat16")(attention)(Q, K, V), expected, strict=True
    )
    np.testing.assert_array_equal(
        attention(*(x.astype(BF16) for x in (Q, K, V))), expected, strict=True
    )


def test_one_name_in_a_list_covers_both_products():
    with pytest.warns(amp.PrecisionWarning, match="no op"):
        assert amp.autocast(deny="attention")(attention)(Q, K, V).dtype == np.float32
