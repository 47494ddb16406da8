"""Where an optimizer's arrays live, and so whose kernels it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType

from amp import backends
from amp.ir.formats import Array


@contextlib.contextmanager
def kernels_for(arrays: Sequence[Array]) -> Iterator[ModuleType]:
    """The `multi_tensor` module of the backend that holds these."""
    yield backends.current().multi_tensor
