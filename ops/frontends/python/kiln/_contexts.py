"""The native contexts: one for each number of threads and each pool that has been asked for."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from . import _arguments, _kiln

_MOST_THREADS = 4096

_lock = threading.Lock()
_contexts: dict[tuple[int, int], _kiln.Context] = {}
_recording = False


def _locked() -> contextlib.AbstractContextManager[object]:
    # At shutdown no other thread runs again, and a daemon may have been stopped holding the lock.
    return contextlib.nullcontext() if sys.is_finalizing() else _lock


def context(threads: int | None, gomp_parallel: int = 0) -> _kiln.Context:
    if threads is None:
        key = (0, gomp_parallel)
    else:
        key = (_arguments.integer("threads", threads, 1, _MOST_THREADS, ", or None"), gomp_parallel)
    return _contexts.get(key) or _create(key)


def _create(key: tuple[int, int]) -> _kiln.Context:
    with _locked():
        if key not in _contexts:
            _contexts[key] = _kiln.Context(*key)
            if _recording:
                _kiln.start_recording(_contexts[key])
        return _contexts[key]


def info() -> dict[str, Any]:
    """Describes the machine, and the calls that leave `threads` at its default.

    The keys are version, cpu, isa, isa_reason, cores, threads, kernels and code_bytes.
    """
    return context(None).info()


class TuningProblem:
    """The types, extents and strides of a call, and its threads. It comes from `record`."""

    def __init__(self, problem: _kiln.TuningProblem, context: _kiln.Context) -> None:
        self._problem = problem
        self._context = context

    def __repr__(self) -> str:
        return f"<kiln.TuningProblem {self._problem!r}>"


@contextlib.contextmanager
def record() -> Iterator[list[TuningProblem]]:
    """Notes the distinct problems that any thread runs. The list fills when the block ends.

    Starting a second recording meanwhile raises RuntimeError.
    """
    global _recording
    with _locked():
        if _recording:
            raise RuntimeError("Kiln is recording already.")
        _recording = True
        for each in _contexts.values():
            _kiln.start_recording(each)
    problems: list[TuningProblem] = []
    try:
        yield problems
    finally:
        with _locked():
            _recording = False
            for each in _contexts.values():
                problems += [TuningProblem(problem, each) for problem in _kiln.stop_recording(each)]
