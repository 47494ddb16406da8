"""Ways to spell the mean cross entropy of logits of shape (rows, classes)."""

import numpy as np

import amp


def along_axis(logits, targets):
    shifted = logits - logits.max(-1, keepdims=True)
    picked = np.take_along_axis(shifted, targets[:, None], -1)[:, 0]
    return np.mean(np.log(np.exp(shifted).sum(-1)) - picked)


def by_index(logits, targets):
    return -amp.ops.log_softmax(logits)[np.arange(len(targets)), targets].mean()


def by_one_hot(logits, targets):
    one_hot = (targets[:, None] == np.arange(logits.shape[1])).astype(np.float32)
    return -(one_hot * amp.ops.log_softmax(logits)).sum() / len(targets)


def by_op(logits, targets):
    return amp.ops.cross_entropy(logits, targets, ignore_index=-100)


LOSSES = [along_axis, by_index, by_one_hot, by_op]


def tied(table, tokens):
    """Use one table to embed and to classify. Whole numbers keep every sum exact."""
    return np.square(table[tokens] @ table.T).sum()
