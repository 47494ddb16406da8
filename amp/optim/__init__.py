"""Provide update rules and a schedule, for `amp.MixedPrecision` to apply."""

from amp.optim.array_rules import Adagrad, Muon, RMSprop
from amp.optim.custom import Custom
from amp.optim.rules import SGD, Adam, AdamW, Lamb, Lookahead, ModelAverage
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
