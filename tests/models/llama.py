"""Llama: a preallocated KV cache, complex rotary positions, grouped queries, greedy decoding."""

import math

import numpy as np


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def silu(x):
    return x * (1 / (1 + np.exp(-x)))


def rms_norm(x, weight, eps=1e-6):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def precompute_freqs_cis(dim, end, theta=10000.0):
    freqs = 1.0 / (theta ** (np.arange(0, dim, 2)[: dim // 2] / dim))
    return np.exp(1j * np.outer(np.arange(end), freqs))


def apply_rotary_emb(x, freqs_cis):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    rotated = (pairs[..., 0] + 1j * pairs[..., 1]) * freqs_cis[None, :, None, :]
    return np.stack([rotated.real, rotated.imag], axis=-1).reshape(x.shape).astype(x.dtype)


class Attention:
    def __init__(self, w, n_heads, n_kv_heads, max_seq_len):
        self.wq, self.wk, self.wv, self.wo = w["wq"].T, w["wk"].T, w["wv"].T, w["wo"].T
        self.n_heads, self.n_kv_heads = n_heads, n_kv_heads
        self.head_dim = self.wq.shape[1] // n_heads
        shape = (1, max_seq_len, n_kv_heads, self.head_dim)
        self.cache_k = np.zeros(shape, dtype=self.wk.dtype)
        self.cache_v = np.zeros(shape, dtype=self.wv.dtype)

    def __call__(self, x, start_pos, mask, freqs_cis):
        B, L, _ = x.shape
        xq = (x @ self.wq).reshape(B, L, self.n_heads, self.head_dim)
        xk = (x @ self.wk).reshape(B, L, self.n_kv_heads, self.head_dim)
        xv = (x @ self.wv).reshape(B, L, self.n_kv_heads, self.head_dim)
        xq, xk = apply_rotary_emb(xq, freqs_cis), apply_rotary_emb(xk, freqs_cis)

        self.cache_k[:B, start_pos : start_pos + L] = xk
        self.cache_v[:B, start_pos : start_pos + L] = xv
        n_rep = self.n_heads // self.n_kv_heads
        keys = np.repeat(self.cache_k[:B, : start_pos + L], n_rep, axis=2)
        values = np.repeat(self.cache_v[:B, : start_pos + L], n_rep, axis=2)

        scores = xq.transpose(0, 2, 1, 3) @ keys.transpose(0, 2, 3, 1) / math.sqrt(self.head_dim)
        if mask is not None:
            scores += mask[None, None, :, :]
        out = softmax(scores) @ values.transpose(0, 2, 1, 3)
        return out.transpose(0, 2, 1, 3).reshape(B, L, -1) @ self.wo


class Block:
    def __init__(self, w, *args):
        self.w = w
        self.attention = Attention(w, *args)

    def __call__(self, x, start_pos, mask, freqs_cis):
        w = self.w
        h = x + self.attention(rms_norm(x, w["attention_norm"]), start_pos, mask, freqs_cis)
        z = rms_norm(h, w["ffn_norm"])
        return h + (silu(z @ w["gate"].T) * (z @ w["up"].T)) @ w["down"].T


class Llama:
    def __init__(self, weights, n_heads=4, n_kv_heads=2, max_seq_len=12):
        self.weights = weights
        self.layers = [Block(w, n_heads, n_kv_heads, max_seq_len) for w in weights["layers"]]
        self.freqs_cis = precompute_freqs_cis(weights["embed"].shape[1] // n_heads, max_seq_len)

    def __call__(self, tokens, start_pos):
        _, L = tokens.shape
        h = self.weights["embed"][tokens]
        mask = None
        if L > 1:
            mask = np.triu(np.full((L, L), float("-inf")), k=1)
            mask = np.concatenate([np.zeros((L, start_pos)), mask], axis=1)
        for layer in self.layers:
            h = layer(h, start_pos, mask, self.freqs_cis[start_pos : start_pos + L])
        return rms_norm(h, self.weights["norm"])[:, [-1], :] @ self.weights["lm_head"].T

    def generate(self, prompt, max_new_tokens, eos=0):
        tokens, all_logits = list(prompt), []
        pos = 0
        for _ in range(max_new_tokens):
            logits = self(np.array([tokens[pos:]]), pos)
            all_logits.append(logits[0, -1])
            pos = len(tokens)
            next_id = int(np.argmax(logits[0, -1]))
            if next_id == eos:
                break
            tokens.append(next_id)
        return tokens, np.array(all_logits)


def setup(rng, dtype=np.float32):
    dim, kv_dim, hidden, vocab = 16, 8, 24, 20

    def linear(n_out, n_in):
        return (rng.standard_normal((n_out, n_in)) / math.sqrt(n_in)).astype(dtype)

    layers = [
        {
            "wq": linear(dim, dim),
            "wk": linear(kv_dim, dim),
            "wv": linear(kv_dim, dim),
            "wo": linear(dim, dim),
            "gate": linear(hidden, dim),
            "up": linear(hidden, dim),
            "down": linear(dim, hidden),
            "attention_norm": np.ones(dim, dtype),
            "ffn_norm": np.ones(dim, dtype),
        }
        for _ in range(2)
    ]
    weights = {
        "embed": rng.standard_normal((vocab, dim)).astype(dtype),
        "layers": layers,
        "norm": np.ones(dim, dtype),
        "lm_head": linear(vocab, dim),
    }
    return Llama(weights).generate, ([1, 7, 3, 12], 4)
