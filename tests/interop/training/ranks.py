"""Run a function on two ranks of `torch.distributed`.

python -m tests.interop.training.ranks MODULE:FUNCTION RANK FOLDER
"""

import datetime
import os
import pkgutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch

ROOT = Path(__file__).parents[3]


def on_two_ranks(function, folder):
    """Return what `function(rank, folder)` gives on each of two ranks."""
    file = Path(function.__code__.co_filename).relative_to(ROOT)
    name = f"{'.'.join(file.with_suffix('').parts)}:{function.__name__}"
    command = [sys.executable, "-m", "tests.interop.training.ranks", name]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([*command, rank, folder], env=env, cwd=ROOT) for rank in "01"]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


if __name__ == "__main__":
    function = pkgutil.resolve_name(sys.argv[1])
    rank, folder = int(sys.argv[2]), Path(sys.argv[3])
    warnings.simplefilter("error", RuntimeWarning)
    store, timeout = f"file://{folder}/store", datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    torch.save(function(rank, folder), folder / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
