"""Times llama.cpp's own programs with and without the plug-in, in alternating processes.

A round runs stock with flash attention, Kiln with llama.cpp's default setting, and stock without
flash attention. Each side's figure is its best.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import page
import random_model
import smollm2
from architecture import Shape
from installation import LLAMA, MODELS, ROOT, environment
from tables import markdown

SHAPES = {
    "1b": Shape(16, 2048, 8192, heads=32, kv_heads=8, vocabulary=128_256),
    "8b": Shape(32, 4096, 14336, heads=32, kv_heads=8, vocabulary=128_256, tied=False),
    "moe": Shape(
        24, 1024, 512, heads=16, kv_heads=8, vocabulary=49_155, experts=32, experts_used=8
    ),
}
TITLES = {"1b": "1B", "8b": "8B", "moe": "Experts", "smollm2": "SmolLM2-135M"}
DEFAULT_MODELS = ["1b:Q4_0", "1b:Q4_K_M", "1b:Q8_0", "moe:Q4_K_M", "smollm2:Q4_0"]
TESTS = {"prefill": "Prefill", "decode": "Decoding", "batch": "8 sequences"}
PREFILL_TOKENS = 512
SEQUENCES = 8


@dataclasses.dataclass
class Contender:
    with_kiln: bool
    flash_attention: str
    speeds: dict[tuple[str, int], float] = dataclasses.field(default_factory=dict)
    peak_bytes: int = 0
    # Of each round: the bytes a second that decoding read, over what memory gave just afterwards.
    bandwidth_shares: list[float] = dataclasses.field(default_factory=list)

    def record(self, test: str, depth: int, tokens_a_second: float) -> None:
        self.speeds[test, depth] = max(self.speeds.get((test, depth), 0), tokens_a_second)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev bench --llama", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--models",
        nargs="+",
        default=DEFAULT_MODELS,
        metavar="MODEL",
        help=f"a GGUF file, or one of {', '.join(TITLES)} and a file type (default: %(default)s)",
    )
    every_test = [*TESTS, "load"]
    add("--tests", nargs="+", choices=every_test, default=every_test)
    threads = [1, 2][: len(os.sched_getaffinity(0))]
    add("--threads", nargs="+", type=int, default=threads, help="default: %(default)s")
    add("--depths", nargs="+", type=int, default=[0], help="tokens already in the context")
    add("--layers", type=int, help="cut the random models to this many layers")
    add("--rounds", type=int, default=2, help="default: %(default)s")
    add("--write-docs", action="store_true", help="put the tables into the manual")
    arguments = parser.parse_args()
    if min(*arguments.threads, arguments.rounds, arguments.layers or 1) < 1:
        parser.error("threads, rounds and layers start at 1")
    return arguments


def find_model(name: str, layers: int | None) -> tuple[str, Path]:
    """Its title and its file, which is made unless it is there."""
    if Path(name).is_file():
        return Path(name).stem.replace("|", r"\|"), Path(name)
    family, _, file_type = name.partition(":")
    if family not in TITLES or not file_type:
        raise SystemExit(f"{name} is neither a file nor a model such as 1b:Q4_0. See --help.")
    title = f"{TITLES[family]} {file_type.upper()}"
    if family == "smollm2":
        return title, smollm2.model(file_type)
    shape = dataclasses.replace(SHAPES[family], layers=layers or SHAPES[family].layers)
    path = MODELS / f"{family}-{shape.layers}-layers-{file_type.lower()}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        random_model.write(path, shape, random_model.types_of(shape, file_type))
    return f"{title}, {layers} layers" if layers else title, path


def run(program: str, options: str, model: Path, contender: Contender) -> tuple[list[Any], int]:
    """The program's records, and its peak resident bytes."""
    command = [str(LLAMA / "bin" / program), "-m", str(model), "-v", *options.split()]
    command += ["-fa", contender.flash_attention]
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=out, stderr=log, env=environment(contender.with_kiln)
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        log.seek(0)
        records = [json.loads(line[line.index("{") :]) for line in out if '{"' in line]
        messages = log.read().decode(errors="replace")
    if process.returncode != 0 or not records:
        raise SystemExit(f"{messages[-2000:]}\nThis failed: {' '.join(command)}")
    if ("kiln: took" in messages) != contender.with_kiln:
        said = [line for line in messages.splitlines() if "kiln: " in line]
        raise SystemExit(f"Kiln should run in just one contender. Here the log says: {said}")
    return records, usage.ru_maxrss * 1024


def dram_bandwidth(threads: int) -> float:
    """In bytes a second, as `kiln bench` measures it."""
    with tempfile.NamedTemporaryFile(suffix=".json") as saved:
        command = [str(ROOT / "build/kiln"), "bench", "8x8x8", "--rounds=1", f"--threads={threads}"]
        subprocess.run([*command, "--json", saved.name], check=True, capture_output=True)
        return float(json.loads(Path(saved.name).read_text())["limits"]["dram_bytes_per_second"])


