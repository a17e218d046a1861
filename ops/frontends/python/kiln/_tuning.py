"""Searching for faster ways to run given problems."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from . import _arguments, _kiln
from ._arguments import Path, complaint
from ._contexts import TuningProblem, context


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """What `tune` found for one problem."""

    problem: str
    candidates: int  # That were timed. Zero if there are none, or the time allowed none.
    default_seconds: float  # Equal to the next, unless a candidate won beyond the noise.
    tuned_seconds: float
    choice: str


def tune(
    problems: Iterable[TuningProblem | tuple[int, int, int, str]],
    *,
    seconds: float = 10,
    cold: bool = False,
    file: Path | None = None,
    threads: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> list[TuneResult]:
    """Searches for faster ways to run the problems, and uses them from now on. No result changes.

    A problem comes from `record`, and keeps the threads of its call. Or it is (M, N, K, type), for
    matmul on packed weights with these `threads`. `seconds` is for all of them together. `cold`
    says that the weights come from DRAM in real use. The results are merged into `file`, which
    KILN_TUNING loads. `progress` is called often, with a fraction from 0 to 1, and an exception
    from it ends the search. The results are in the order of the problems.
    """
    seconds = _arguments.positive_number("seconds", seconds)
    cold = _arguments.flag("cold", cold)
    path = b"" if file is None else _arguments.path("file", file)
    if progress is not None and not callable(progress):
        raise TypeError(complaint("progress", progress, "callable, or None"))
    layer_context = context(threads)

    by_context: dict[_kiln.Context, dict[int, _kiln.TuningProblem]] = {}
    for index, given in enumerate(_arguments.iterator("problems", problems, "problems")):
        if not isinstance(given, TuningProblem):
            given = TuningProblem(_layer_problem(f"problems[{index}]", given), layer_context)
        by_context.setdefault(given._context, {})[index] = given._problem

    total = sum(map(len, by_context.values()))
    results: dict[int, TuneResult] = {}
    for each, some in by_context.items():

        def report(done: float, first: int = len(results), count: int = len(some)) -> None:
            if progress is not None:
                progress((first + done * count) / total)

        rows = _kiln.tune(each, [*some.values()], seconds * len(some) / total, cold, path, report)
        results |= {index: TuneResult(*row) for index, row in zip(some, rows, strict=True)}
    return [results[index] for index in range(total)]


def _layer_problem(name: str, given: Any) -> _kiln.TuningProblem:
    if not isinstance(given, tuple | list) or len(given) != 4:
        raise TypeError(complaint(name, given, "(M, N, K, type), or come from kiln.record"))
    m, n, k = (_arguments.extent(f"{axis} of {name}", given[i]) for i, axis in enumerate("MNK"))
    return _kiln.layer_problem(m, n, k, _arguments.weight_type(f"The type of {name}", given[3]))
