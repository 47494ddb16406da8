"""Deal out the rows of a kernel that is built on kernels/cuda/row.cuh to threads."""

from typing import NamedTuple

from amp.backends.cuda.launch import ceil_div

_WIDTH = 8  # amp::Row::kWidth
_MOST_THREADS = 512  # each may then have 128 registers


class RowLayout(NamedTuple):
    threads: int
    """This many threads share a row."""
    pieces: int
    """Each thread holds this many runs of eight in registers, or 0 if the row is too long."""

    @property
    def type(self) -> str:
        return f"amp::Row<{self.threads}, {self.pieces}>"

    @property
    def block(self) -> int:
        """Return the threads in a block, which has several rows if each needs at most a warp."""
        return self.threads if self.threads > 32 else 128

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.threads, self.block)


def row_layout(length: int, *, most_pieces: int = 4) -> RowLayout:
    """Choose a layout. To avoid spills, a kernel that keeps many values needs fewer pieces."""
    needed = 1 << (max(ceil_div(length, _WIDTH), 8) - 1).bit_length()
    threads = min(needed if needed <= 32 or most_pieces < 2 else needed // 2, _MOST_THREADS)
    pieces = needed // threads
    return RowLayout(threads, pieces) if pieces <= most_pieces else RowLayout(256, 0)
