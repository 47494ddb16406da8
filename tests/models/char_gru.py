"""A character-level GRU in the style of min-char-rnn: column vectors, dicts of states, Adagrad."""

import numpy as np

data = "hello world, hello numpy"
chars = sorted(set(data))
vocab_size, hidden_size, seq_length, learning_rate = len(chars), 8, 7, 1e-1
char_to_ix = {ch: i for i, ch in enumerate(chars)}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lossFun(params, inputs, targets, hprev):
    Wz, Uz, bz, Wr, Ur, br, Wh, Uh, bh, Wy, by = params
    xs, zs, rs, cs, hs, ys, ps = {}, {}, {}, {}, {}, {}, {}
    hs[-1] = np.copy(hprev)
    loss = 0
    for t in range(len(inputs)):
        xs[t] = np.zeros((vocab_size, 1))
        xs[t][inputs[t]] = 1
        zs[t] = sigmoid(np.dot(Wz, xs[t]) + np.dot(Uz, hs[t - 1]) + bz)
        rs[t] = sigmoid(np.dot(Wr, xs[t]) + np.dot(Ur, hs[t - 1]) + br)
        cs[t] = np.tanh(np.dot(Wh, xs[t]) + np.dot(Uh, np.multiply(rs[t], hs[t - 1])) + bh)
        hs[t] = zs[t] * hs[t - 1] + (1 - zs[t]) * cs[t]
        ys[t] = np.dot(Wy, hs[t]) + by
        ps[t] = np.exp(ys[t]) / np.sum(np.exp(ys[t]))
        loss += -np.log(ps[t][targets[t], 0])

    grads = [np.zeros_like(param) for param in params]
    dWz, dUz, dbz, dWr, dUr, dbr, dWh, dUh, dbh, dWy, dby = grads
    dhnext = np.zeros_like(hs[0])
    for t in reversed(range(len(inputs))):
        dy = np.copy(ps[t])
        dy[targets[t]] -= 1
        dWy += np.dot(dy, hs[t].T)
        dby += dy
        dh = np.dot(Wy.T, dy) + dhnext
        dc = dh * (1 - zs[t]) * (1 - cs[t] * cs[t])
        dWh += np.dot(dc, xs[t].T)
        dUh += np.dot(dc, (rs[t] * hs[t - 1]).T)
        dbh += dc
        drh = np.dot(Uh.T, dc)
        dr = drh * hs[t - 1] * rs[t] * (1 - rs[t])
        dWr += np.dot(dr, xs[t].T)
        dUr += np.dot(dr, hs[t - 1].T)
        dbr += dr
        dz = dh * (hs[t - 1] - cs[t]) * zs[t] * (1 - zs[t])
        dWz += np.dot(dz, xs[t].T)
        dUz += np.dot(dz, hs[t - 1].T)
        dbz += dz
        dhnext = dh * zs[t] + drh * rs[t] + np.dot(Ur.T, dr) + np.dot(Uz.T, dz)
    for dparam in grads:
        np.clip(dparam, -5, 5, out=dparam)
    return loss, grads, hs[len(inputs) - 1]


def train(params, memory, hprev, n_steps):
    smooth_loss = -np.log(1.0 / vocab_size) * seq_length
    for p in range(0, n_steps * seq_length, seq_length):
        inputs = [char_to_ix[ch] for ch in data[p : p + seq_length]]
        targets = [char_to_ix[ch] for ch in data[p + 1 : p + seq_length + 1]]
        loss, grads, hprev = lossFun(params, inputs, targets, hprev)
        smooth_loss = smooth_loss * 0.9 + loss * 0.1
        for param, dparam, mem in zip(params, grads, memory, strict=True):
            mem += dparam * dparam
            param += -learning_rate * dparam / np.sqrt(mem + 1e-8)
    return smooth_loss, hprev


def setup(rng, dtype=np.float32):
    gate = [(hidden_size, vocab_size), (hidden_size, hidden_size), (hidden_size, 1)]
    shapes = [*gate * 3, (vocab_size, hidden_size), (vocab_size, 1)]
    params = [(rng.standard_normal(shape) * 0.3).astype(dtype) for shape in shapes]
    memory = [np.full_like(param, 0.1) for param in params]
    return train, (params, memory, np.zeros((hidden_size, 1), dtype), 2)
