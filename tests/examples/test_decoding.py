"""A decoding loop with a cache of keys and values is recorded once, and equals transformers."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import amp
from benchmarks import generation
from benchmarks.decoders import llama, worker
from tests.numerics import relative_l2

TOKENS = np.random.default_rng(0).integers(50, size=12)


@pytest.fixture(scope="module")
def peer():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes, **heads))
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(("dtype", "epsilon"), [("float32", 2**-19), ("bfloat16", 2**-7)])
def test_one_recording_equals_eager_code_and_the_uncached_pass(peer, tmp_path, dtype, epsilon):
    peer.save_pretrained(tmp_path)
    model, recordings = llama.load(str(tmp_path), dtype), []
    eager = amp.autocast(dtype)(llama.Llama.__call__)
    compiled = amp.compile(lambda *given: (recordings.append(None), eager(*given))[1])
    ours, theirs = model.empty_cache(len(TOKENS)), model.empty_cache(len(TOKENS))
    found, expected = [], []
    for t, token in enumerate(TOKENS[:, None]):
        found += [*compiled(model, token.copy(), ours, np.array(t))]
        expected += [*eager(model, token, theirs, t)]
    assert len(recordings) == 1
    assert relative_l2(np.array(found), np.array(expected)) < epsilon
    assert relative_l2(ours, theirs) < epsilon
    uncached = peer(torch.tensor(TOKENS)[None]).logits[0].numpy()
    assert relative_l2(np.array(found), uncached) < 4 * epsilon


@pytest.mark.slow
@pytest.mark.parametrize("name", generation.MODELS)
def test_pretrained_models_write_what_transformers_does(name, tmp_path):
    generation.write_reference(name, path := tmp_path / "reference.npz")
    with np.load(path) as reference:
        tokens, expected = reference["tokens"].tolist(), reference["logits"]
    positions = range(generation.PROMPT, len(tokens))
    for dtype, most in generation.MOST_DIVERGENCE.items():
        decode = worker.decoder("amp.compile", name, dtype, tokens[: positions[0]], len(tokens))
        logits = np.array([decode(tokens[t], t) for t in positions])
        assert worker.divergence(logits, expected) < most
        if dtype == "float32":
            assert logits.argmax(-1).tolist()[:-1] == tokens[positions[1] :]
