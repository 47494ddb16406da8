"""Build small modules whose function reads state of its own."""

import textwrap

import numpy as np

import amp

X = np.arange(3, dtype=np.float32)


def program(source, expression):
    """Return the globals of a module that has `source`, and a function `f` of `x`."""
    scope = {"__name__": "program", "X": X, "amp": amp, "np": np}
    exec("import array, collections, contextvars, dataclasses, datetime, enum, io", scope)
    exec("import itertools, logging, os, queue, random, time, types", scope)
    exec(
        "import functools, operator, scipy.interpolate, scipy.sparse, scipy.stats, threading", scope
    )
    exec(f"{textwrap.dedent(source)}\ndef f(x): return {expression}", scope)
    return scope
