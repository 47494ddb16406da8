"""Which ops run in 16 bits: the lists, policy files, and the one rule that reads them."""

from amp.policy.policy import Policy

__all__ = ["Policy"]
