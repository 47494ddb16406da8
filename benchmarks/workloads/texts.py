"""English text for audits, from Python's own help."""

import re
from pydoc_data.topics import topics

import numpy as np


def sentences(count: int, part: int) -> list[str]:
    """Return `count` different sentences of 60 to 200 letters. No two parts share one."""
    words = " ".join(" ".join(topics.values()).split())
    found = sorted({x for x in re.split(r"(?<=\.) ", words) if 60 < len(x) < 200})
    order = np.random.default_rng(0).permutation(len(found))
    return [found[i] for i in order[part::4][:count]]
