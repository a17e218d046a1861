"""Times stock ONNX Runtime, with all its optimisations, with Kiln and without.

The two take turns, each in a process of its own. A figure is the median of the rounds' ratios.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import page
from numpy.typing import NDArray
from tables import markdown
from workloads import ROOT, WORKLOADS, Feeds, Workload, own_model

import kiln.onnxruntime

SECONDS_A_CASE = 0.4
# Of the output's norm. Rounding activations to 8 bits comes to a few hundredths.
MOST_ERROR = 0.1
AVX2_ONLY = {"KILN_BENCH_MASK_CPUID": "1", "LD_PRELOAD": str(ROOT / "build/libkiln_cpuid_mask.so")}

Timings = dict[str, tuple[float, NDArray[Any]]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "./dev bench --onnxruntime", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    models = f"an ONNX file, or one of {', '.join(WORKLOADS)} (default: all of those)"
    add("--models", nargs="+", default=list(WORKLOADS), metavar="MODEL", help=models)
    add("--extents", nargs="+", default=[], metavar="NAME=N", help="a file's free extents (else 1)")
    add("--fast-math", action="store_true", help="for a file")
    threads = [1, 2][: len(os.sched_getaffinity(0))]
    add("--threads", nargs="+", type=int, default=threads, help="default: %(default)s")
    isas = "avx2 hides everything later from both sides (default: native)"
    add("--isa", nargs="+", choices=["native", "avx2"], default=["native"], help=isas)
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--write-docs", action="store_true", help="put the table into the manual")
    arguments = parser.parse_args()
    if min(*arguments.threads, arguments.rounds) < 1:
        parser.error("threads and rounds start at 1")
    for name in arguments.models:
        if name not in WORKLOADS and not Path(name).is_file():
            parser.error(f"{name} is neither a file nor one of {', '.join(WORKLOADS)}")
    pairs = [extent.rpartition("=") for extent in arguments.extents]
    if not all(name and size.isdecimal() for name, _, size in pairs):
        parser.error("an extent is written as in batch_size=8")
    arguments.extents = {name: int(size) for name, _, size in pairs}
    return arguments


def find_workload(name: str, arguments: argparse.Namespace) -> Workload:
    return WORKLOADS.get(name) or own_model(Path(name), arguments.extents, arguments.fast_math)


def runner(session: Any, feeds: Feeds, shares_cache: bool) -> Callable[[], Any]:
    """Gives the first output."""
    if not shares_cache:
        return lambda: session.run(None, feeds)[0]
    binding = session.io_binding()
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in feeds.values()]
    for name, value in zip(feeds, values, strict=True):
        binding.bind_ortvalue_input(name, value)
    first, *cache = session.get_outputs()
    binding.bind_output(first.name)
    for output, value in zip(cache, values[-len(cache) :], strict=True):
        binding.bind_ortvalue_output(output.name, value)

    def run() -> Any:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run


def time_cases(
    workload: Callable[[], Workload], file: Path, threads: int, with_kiln: bool
) -> Timings:
    """Each case's median seconds, and its first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if with_kiln:
        kiln.onnxruntime.add_to(options, fast_math=workload().fast_math)
    session = onnxruntime.InferenceSession(file, options, enable_fallback=False)
    timings = {}
    for case, feeds in workload().cases().items():
        run = runner(session, feeds, workload().shares_cache)
        # ONNX Runtime plans its memory in a shape's first run, and allocates that in the second.
        run()
        seconds: list[float] = []
        while sum(seconds) < SECONDS_A_CASE or len(seconds) < 3:
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        timings[case] = statistics.median(seconds), run()
    return timings


def isa_in_use() -> str:
    return str(kiln.info()["isa"])


def in_new_process(isa: str, function: Callable[..., Any], *arguments: Any) -> Any:
    before = os.environ.copy()
    os.environ.update(AVX2_ONLY if isa == "avx2" else {})
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()
    finally:
        os.environ.clear()
        os.environ.update(before)


def contest(
    workload: Callable[[], Workload], isa: str, threads: int, rounds: int
) -> dict[str, str]:
    """Each case's cell."""
    file = workload().file()
    seconds: dict[str, list[tuple[float, float]]] = {}
    for _ in range(rounds):
        stock, ours = (
            in_new_process(isa, time_cases, workload, file, threads, with_kiln)
            for with_kiln in (False, True)
        )
        for case, (stock_seconds, expected) in stock.items():
            kiln_seconds, actual = ours[case]
            error = np.linalg.norm(actual.astype(float) - expected.astype(float))
            if not error <= MOST_ERROR * np.linalg.norm(expected.astype(float)):
                raise SystemExit(f"{workload().title}, {case}: the outputs disagree.")
            seconds.setdefault(case, []).append((stock_seconds, kiln_seconds))
    cells = {}
    for case, pairs in seconds.items():
        ratio = statistics.median(before / after for before, after in pairs)
        cells[case] = f"{ratio:.2f}x ({1e3 * statistics.median(after for _, after in pairs):.1f})"
    return cells


def main() -> None:
    arguments = parse_arguments()
    if "KILN_ISA" in os.environ:
        raise SystemExit("KILN_ISA would cap only Kiln. Unset it, and use --isa.")
    isas = {isa: in_new_process(isa, isa_in_use) for isa in arguments.isa}
    if isas.get("avx2", "avx2") != "avx2":
        raise SystemExit("This system cannot hide the CPU's features from a process.")
    columns = [(isa, threads) for isa in isas for threads in arguments.threads]
    rows = [["Model", "Input", *(f"`{isas[i]}`, {t} thread{'s' * (t > 1)}" for i, t in columns)]]
    for name in arguments.models:
        workload = functools.partial(find_workload, name, arguments)
        cells = [contest(workload, isa, threads, arguments.rounds) for isa, threads in columns]
        for case in cells[0]:
            rows.append([workload().title, case, *(column[case] for column in cells)])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    table = (
        f"Kiln's speed over stock {onnxruntime.__version__}'s, and its milliseconds, on "
        f"{kiln.info()['cpu']}:\n\n{markdown(rows[0], rows[1:])}"
    )
    print(table)
    if arguments.write_docs:
        manual = ROOT / "docs/frontends/onnxruntime.md"
        page.write_atomically(manual, page.filled(manual.read_text(), {"onnxruntime-speed": table}))


if __name__ == "__main__":
    main()
