"""Provide update rules, for `amp.MixedPrecision` to apply."""

from amp.optim.rules import SGD, Adam, AdamW, Lamb, Lookahead, ModelAverage

__all__ = ["SGD", "Adam", "AdamW", "Lamb", "Lookahead", "ModelAverage"]
