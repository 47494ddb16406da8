import re
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp
from amp.ops import attention
from tests.numerics import BF16, assert_agrees_with_pytorch, relative_l2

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


@pytest.mark.parametrize("mask_heads", [None, 1, 6])
def test_a_head_of_keys_serves_a_run_of_query_heads(mask_heads):
    q, (k, v) = RNG.standard_normal((2, 6, 5, 4)), RNG.standard_normal((2, 2, 2, 5, 4))
    mask = mask_heads and RNG.random((mask_heads, 5, 5))
    theirs = mask_heads and torch.tensor(mask)
    assert_agrees_with_pytorch(
        lambda *qkv: attention(*qkv, mask),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, theirs, enable_gqa=True),
        *(q, k, v),
    )
    with pytest.raises(ValueError, match="have 5, 2, 2 and 1 heads"):
        attention(q[:, :5], k, v)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (1, 3), (2, 3), (6, 2)])
@pytest.mark.parametrize("compiled", [False, True])
def test_grouped_heads_may_differ_between_keys_and_values(key_heads, value_heads, compiled):
    q, k, v = (RNG.standard_normal((2, heads, 5, 4)) for heads in (6, key_heads, value_heads))
    seen = torch.tensor(KEEP & np.tri(5, dtype=bool))

    def ours(q, k, v):
        return attention(q, k, v, KEEP, causal=True)

    assert_agrees_with_pytorch(
        amp.compile(ours) if compiled else ours,
        lambda *qkv: F.scaled_dot_product_attention(*qkv, seen, enable_gqa=True),
        *(q, k, v),
    )


@pytest.mark.parametrize("heads", [(6, 4, 4), (2, 4, 4), (4, 4, 3), (1, 2, 3), (4, 0, 0)])
def test_heads_that_do_not_divide_are_refused(heads):
    with pytest.raises(ValueError, match="have {}, {}, {} and 1 heads.*divide".format(*heads)):
        attention(*(np.ones((n, 3, 4)) for n in heads))


def long_operands(queries, keys):
    rng = np.random.default_rng(queries)
    shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "kind"),
    [
        (300, 300, True, None),
        (260, 330, False, None),
        (300, 270, True, "padding"),
        pytest.param(256, 256, False, "bias", marks=pytest.mark.slow),
        pytest.param(270, 300, True, "bias", marks=pytest.mark.slow),
        pytest.param(300, 270, True, None, marks=pytest.mark.slow),
    ],
)
def test_a_long_one_agrees_with_pytorch(queries, keys, causal, kind):
    arrays = long_operands(queries, keys)
    seen = np.tri(queries, keys, keys - queries if causal else keys, bool)
    padding = (
        np.arange(keys) >= np.array([0, 40]).reshape(2, 1, 1, 1) if kind == "padding" else None
    )
    seen = torch.tensor(seen if padding is None else seen & padding)
    arrays += [RNG.standard_normal((4, queries, keys), np.float32)] * (kind == "bias")

    def ours(q, k, v, mask=padding):
        return attention(q, k, v, mask, causal=causal)

    def theirs(q, k, v, bias=None):
        mask = seen if bias is None else bias.masked_fill(~seen, -np.inf)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    expected, their_pullback = torch.func.vjp(theirs, *(torch.tensor(x).double() for x in arrays))
    wanted = [expected, *their_pullback(expected.cos())]
    for function in (ours, amp.compile(ours)):
        result, pullback = amp.vjp(function, *arrays)
        assert max(map(relative_l2, [result, *pullback(np.cos(result))], wanted)) < 2e-6


def test_a_long_one_stores_no_scores_in_eager_code():
    q, k, v = (x[:1] for x in long_operands(2048, 2048))
    gradient = amp.grad(amp.autocast("bfloat16")(lambda q: attention(q, k, v, causal=True).sum()))
    with amp.backends.use("cpu") as backend:
        if not backend.Program.runs_chains():
            pytest.skip("this processor has no matmul kernel, which chains need")
        tracemalloc.start()
        gradient(q)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2048 * 2048 * 2  # one head's scores


def test_the_pullback_of_a_long_one_can_be_differentiated():
    q, k, v = long_operands(300, 300)
    direction = np.sin(q)

    def derivative(q):
        out, pullback = amp.vjp(lambda q: attention(q, k, v, causal=True), q)
        return amp.grad(lambda g: np.sum(pullback(g)[0] * direction))(out)

    def theirs(q):
        k_and_v = map(torch.tensor, (k, v))
        return F.scaled_dot_product_attention(q, *k_and_v, is_causal=True, enable_gqa=True)

    with sdpa_kernel(SDPBackend.MATH):
        _, expected = torch.autograd.functional.jvp(
            theirs, torch.tensor(q), torch.tensor(direction)
        )
    assert relative_l2(derivative(q), expected) < 2e-6


def test_a_policy_tells_apart_two_lines_that_call_a_long_one():
    def first(q):
        return attention(q, q, q)

    def second(q):
        return attention(q, q, q)

    policy = amp.Policy(
        dtype="bfloat16", sites=[{"function": second.__qualname__.replace(".<locals>", "")}]
    )
    run = amp.autocast(policy=policy)(lambda q: (first(q), second(q)))
    assert [x.dtype for x in run(long_operands(256, 256)[0])] == [BF16, np.float32]


@pytest.mark.parametrize("time", [8, 300])
def test_shapes_that_do_not_fit_are_named_as_they_were_given(time):
    q = np.ones((4, time, 8), np.float32)
    for shape in ((3, time, time), (time + 1, time), (time + 1,)):
        with pytest.raises(ValueError, match=re.escape(f"{q.shape} and {shape}")):
            attention(q, q, q, np.ones(shape, bool))
    with pytest.raises(ValueError, match="no keys"):
        attention(q, q[:, :0], q[:, :0])
