"""The tables that ./dev bench makes of saved runs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from program import ProgramTest

ROOT = Path(__file__).parents[2]


def race(name: str, ratio: float, share: float) -> dict[str, Any]:
    def standing(contender: str, times: float) -> dict[str, Any]:
        quartiles = dict.fromkeys(("low", "median", "high"), times)
        return {"name": contender, "seconds": quartiles, "ratio": quartiles}

    outcome = {
        **{"fastest": [standing("kiln", 1), standing("ggml", ratio)], "figures": {}},
        **{"rival": standing("ggml", ratio), "operations": 5e10, "bytes": 1},
        **{"share_of_limit": share, "bound_by_memory": False, "disturbed": False},
    }
    return {"name": name, "outcome": outcome}


class FiguresTest(ProgramTest):
    def tables(self, *runs: list[dict[str, Any]], cpu: str = "") -> str:
        limits = {"operations_per_second": [["f32", 1e11]], "dram_bytes_per_second": 2e10}
        conditions = {"cpu": "Made Up", "isa": "avx2", "threads": 1, "notes": {}, "limits": limits}
        for index, results in enumerate(runs):
            self.write(f"{index}.json", json.dumps({**conditions, "results": results}).encode())
        # A copy, so that it writes to a copy of the manual.
        for folder in ("bench/figures", "docs/performance"):
            if not (self.dir / folder).exists():
                shutil.copytree(ROOT / folder, self.dir / folder)
        script = self.dir / "bench/figures/measure.py"
        command = [sys.executable, "-B", str(script), "--no-run", f"--save={self.dir}"]
        command += ["--write-docs", f"--cpu={cpu}"] if cpu else []
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def test_the_summary_has_the_mean_and_the_worst_of_each_class(self) -> None:
        rows = {"1x1x1": 1.2, "4x1x1": 8, "16x1x1": 2}
        text = self.tables([race(f"iq4_xs/{shape}", ratio, 0.5) for shape, ratio in rows.items()])
        self.assertIn("| `iq4_xs`, M = 1 | ggml | 1.20x (1.20x) |", text)
        self.assertIn("| `iq4_xs`, M = 4 to 512 | ggml | 4.00x (2.00x) |", text)

    def test_each_cpu_keeps_its_own_figures(self) -> None:
        types = ("q4_0", "q4_k", "q6_k", "q8_0")
        for cpu, ratio in (("One 1", 3), ("Other 2", 4), ("One 1", 5)):
            self.tables([race(f"{name}/4x4096x4096", ratio, 0.5) for name in types], cpu=cpu)
        folder = self.dir / "docs/performance"
        front = (folder / "README.md").read_text()
        for cpu, stem, ratio in (("One 1", "one-1", 5), ("Other 2", "other-2", 4)):
            self.assertIn(
                f"| ggml | {ratio}.00x (50.0, 50%) |", (folder / f"{stem}.md").read_text()
            )
            self.assertIn(cpu, (folder / f"{stem}.svg").read_text())
            self.assertEqual(front.count(f"### {cpu}\n"), 1)
            self.assertIn(f"| ggml | {ratio}.00x", front.split(f"### {cpu}\n")[1].split("###")[0])
        self.assertNotIn("| 3.00x (3.00x) |", front)

    def test_a_later_run_replaces_only_the_cases_that_it_has(self) -> None:
        first = [race("q4_0/4x1x1", 3, 0.5), race("q4_0/16x1x1", 4, 0.5)]
        text = self.tables(first, [race("q4_0/4x1x1", 5, 0.25)])
        cells = re.findall(r"(?m)^\| `q4_0/.*\| (.*) \|$", text)
        self.assertEqual(cells, ["5.00x (50.0, 25%)", "4.00x (50.0, 50%)"])

    def test_a_limit_that_is_unknown_leaves_its_column_empty(self) -> None:
        text = self.tables([race("q4_0/4x1x1", 3, 0.5)])
        self.assertIn("| avx2, 1 thread | 100 |  |  | 20.0 |", text)
