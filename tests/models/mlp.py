"""A network "from scratch": layers cache on self, backpropagate by hand and update in place."""

import numpy as np


class Dense:
    def __init__(self, n_in, n_out, rng, dtype):
        self.W = (rng.standard_normal((n_in, n_out)) * np.sqrt(2 / n_in)).astype(dtype)
        self.b = np.zeros((1, n_out), dtype)
        self.vW = np.zeros_like(self.W)

    def forward(self, x):
        self.x = x
        return np.dot(x, self.W) + self.b

    def backward(self, dout):
        self.dW = np.dot(self.x.T, dout)
        self.db = np.sum(dout, axis=0, keepdims=True)
        return np.dot(dout, self.W.T)

    def update(self, lr):
        self.vW *= 0.9
        self.vW -= lr * self.dW
        self.W += self.vW
        self.b -= lr * self.db


class ReLU:
    def forward(self, x):
        self.mask = x <= 0
        out = x.copy()
        out[self.mask] = 0
        return out

    def backward(self, dout):
        dout[self.mask] = 0
        return dout

    def update(self, lr):
        pass


class SoftmaxCrossEntropy:
    def forward(self, logits, y):
        exp = np.exp(logits - np.max(logits, axis=1, keepdims=True))
        self.probs = exp / np.sum(exp, axis=1, keepdims=True)
        self.y = y
        return -np.mean(np.log(self.probs[range(len(y)), y] + 1e-12))

    def backward(self):
        grad = self.probs.copy()
        grad[range(len(self.y)), self.y] -= 1
        grad /= len(self.y)
        return grad


class MLP:
    def __init__(self, sizes, rng, dtype):
        self.layers = []
        for i in range(len(sizes) - 1):
            self.layers += [Dense(sizes[i], sizes[i + 1], rng, dtype), ReLU()]
        self.layers.pop()
        self.criterion = SoftmaxCrossEntropy()
        self.history = []

    def loss(self, x, y):
        for layer in self.layers:
            x = layer.forward(x)
        return self.criterion.forward(x, y)

    def backward(self):
        grad = self.criterion.backward()
        for layer in reversed(self.layers):
            grad = layer.backward(grad)

    def fit(self, x, y, epochs=3, lr=0.05):
        for _ in range(epochs):
            loss = self.loss(x, y)
            self.backward()
            for layer in self.layers:
                layer.update(lr)
            self.history.append(loss)
        return loss


def setup(rng, dtype=np.float32):
    model = MLP([6, 12, 10, 3], rng, dtype)
    x = rng.standard_normal((16, 6)).astype(dtype)
    return model.fit, (x, rng.integers(0, 3, 16))