def time_once(
    contender: Contender, model: Path, threads: int, arguments: argparse.Namespace
) -> None:
    # About half a second of decoding, if memory gives 40 GB/s.
    tokens = max(32, min(128, int(20e9 / model.stat().st_size)))
    prefill = PREFILL_TOKENS if "prefill" in arguments.tests else 0
    decode = tokens if "decode" in arguments.tests else 0
    if prefill or decode:
        depths = ",".join(map(str, arguments.depths))
        options = f"-t {threads} -p {prefill} -n {decode} -d {depths} -r 1 --no-warmup -o jsonl"
        records, peak_bytes = run("llama-bench", options, model, contender)
        contender.peak_bytes = max(contender.peak_bytes, peak_bytes)
        for each in records:
            contender.record(
                "decode" if each["n_gen"] else "prefill", each["n_depth"], each["avg_ts"]
            )
            # A dense model with a tied head reads all its weights for each token.
            dense = model.name.startswith(("1b-", "smollm2-"))
            if contender.with_kiln and dense and each["n_gen"] and not each["n_depth"]:
                rate = each["avg_ts"] * each["model_size"]
                contender.bandwidth_shares.append(rate / dram_bandwidth(threads))
    for depth in arguments.depths if "batch" in arguments.tests else []:
        # One prompt is copied to every sequence, which spares the time of the other seven.
        prompt, steps = max(depth, 1), tokens // 2
        options = f"-t {threads} -tb {threads} -c {SEQUENCES * (prompt + steps + 256)} -pps"
        options += f" -npp {prompt} -ntg {steps} -npl {SEQUENCES} --output-format jsonl"
        records, _ = run("llama-batched-bench", options, model, contender)
        contender.record("batch", depth, records[0]["speed_tg"])


def contest(model: Path, threads: int, arguments: argparse.Namespace) -> list[Contender]:
    """Stock with flash attention, stock without, and Kiln."""
    on, off, kiln = Contender(False, "on"), Contender(False, "off"), Contender(True, "auto")
    for contender in [on, kiln, off] * arguments.rounds:
        time_once(contender, model, threads, arguments)
    return [on, off, kiln]


def time_loading(model: Path, rounds: int) -> list[tuple[float, int]]:
    """Stock's and Kiln's seconds and peak bytes, for a process that decodes one token."""
    results = defaultdict(list)
    # A virtual machine gives idle memory back to its host, and is then slow to touch it. A process
    # that follows one like itself finds that memory still there.
    for with_kiln in [False, False, True, True] * rounds:
        start = time.monotonic()
        options = "-t 1 -p 0 -n 1 -r 1 --no-warmup -o jsonl"
        records, peak_bytes = run("llama-bench", options, model, Contender(with_kiln, "on"))
        results[with_kiln].append(
            (time.monotonic() - start - records[0]["avg_ns"] / 1e9, peak_bytes)
        )
    return [min(results[False]), min(results[True])]


def change(stock: float, kiln: float, digits: int) -> str:
    return f"{stock:.{digits}f} → {kiln:.{digits}f} ({kiln / stock:.2f}x)"


def main() -> None:
    arguments = parse_arguments()
    # A child's peak memory starts at its parent's, which making a model here would raise.
    with ProcessPoolExecutor(1) as maker:
        find = functools.partial(find_model, layers=arguments.layers)
        models = list(maker.map(find, arguments.models))
    tests = [test for test in TESTS if test in arguments.tests]
    speed = [["Model", "Threads", "Depth", *(TESTS[test] for test in tests)]]
    loading = [["Model", "Loading, seconds", "Peak memory, MiB"]]
    for title, model in models:
        peaks = [0, 0]
        for threads in arguments.threads if tests else []:
            on, off, kiln = contest(model, threads, arguments)
            peaks = [on.peak_bytes, kiln.peak_bytes]
            for depth in arguments.depths:
                cases = [(test, depth) for test in tests]
                cells = [change(max(on.speeds[c], off.speeds[c]), kiln.speeds[c], 1) for c in cases]
                if "decode" in tests and depth == 0 and kiln.bandwidth_shares:
                    share = statistics.median(kiln.bandwidth_shares)
                    cells[tests.index("decode")] += f", {share:.0%} of DRAM"
                speed.append([title, str(threads), str(depth), *cells])
                print(*speed[-1], sep=" | ", file=sys.stderr)
        if "load" in arguments.tests:
            seconds, load_peaks = zip(*time_loading(model, arguments.rounds), strict=True)
            stock_mib, kiln_mib = (
                max(pair) / 2**20 for pair in zip(peaks, load_peaks, strict=True)
            )
            loading.append(
                [title, change(seconds[0], seconds[1], 2), change(stock_mib, kiln_mib, 0)]
            )

    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    machine = cpu[0].partition(": ")[2] if cpu else os.uname().machine
    if cap := os.environ.get("KILN_ISA"):
        machine += f", with only Kiln capped at {cap}"
    tables = {}
    if len(speed) > 1:
        name = "llama-speed" if arguments.depths == [0] else "llama-depths"
        tables[name] = (
            f"Tokens a second, stock → Kiln, on {machine}:\n\n{markdown(speed[0], speed[1:])}"
        )
    if len(loading) > 1:
        tables["llama-loading"] = markdown(loading[0], loading[1:])
    print(*tables.values(), sep="\n")
    if arguments.write_docs:
        manual = ROOT / "docs/frontends/llama-cpp.md"
        page.write_atomically(manual, page.filled(manual.read_text(), tables))


if __name__ == "__main__":
    main()
