"""Plan distilgpt2's matmuls, and hold the plan to text that the search never saw."""

import time

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

from amp.auditor.options import Options
from amp.interop.pretrained.auditing import Pretrained
from amp.interop.torch import apply_policy
from amp.interop.torch.emulation import Emulation
from benchmarks.workloads.texts import sentences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

NAME = "distilbert/distilgpt2"


def divergence(model, policy):
    """Return the mean KL divergence from float32 on 512 tokens, under autocast and the plan."""
    text = " ".join(sentences(40, part=1))
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    tokens = tokens[:, :512].view(4, 128)
    with torch.no_grad():
        expected = model(tokens).logits.log_softmax(-1)
        with Emulation(), torch.autocast("cpu", torch.float16):
            actual = apply_policy(model, policy)(tokens).logits.float().log_softmax(-1)
    return F.kl_div(actual, expected, reduction="none", log_target=True).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("matmul", "rtol", "in_8_bits", "in_4_bits"),
    [("float8", 0.01, 0.5, 0), ("int8", 0.01, 0.5, 0), ("nvfp4,int8", 0.05, 1, 0.1)],
)
def test_the_layers_go_narrow_and_the_head_is_named(matmul, rtol, in_8_bits, in_4_bits, tmp_path):
    words = sentences(24, part=0)
    (text := tmp_path / "text").write_text(
        "\n".join(map(" ".join, zip(*[iter(words)] * 3, strict=True)))
    )
    start, model = time.monotonic(), Pretrained(NAME, text)
    report = model.audit([], Options(matmul=matmul, rtol=rtol))
    seconds, plan = time.monotonic() - start, report.plan

    layers = [x for x in plan.products if x.matmul.place.name != "lm_head"]
    shares = [
        sum(x.flops for x in layers if plan.width_of(plan.format_of(x)) <= bits)
        / sum(x.flops for x in layers)
        for bits in (8, 4)
    ]
    unseen = divergence(model.model, report.policy)
    print(
        f"\n{matmul}, {rtol}: {shares}, KL {report.fixed.error:.4f}, {unseen:.4f}, {seconds:.0f} s"
    )
    assert unseen <= rtol
    assert shares[0] >= in_8_bits
    assert shares[1] >= in_4_bits
    assert (report.findings[0].name, report.findings[0].kind) == ("lm_head", "outlier")
