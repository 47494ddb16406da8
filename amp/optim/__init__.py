"""Provide update rules and a schedule, for `amp.MixedPrecision` to apply."""

from amp.optim.custom import Custom
from amp.optim.muon import Muon
from amp.optim.rules import SGD, Adagrad, Adam, AdamW, Lamb, Lookahead, ModelAverage, RMSprop
from amp.optim.schedules import warmup_cosine

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Custom",
    "Lamb",
    "Lookahead",
    "ModelAverage",
    "Muon",
    "RMSprop",
    "warmup_cosine",
]
