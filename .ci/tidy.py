"""Runs clang-tidy on source files, joining those of one target into batches.

Most of clang-tidy's time goes on the standard, Abseil and GoogleTest headers, which a batch visits
once. The files are pasted together rather than included, since some checks see only the main file.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Batch:
    flags: tuple[str, ...]
    files: Sequence[Path]


def tidy(batch: Batch) -> tuple[bool, str]:
    """Returns whether the batch passed, and the findings, each at its own file and line."""
    sources = {file: file.read_text().splitlines() for file in batch.files}
    origins = [f"{file}:{i + 1}" for file, lines in sources.items() for i in range(len(lines))]
    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        joined.writelines(f"{line}\n" for lines in sources.values() for line in lines)
        joined.flush()
        command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT}/.clang-tidy"]
        result = subprocess.run(
            [
                *command,
                joined.name,
                "--",
                *batch.flags,
                "-ferror-limit=0",
                "-Wno-unknown-warning-option",
            ],
            capture_output=True,
            text=True,
            check=False,
        )
    # Otherwise the standard error only counts the warnings in system headers.
    text = result.stdout or (result.stderr if result.returncode else "")
    place = re.escape(joined.name) + r":(\d+)"
    return result.returncode == 0, re.sub(place, lambda match: origins[int(match[1]) - 1], text)


def check(batch: Batch) -> bool:
    passed, findings = tidy(batch)
    # Private names may clash in a target that the build does not compile by folder.
    if "[clang-diagnostic-error]" in findings and len(batch.files) > 1:
        middle = len(batch.files) // 2
        halves = (batch.files[:middle], batch.files[middle:])
        return all([check(Batch(batch.flags, files)) for files in halves])
    print(findings, end="", flush=True)
    return passed


def batches_of(files: set[Path], build: Path) -> list[Batch]:
    """Groups the files by target, flags and top-level folder. The largest groups come first."""
    groups: dict[tuple[tuple[str, ...], str, str], list[Path]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"]).resolve()) not in files:
            continue
        files = files - {file}
        _compiler, *flags, _o, output, _c, _source = shlex.split(entry["command"])
        # As in CMakeLists.txt, a back end's private names clash with the other's.
        folder = "arm" if file.parent.name == "arm" else file.relative_to(ROOT).parts[0]
        key = (tuple(flags), output.partition(".dir/")[0], folder)
        groups.setdefault(key, []).append(file)
    if files:
        raise SystemExit(f"no target compiles {min(files)}")
    batches = [Batch(flags, members) for (flags, *_), members in groups.items()]
    return sorted(batches, key=lambda batch: -sum(file.stat().st_size for file in batch.files))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="*")
    args = parser.parse_args()
    batches = batches_of({file.resolve() for file in args.files}, args.build)
    with ThreadPoolExecutor(args.jobs) as pool:
        return 0 if all(list(pool.map(check, batches))) else 1


if __name__ == "__main__":
    sys.exit(main())
