"""Define the loss functions."""

import numpy as np

from amp.base.arguments import choice
from amp.base.formats import Array, is_float
from amp.primitives import movement, normalisation
from amp.tracing.bind import bind
from amp.tracing.lowerings.dispatch import array


def cross_entropy(
    logits: Array, targets: Array, *, reduction: str = "mean", ignore_index: int | None = None
) -> Array:
    """Return the negative log-likelihood of integer `targets`, with classes on the last axis.

    `reduction` is "mean", "sum" or "none". A target equal to `ignore_index` has no loss, and does
    not count towards the mean, which is zero if every target is ignored.

    >>> cross_entropy(np.zeros((3, 2)), np.array([0, 1, -1]), ignore_index=-1).round(4)
    np.float64(0.6931)
    """
    choice("reduction", reduction, ("mean", "sum", "none"))
    logits, targets = array(logits), array(targets)
    if targets.dtype.kind not in "iu":
        hint = "; for probabilities use -(p * log_softmax(x)).sum(-1)" * is_float(targets.dtype)
        raise TypeError(f"targets must be class indices, but their dtype is {targets.dtype}{hint}")
    if not logits.ndim or targets.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape} need targets of shape {logits.shape[:-1]}, "
            f"not {targets.shape}"
        )
    if ignore_index is None:
        counted = np.broadcast_to(True, targets.shape)
    else:
        counted = targets != ignore_index
        targets = np.where(counted, targets, 0)
    classes = logits.shape[-1]
    targets = bind(movement.checked_index, targets, count=classes, names=("target", "classes"))
    return bind(normalisation.cross_entropy, logits, targets, counted, reduction=reduction)
