"""The native contexts: one for each number of threads and each pool that has been asked for."""

import contextlib
import functools
import operator
import threading
from collections.abc import Iterator
from typing import NamedTuple

from . import _kiln


class Recorded(NamedTuple):
    problem: _kiln.TuningProblem
    context: _kiln.Context


_lock = threading.Lock()
_all: list[_kiln.Context] = []
_recording = False


@functools.cache
def context(threads: int | None, gomp_parallel: int = 0) -> _kiln.Context:
    if threads is not None and operator.index(threads) < 1:
        raise ValueError(f"threads is {threads}. Use at least 1, or None for the default.")
    made = _kiln.Context(threads or 0, gomp_parallel)
    with _lock:
        _all.append(made)
        if _recording:
            _kiln.start_recording(made)
    return made


@contextlib.contextmanager
def record() -> Iterator[list[Recorded]]:
    """Notes the distinct problems that any thread runs. The list fills when the block ends."""
    global _recording
    with _lock:
        if _recording:
            raise RuntimeError("Kiln is recording already.")
        _recording = True
        for each in _all:
            _kiln.start_recording(each)
    problems: list[Recorded] = []
    try:
        yield problems
    finally:
        with _lock:
            _recording = False
            for each in _all:
                problems += [Recorded(problem, each) for problem in _kiln.stop_recording(each)]
