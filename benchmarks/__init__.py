"""Speed beside a peer, measured in one run. Start each as `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

# The examples are scripts that import each other by their bare names.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
