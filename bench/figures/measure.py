"""Times Kiln beside other libraries, in each setting, and prints the manual's tables.

Other options, such as --filter REGEX and --rounds N, go to build/kiln_bench, whose --help tells
them. Without --filter, every suite runs, and so do the peers that only Python reaches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import page
import runs
from plot import plot
from tables import summary, tables

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"


def default_isas() -> list[str]:
    flags = Path("/proc/cpuinfo").read_text().split()
    return ["avx2", "native"] if {"avx512f", "avx_vnni"} & set(flags) else ["native"]


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("./dev bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--isa", nargs="+", default=default_isas(), help="native, or a cap (default: %(default)s)")
    threads = [1, 2][: len(os.sched_getaffinity(0))]
    add("--threads", nargs="+", type=int, default=threads, help="default: %(default)s")
    add("--save", type=Path, metavar="DIRECTORY", help="add to the runs there, and report on all")
    add("--no-run", action="store_true", help="only report on the runs saved already")
    add("--write-docs", action="store_true", help="put the tables and the plot into docs/")
    add("--cpu", metavar="NAME", default="", help='the title of its page there, such as "Zen 5"')
    arguments, others = parser.parse_known_args()
    if arguments.no_run and not arguments.save:
        parser.error("--no-run needs --save")
    if arguments.write_docs and not page.stem_of(arguments.cpu):
        parser.error('--write-docs needs --cpu, such as --cpu "Zen 5"')
    return arguments, others


def run(isa: str, threads: int, options: list[str], directory: Path) -> bool:
    """Whether every case passed. A run that is refused or cut short ends the others too."""
    path = directory / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{isa}-{threads}.json"
    command = [str(BUILD / "kiln_bench"), f"--threads={threads}", f"--json={path}", *options]
    if isa != "native":
        command.append(f"--isa={isa}")
    start = time.monotonic()
    passed = subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0
    if not passed and not path.exists():
        raise SystemExit(f"kiln_bench saved no run. Any earlier ones are in {directory}.")
    print(f"{isa}, {threads} thread(s): {time.monotonic() - start:.0f} s\n", file=sys.stderr)
    return passed


def table_of(script: str, *arguments: object) -> str:
    """What a script prints that needs PyTorch."""
    command = [f"{ROOT}/.deps/torch/bin/python", "-B", f"{ROOT}/bench/figures/{script}"]
    command += map(str, arguments)
    paths = f"{BUILD / 'python'}:{ROOT / '.deps/peers/tract'}"
    # Such a variable would hold PyTorch's BLAS to another CPU's kernels.
    inherited = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    return subprocess.check_output(command, env=inherited | {"PYTHONPATH": paths}, text=True)


def main() -> int:
    arguments, options = parse_arguments()
    directory = arguments.save or Path(tempfile.mkdtemp(prefix="bench-", dir=BUILD))
    directory.mkdir(parents=True, exist_ok=True)
    passed = True
    for isa in [] if arguments.no_run else arguments.isa:
        for threads in arguments.threads:
            passed &= run(isa, threads, options, directory)

    if not arguments.no_run and not any(option.startswith("--filter") for option in options):
        (directory / "python-peers.md").write_text(table_of("python_peers.py"))
        (directory / "attention.md").write_text(table_of("attention.py", *arguments.threads))

    settings = runs.load(sorted(directory.glob("*.json")))
    if not settings:
        raise SystemExit(f"There is no run in {directory}.")
    made = tables(settings) | {path.stem: path.read_text() for path in directory.glob("*.md")}
    for name, table in ({"summary": summary(settings)} | made).items():
        print(f"### {name}\n\n{table}")
    for each in settings:
        if busy := [name for name, result in each.results.items() if result.outcome["disturbed"]]:
            # Google Benchmark puts its settings after each name.
            again = f"--filter '^({'|'.join(busy)})/'" if len(busy) <= 20 else f"{len(busy)} cases"
            print(f"Other programs disturbed {each.title}. Repeat: {again}", file=sys.stderr)
    if arguments.write_docs:
        picture = plot(settings[0], arguments.cpu)
        page.write(arguments.cpu, summary(settings), made, picture)
    print(f"The runs are saved in {directory}.", file=sys.stderr)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
