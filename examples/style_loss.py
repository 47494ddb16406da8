"""The style loss of neural style transfer, which overflows float16 on any real photograph.

amp audit examples/style_loss.py:loss --inputs examples/style_loss.py:photographs
"""

import numpy as np
from sklearn.datasets import load_sample_image

from amp import ops


def gram(features: np.ndarray) -> np.ndarray:
    rows = features.reshape(features.shape[1], -1)
    return rows @ rows.T / rows.shape[1]


def loss(image: np.ndarray, style: np.ndarray, filters: list[np.ndarray]) -> np.ndarray:
    total = np.zeros(())
    for weight in filters:
        image, style = (np.maximum(ops.conv2d(x, weight, stride=2), 0) for x in (image, style))
        total = total + np.mean((gram(image) - gram(style)) ** 2)
    return total


def photographs() -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Two that come with scikit-learn, and random filters, which pick up texture well enough."""
    rng = np.random.default_rng(0)
    image, style = (
        np.moveaxis(load_sample_image(name), -1, 0)[None] / 64 - 2
        for name in ("china.jpg", "flower.jpg")
    )
    shapes = [(16, 3, 3, 3), (32, 16, 3, 3)]
    return image, style, [rng.normal(0, (2 / 9 / s[1]) ** 0.5, s) for s in shapes]
