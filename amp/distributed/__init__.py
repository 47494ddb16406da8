"""Train across processes. docs/distributed.md is the guide."""

from amp.distributed.pipeline import Pipeline

__all__ = ["Pipeline"]
