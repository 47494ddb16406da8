"""Define the interface that moves arrays between ranks, and implement it with MPI."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from amp.base.formats import Array

_EAGER_SECONDS, _LONGEST_NAP = 2e-3, 1e-2
_ARRAY_TAG, _SUM_TAG = 1, 2
_give_way = getattr(os, "sched_yield", lambda: None)


class RankLink(Protocol):
    """Moves C-contiguous arrays between ranks. Arrays that are summed are float32 or float64."""

    def all_reduce(self, x: Array) -> None:
        """Replace `x` with its sum over the ranks."""

    def reduce_scatter(self, parts: Array, total: Array) -> None:
        """Sum into `total` the row of each rank's `parts` that is for this rank.

        `parts` is overwritten.
        """

    def all_gather(self, parts: Array) -> None:
        """Fill in the other ranks' equal parts of `parts`. Each rank has written its own."""

    def broadcast(self, x: Array, root: int) -> None: ...

    def exchange(self, peer: int, sent: Sequence[Array], received: Sequence[Array]) -> None:
        """Send to and receive from `peer` at once, so that neither rank has to go first."""


class Mpi:
    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self._comm, self._in_place = comm, MPI.IN_PLACE

    def all_reduce(self, x: np.ndarray) -> None:
        _complete(self._comm.Iallreduce(self._in_place, x))

    @np.errstate(all="ignore")
    def reduce_scatter(self, parts: np.ndarray, total: np.ndarray) -> None:
        """Reduce by pairwise sends, since MPICH's own version copies a scratch buffer each call."""
        comm, own = self._comm, parts[self._comm.rank]
        for distance in range(1, comm.size):
            target, source = (comm.rank + distance) % comm.size, (comm.rank - distance) % comm.size
            _complete(
                comm.Irecv(total if distance == 1 else own, source, _SUM_TAG),
                comm.Isend(parts[target], target, _SUM_TAG),
            )
            total += own

    def all_gather(self, parts: np.ndarray) -> None:
        _complete(self._comm.Iallgather(self._in_place, _bytes(parts)))

    def broadcast(self, x: np.ndarray, root: int) -> None:
        _complete(self._comm.Ibcast(_bytes(x), root))

    def exchange(self, peer: int, sent: Sequence[Array], received: Sequence[Array]) -> None:
        _complete(
            *[self._comm.Irecv(_bytes(x), peer, _ARRAY_TAG) for x in received],
            *[self._comm.Isend(_bytes(x), peer, _ARRAY_TAG) for x in sent],
        )


def patiently(poll: Callable[[], Any]) -> Any:
    """Call `poll` until it returns a true value, sleeping in between, and return that value.

    MPI's own waits spin, on a core that the awaited rank may need, and are deaf to Ctrl-C.
    """
    start = time.monotonic()
    while not (result := poll()):
        if (waited := time.monotonic() - start) < _EAGER_SECONDS:
            _give_way()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP))
    return result


def _complete(*requests: Any) -> None:
    """Poll requests until they finish, without sleeping, since MPI moves data only when polled."""
    for request in requests:
        while not request.Test():
            _give_way()


def _bytes(x: np.ndarray) -> np.ndarray:
    """View an array as bytes, since MPI has no 16-bit floats."""
    return x.reshape(-1).view(np.uint8)
