"""A function that reads an iterator, the clock, a file or entropy warns once and runs eagerly."""

import cProfile
import functools
import gc
import itertools
import time

import numpy as np
import pytest

import amp
from tests.compiling.programs import warned
from tests.compiling.stateful import X, program

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.mark.parametrize(
    ("source", "expression"),
    [
        ("it = iter(range(9))", "x * next(it)"),
        ("it = (n for n in range(9))", "sum(x * n for n in itertools.islice(it, 1))"),
        ("take = itertools.count().__next__", "x * take()"),
        ("a = {'train': itertools.cycle(range(9))}", "x * [*zip([0], a['train'])][0][1]"),
        ("lines = io.StringIO('0\\n1\\n2')", "x * int(lines.readline())"),
        ("q = queue.Queue(); [q.put(n) for n in range(3)]", "x * q.get()"),
        ("q = queue.SimpleQueue(); [q.put(n) for n in range(3)]", "x * q.get()"),
    ],
)
def test_a_captured_iterator_or_opaque_object_runs_eagerly(source, expression, recordings):
    f = amp.compile(program(source, expression)["f"])
    results, message = warned(lambda: f(X)[1], 3)
    assert (results, recordings) == ([0, 1, 2], [])
    assert "eagerly, because it uses" in message


def test_so_does_an_iterator_among_the_arguments():
    f = amp.compile(lambda w, it: sum((w * x).sum() for x in itertools.islice(it, 1)))
    batches = iter([np.ones(3), np.zeros(3)])
    results, message = warned(lambda: f(X, batches), 3)
    assert results == [3, 0, 0]
    assert "it uses it, an iterator" in message


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("time.time_ns()", "clock"),
        ("clock()", "clock"),
        ("datetime.datetime.now().isoformat()", "clock"),
        ("os.urandom(8)", "entropy"),
        ("np.random.default_rng().random()", "no seed"),
        ("np.random.RandomState().rand()", "no seed"),
        ("np.random.RandomState(seed).rand()", "no seed"),
        ("random.Random().random()", "no seed"),
    ],
)
def test_the_clock_and_entropy_are_not_frozen(expression, cause, recordings):
    scope = program("seed, clock = None, time.perf_counter", f"x, {expression}")
    f = amp.compile(scope["f"])
    results, message = warned(lambda: f(X)[1], 5)
    assert (len(set(results)), len(recordings)) == (5, 2)
    assert f"{cause} at <string>:2 in f" in message


def test_nor_are_they_under_a_profiler():
    f = amp.compile(lambda x: x[1] * np.random.default_rng().random())
    with cProfile.Profile():
        assert len(set(warned(lambda: f(X), 4)[0])) == 4


def test_whether_a_file_exists_is_asked_at_each_call(tmp_path):
    path = tmp_path / "stop"
    f = amp.compile(lambda x: x[1] * path.exists())
    results, message = warned(lambda: f(X), 3)
    path.touch()
    assert ([*results, f(X)], "it calls stat" in message) == ([0, 0, 0, 1], True)


def test_a_file_is_read_at_each_call_unless_it_is_cached(tmp_path, recordings):
    path, values = tmp_path / "gain", itertools.count(1)
    f = amp.compile(lambda x: x[1] * int(path.read_text()))
    assert warned(lambda: path.write_text(str(next(values))) and f(X), 4)[0] == [1, 2, 3, 4]
    gain = functools.cache(lambda: int(path.read_text()))
    f = amp.compile(lambda x: x[1] * gain())
    assert ([f(X) for _ in range(4)], len(recordings)) == ([4] * 4, 4)


def test_a_collectors_callback_that_reads_the_clock_is_not_the_functions_doing():
    def timed(*_):
        time.perf_counter()

    calls = []
    compiled = amp.compile(lambda x: (calls.append(gc.collect(0)), x * 2)[1])
    gc.callbacks.append(timed)
    try:
        results = [compiled(np.ones(2)).sum() for _ in range(4)]
    finally:
        gc.callbacks.remove(timed)
    assert (results, len(calls)) == ([4] * 4, 1)
