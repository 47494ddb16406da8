import pytest
import torch

import amp
from amp.interop.torch import apply_policy
from tests.interop.torch.models import relative_error, under_autocast

pytestmark = pytest.mark.slow

NAME = "google/flan-t5-small"
SEEN = [
    "Translate English to German: The house is wonderful and the garden is full of flowers.",
    "Summarize: The central bank raised interest rates by half a point on Tuesday, citing "
    "persistent inflation.",
]
UNSEEN = ["Answer the question: which river flows through Vienna?", "Is a tomato a fruit?"]
AT_FAULT = {
    "encoder.block.6.layer.1.DenseReluDense.wo": "overflow",
    "encoder.block.7.layer.1.DenseReluDense.wo": "overflow",
    "encoder.block.2.layer.1.DenseReluDense.wo": "headroom",
}


def load(kind, **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = getattr(transformers, kind).from_pretrained(NAME, dtype=torch.float32, **options)
    return model.eval(), lambda texts: dict(tokenizer(texts, padding=True, return_tensors="pt"))


@pytest.mark.parametrize("attention", ["eager", None])
def test_the_audit_names_the_wo_projections_and_its_policy_meets_the_tolerance(attention):
    model, encode = load("T5EncoderModel", attn_implementation=attention)
    report = amp.audit(model, batches=[encode(SEEN)])
    assert {finding.name: finding.kind for finding in report.findings} == AT_FAULT
    assert {finding.place.text for finding in report.findings} == {
        "hidden_states = self.wo(hidden_states)"
    }

    with torch.no_grad():
        assert under_autocast(model, **encode(SEEN))[0].isnan().all()
        apply_policy(model, report.policy)
        seen, unseen = (
            relative_error(under_autocast(model, **batch)[0], model(**batch)[0])
            for batch in map(encode, (SEEN, UNSEEN))
        )
    assert seen == pytest.approx(report.fixed.error, rel=0.25)
    assert max(seen, unseen) < 1e-2


def test_the_whole_model_has_float32s_gradients_and_generates_its_text():
    model, encode = load("T5ForConditionalGeneration")
    labels = encode(["Das Haus ist wunderbar.", "Rates rose again."])["input_ids"]
    batch = encode(SEEN) | {"labels": labels, "use_cache": False}
    report = amp.audit(model, batches=[batch], grad=True)
    assert AT_FAULT.keys() <= {finding.name for finding in report.findings}

    weights, scale = list(model.parameters()), report.loss_scale
    expected = torch.autograd.grad(model(**batch).loss, weights)
    text = model.generate(**encode(UNSEEN), max_new_tokens=6)
    apply_policy(model, report.policy)
    actual = torch.autograd.grad(under_autocast(model, **batch).loss * scale, weights)
    worst = max(relative_error(a / scale, e) for a, e in zip(actual, expected, strict=True))
    assert worst < 1e-2
    assert torch.equal(under_autocast(model.generate, **encode(UNSEEN), max_new_tokens=6), text)
