"""Decide which ops run in 16 bits, from the lists and policy files, by one rule."""

from amp.policy.policy import Policy

__all__ = ["Policy"]
