"""Ops that choose positions. A rounding error can change what they choose."""

import numpy as np

from amp.primitives.declaration import declare

argmax = declare("argmax", np.argmax, discrete=True)
argmin = declare("argmin", np.argmin, discrete=True)
argsort = declare("argsort", np.argsort, discrete=True)
argpartition = declare("argpartition", np.argpartition, discrete=True)
