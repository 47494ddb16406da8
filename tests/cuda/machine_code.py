"""What NVRTC makes of a kernel, for each architecture. It needs no GPU."""

import functools
import re
import subprocess
import tempfile

from cuda.pathfinder import find_nvidia_binary_utility

from amp.backends.cuda import compiler

ARCHITECTURES = (75, 80, 90, 100)


@functools.cache
def _built(name, source, architecture):
    return compiler.build(name, source, architecture, "--ptxas-options=-v", "--no-cache")


def disassembly(name, source, architecture):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(_built(name, source, architecture)[0])
        file.flush()
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", file.name]
        return subprocess.check_output(command, text=True)


def check_machine_code(name, source, *, streams=False, architectures=ARCHITECTURES):
    """It compiles with no warning and no spill; if it `streams`, with 128-bit loads too."""
    for architecture in architectures:
        log, where = _built(name, source, architecture)[1], f"{name} on sm_{architecture}"
        assert "warning" not in log, f"{where}: {log}"
        spills = re.findall(r"(\d+) bytes spill", log)
        assert set(spills) == {"0"}, f"{where} spills registers: {log}"
        if streams:
            code = disassembly(name, source, architecture)
            assert re.search(r"\bLDG\S*\.128", code), f"{where} has no 128-bit load"
