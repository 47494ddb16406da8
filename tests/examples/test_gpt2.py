import json
import subprocess
import sys
from pydoc_data.topics import topics

import gpt2
import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

import amp
from tests.numerics import relative_l2

CONTEXT = 24
TOKENS = np.random.default_rng(0).integers(256, size=CONTEXT)
TOLERANCES = {"float32": 1e-5, "float16": 4 * 2**-10, "bfloat16": 4 * 2**-7}


@pytest.fixture(scope="module")
def peer():
    """A tiny GPT-2 in which every parameter matters: no bias is 0, and no gain is 1."""
    torch.manual_seed(0)
    sizes = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=256, bos_token_id=None, eos_token_id=None, **sizes)
    )
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte."""
    vocabulary = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def folder(peer, tokenizer, tmp_path):
    peer.save_pretrained(tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def logits_of(model, tokens):
    forward = amp.autocast(model.embedding.dtype)(model)
    return forward(tokens, model.empty_cache(len(tokens))).astype(np.float64)


def peer_logits(peer, tokens):
    with torch.no_grad():
        return peer(torch.tensor(tokens)[None]).logits[0].numpy()


def peer_greedy(peer, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(peer_logits(peer, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("dtype", gpt2.FORMATS)
def test_a_tiny_model_matches_transformers(peer, folder, dtype):
    found = logits_of(gpt2.load(str(folder), dtype), TOKENS)
    assert relative_l2(found, peer_logits(peer, TOKENS)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", gpt2.FORMATS)
def test_cached_decoding_equals_uncached(folder, dtype):
    model = gpt2.load(str(folder), dtype)
    forward, cache = amp.autocast(dtype)(model), model.empty_cache(CONTEXT)
    starts = [0, 5, 6, 7, 11, 23]
    pieces = zip(np.split(TOKENS, starts[1:]), starts, strict=True)
    cached = np.concatenate([forward(piece, cache, start) for piece, start in pieces])
    assert relative_l2(cached, logits_of(model, TOKENS)) < TOLERANCES[dtype] / 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_decoding_step_is_16_bit_and_casts_only_its_own_token(folder, dtype):
    model = gpt2.load(str(folder), dtype)
    graph = amp.make_graph(amp.autocast(dtype)(model))(TOKENS[:1], model.empty_cache(8), 7)
    matmuls = [node.output.dtype.name for node in graph.nodes if node.op.name == "matmul"]
    assert matmuls == [dtype] * (2 * 6 + 1)
    assert max(np.prod(n.output.shape) for n in graph.nodes if n.op.name == "cast") <= 4 * 32


def test_greedy_generation_matches_transformers_and_stops_at_the_end_of_text(peer, folder):
    model, prompt = gpt2.load(str(folder), "float32"), TOKENS[:4].tolist()
    expected, rng = peer_greedy(peer, prompt, CONTEXT - 4), np.random.default_rng(0)
    assert len(set(expected)) > 2
    assert list(gpt2.generate(model, prompt, CONTEXT - 4, 0, rng)) == expected
    model.end_of_text = expected[-1]
    stopped = list(gpt2.generate(model, prompt, CONTEXT - 4, 0, rng))
    assert stopped == expected[: expected.index(expected[-1])]


def test_sampling_follows_the_temperature(peer, folder):
    model, rng, draws = gpt2.load(str(folder), "float32"), np.random.default_rng(0), 200
    logits = peer_logits(peer, [7])[-1].astype(np.float64)
    found = np.mean([logits[next(gpt2.generate(model, [7], 1, 0.5, rng))] for _ in range(draws)])
    p = softmax(logits / 0.5)
    assert abs(found - p @ logits) < 4 * np.sqrt(p @ (logits - p @ logits) ** 2 / draws)


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(*arguments):
        capsys.readouterr()
        options = ["--model", str(folder), "--tokens", "8"]
        monkeypatch.setattr(sys, "argv", ["gpt2.py", *options, *arguments])
        gpt2.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(run, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit, match=r"^2$"):
            run(*arguments)
        return capsys.readouterr().err

    return refusal


def test_the_seed_decides_the_text(run):
    text = run("x" * (CONTEXT - 8))
    assert text.startswith("x" * (CONTEXT - 8))
    assert text == run("x" * (CONTEXT - 8)) != run("x" * (CONTEXT - 8), "--seed", "1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["\udcff"], "not valid UTF-8"),
        (["x" * 17], "17 tokens and --tokens 8 exceed the model's context of 24"),
        (["x", "--tokens", "0"], "--tokens must be"),
        (["x", "--temperature", "-1"], "--temperature must be"),
        (["x", "--temperature", "nan"], "--temperature must be"),
        (["x", "--seed", "-1"], "--seed must be"),
        (["x", "--dtype", "int8"], "invalid choice"),
        (["x", "--model", "./no/such/folder"], "neither a folder nor a name"),
    ],
)
def test_bad_arguments_are_refused(refusal, arguments, message):
    assert message in refusal(*arguments)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_refused(refusal, folder, file):
    (folder / file).write_text("damaged")
    assert f"cannot load {folder}" in refusal("x")
    (folder / file).unlink()
    assert "No such file" in refusal("x")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "bert"}, "its model_type is 'bert'"), ({"n_layer": 3}, "no tensor h.2.")],
)
def test_another_architecture_is_refused(refusal, folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in refusal("x")


def test_a_failed_download_is_refused(refusal, monkeypatch):
    def download(name, file):
        raise ConnectionError("no network")

    monkeypatch.setattr(gpt2, "hf_hub_download", download)
    assert "cannot load some/model: no network" in refusal("x", "--model", "some/model")


@pytest.fixture(scope="module")
def page():
    """512 tokens of English."""
    tokenizer = Tokenizer.from_file(gpt2.fetch(gpt2.DEFAULT_MODEL, "tokenizer.json"))
    return np.array(tokenizer.encode(" ".join(topics["objects"].split())).ids[:512])


@pytest.fixture(scope="module")
def distilgpt2():
    return GPT2LMHeadModel.from_pretrained(gpt2.DEFAULT_MODEL).eval()


@pytest.fixture(scope="module")
def float32_logits(page):
    return logits_of(gpt2.load(gpt2.DEFAULT_MODEL, "float32"), page)


@pytest.mark.slow
def test_distilgpt2_matches_transformers(distilgpt2, page, float32_logits):
    np.testing.assert_allclose(float32_logits, peer_logits(distilgpt2, page), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_keep_the_perplexity_within_a_hundredth(page, float32_logits, dtype):
    def perplexity(logits):
        return np.exp(-log_softmax(logits, axis=-1)[np.arange(len(page) - 1), page[1:]].mean())

    found = perplexity(logits_of(gpt2.load(gpt2.DEFAULT_MODEL, dtype), page))
    assert found == pytest.approx(perplexity(float32_logits), rel=0.01)


@pytest.mark.slow
def test_the_command_writes_what_transformers_does(distilgpt2):
    prompt = "The capital of France is"
    tokenizer = Tokenizer.from_file(gpt2.fetch(gpt2.DEFAULT_MODEL, "tokenizer.json"))
    expected = tokenizer.decode(peer_greedy(distilgpt2, tokenizer.encode(prompt).ids, 8))
    command = [sys.executable, gpt2.__file__, prompt, "--tokens", "8", "--temperature", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"{prompt}{expected}\n"
    assert "tokens/s in float16" in result.stderr
