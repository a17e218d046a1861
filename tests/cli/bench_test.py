"""kiln bench, report and compare. Speeds are only held against each other, never against a bar."""

import json
import re
import xml.etree.ElementTree as ElementTree
from typing import Any

from program import ProgramTest

TYPES = "f32,u8s8,s8s8,u8u8,s8u8,f32s8,f16,bf16,q4_0,q8_0,q4_k,q6_k,nbits4,nbits8"


def result(name: str, seconds: float, spread: float = 0, **changes: Any) -> dict[str, Any]:
    times = {"low": seconds * (1 - spread), "median": seconds, "high": seconds * (1 + spread)}
    kiln = {"name": "kiln", "implementation": "", "apart": False, "seconds": times, "ratio": times}
    outcome = {
        **{"fastest": [kiln], "rival": None, "operations": 2e6, "bytes": 1e4, "arithmetic": "f32"},
        **{"cold": False, "share_of_limit": 0.5, "bound_by_memory": False, "disturbed": False},
        **{"rounds": 11, "figures": {}, **changes},
    }
    return {"name": name, "outcome": outcome, "series": name, "rows": 4}


class BenchTest(ProgramTest):
    def cases(self, *arguments: str) -> list[str]:
        return self.succeed("bench", "--list", *arguments).stdout.splitlines()

    def measure(self, *arguments: str) -> dict[str, Any]:
        self.table = self.succeed("bench", "--rounds=2", "--json=run.json", *arguments).stdout
        self.saved = json.loads((self.dir / "run.json").read_text())
        return {one["name"]: one["outcome"] for one in self.saved["results"]}

    def save_run(self, name: str, *results: dict[str, Any], isa: str = "avx2") -> str:
        limits = {"operations_per_second": [["f32", 1e11]], "dram_bytes_per_second": 2e10}
        run = {"format": "kiln-bench-1", "cpu": "Made Up", "isa": isa, "threads": 1, "notes": {}}
        return self.write(name, json.dumps({**run, "limits": limits, "results": results}).encode())

    def test_every_type_passes_its_check_and_has_every_figure(self) -> None:
        outcomes = self.measure("5x130x256", "--type", TYPES)
        self.assertEqual(list(outcomes), [f"5x130x256 {name} hot" for name in TYPES.split(",")])
        for name, outcome in outcomes.items():
            self.assertIn(name, self.table)
            self.assertEqual((outcome["operations"], outcome["rounds"]), (2 * 5 * 130 * 256, 2))
            self.assertGreater(min(outcome["figures"].values()), 0)
            self.assertEqual(set(outcome["figures"]), {"packing_us", "first_call_us"})
        self.assertEqual(outcomes["5x130x256 q4_0 hot"]["bytes"], 130 * 8 * 18)
        self.assertEqual(self.succeed("report", "run.json").stdout, self.table)

    def test_convolutions_batches_and_cold_weights_pass_their_checks(self) -> None:
        rows = ["shape,type,cache", "9x7x6-8-k3x1s2d1x2p0g2n2", "20x5-7-k4,u8s8", "4x5x6x3-4-k3"]
        rows += ["3x4x5x6", "1x1024x1024,,cold", "3x3x512-512-k1,,cold"]
        outcomes = self.measure("--csv", self.write("a.csv", "\n".join(rows).encode()))
        self.assertEqual(
            {name: (one["operations"] / 2, one["cold"]) for name, one in outcomes.items()},
            {
                "9x7x6-8-k3x1s2d1x2p0g2n2 f32 hot": (2 * 4 * 4 * 8 * 3 * 3, False),
                "20x5-7-k4 u8s8 hot": (21 * 7 * 4 * 5, False),
                "4x5x6x3-4-k3 f32 hot": (4 * 5 * 6 * 4 * 27 * 3, False),
                "3x4x5x6 f32 hot one-shot": (3 * 4 * 5 * 6, False),
                "1x1024x1024 f32 cold": (1024 * 1024, True),
                "3x3x512-512-k1 f32 cold": (9 * 512 * 512, True),
            },
        )

    def test_suites_have_the_layers_of_their_models(self) -> None:
        resnet, mobilenet = self.cases("--suite=ResNet-50"), self.cases("--suite=mobilenet-v2")
        self.assertEqual(len(resnet), 24)
        self.assertIn("resnet-50/shortcut 14x14x1024-2048-k1s2 f32 hot", resnet)
        self.assertIn("mobilenet-v2/depthwise 14x14x576-576-k3s2g576 f32 hot", mobilenet)
        self.assertIn("mobilenet-v2/project 7x7x960-320-k1 f32 hot", mobilenet)
        llama = self.cases("--suite=llama-3-8b", "--rows=2,3", "--type=q4_k", "--cold")
        self.assertEqual(len(llama), 4 * 2 + 1)
        self.assertIn("llama-3-8b/down 3x4096x14336 q4_k cold", llama)
        self.assertEqual(len(self.cases("--suite=bert-base,gpt2", "--rows=7")), 4 + 5)

    def test_rows_replace_m_and_small_weights_stay_hot_with_a_notice(self) -> None:
        listed = self.succeed("bench", "--list", "--cold", "--rows", "1,2,2", "9x8x7")
        self.assertEqual(listed.stdout, "1x8x7 f32 hot\n2x8x7 f32 hot\n")
        self.assertIn("timed hot", listed.stderr)

    def test_a_csv_file_reads_the_same_however_it_was_saved(self) -> None:
        clean = "name,M,N,K,type\nété,1,64,32,q4_0\n,16,2048,7,\n"
        expected = ["été 1x64x32 q4_0 hot", "16x2048x7 f32 hot"]
        texts = [
            clean,
            clean.replace(",", ";").replace("\n", "\r\n").replace("64", "64,0"),
            clean.replace("\n", "\r").replace(",", " , ").replace("2048", "2048.0"),
            "\ufeffsep=;\n" + clean.replace(",", ";").rstrip(),
            "Our layers, 2nd try\n\n" + clean.replace("\n", ",,\n,,,,,,\n\n# later\n"),
            '"Type","k","Notes","n","m","NAME"\n"Q4_0","32","a, ""b""\nc",64,1,été\n,7,,2048,16\n',
            "Name\tShape\tType\nété\t1 × 64 × 32\tq4_0\n\t16X2048X7\n",
            clean + clean,
            clean.replace("2048", "2.048000000000000000e+03").replace(",7", ",7E+00"),
        ]
        for content in [*(text.encode() for text in texts), texts[6].encode("utf-16")]:
            with self.subTest(content=content):
                self.assertEqual(self.cases("--csv", self.write("a.csv", content)), expected)
        for bare in (b"16,2048,7", b"16x2048x7\n"):
            self.assertEqual(self.cases("--csv", self.write("a.csv", bare)), expected[1:])

    def test_a_bad_csv_file_is_refused_with_its_line_and_the_cause(self) -> None:
        for content, message in {
            b"": "lists no shape",
            b"m,n\n1,2\n": "line 1: the header needs",
            b"m,n,k,N\n1,2,3,4\n": "line 1: two columns",
            b"m,n,k\r\n\r\n1,2\r\n": "line 3: K is missing",
            b'm,n,k\n1,"4,096",3\n': "line 2: N is .4,096",
            b"m,n,k\n1,4,096,3\n": "line 2: it has 4 cells",
            b"m;n;k\n1;4.000;3\n": "line 2: N is .4.000",
            b"m,n,k\n1,4.10E+03,3\n": "line 2: N is .4.10E.*plain digits",
            b"m,n,k\n1,4.55e+01,3\n": "line 2: N is .4.55e",
            b"name,m,n,k\na,1,2,3\nTotal,1,2,3\n": "line 3: this looks like a sum",
            b"m,n,k\n0,2,3\n": "line 2: M is .0",
            b'name,m,n,k\n"a\nb",1,2,3\n"c,1,2,3\n': "line 4: a quote",
            b"m,n,k,type\n1,2,3,q5\n": "line 2: 'q5' is not a type",
            b"m,n,k,type\n1,16,33,q4_0\n": "line 2: .*33",
            b"m,n,k,cache\n1,2,3,warm\n": "line 2: cache is .warm",
            b"PK\x03\x04\x00\xff": "not UTF-8 text",
            b"m,n,k\n" + b"1,2,3\n" * 200_000: "larger than 1 MiB",
        }.items():
            with self.subTest(message=message):
                refusal = self.refuse("bench", "--csv", self.write("a.csv", content))
                self.assertRegex(refusal, f"a.csv: .*{message}")

    def test_a_bad_request_is_refused_before_anything_runs(self) -> None:
        self.write("a.csv", b"1,2,3")
        for arguments, message in {
            "": "give a shape",
            "4x4": "is not a shape",
            "8x8x4-4-k3z1": "is not a convolution",
            "8x8x4-6-k3g4": "groups do not divide",
            "2x2x4-4-k5p0": "filter larger",
            "8x8x4-4-k3 --type=q4_0": "a convolution takes",
            "2x4x4x4 --type=f16": "in f32 only",
            "1x2000000x2000000": "GiB of memory",
            "--suite=vgg": "Choose from bert-base",
            "4x4x4 --json=missing/run.json": "missing/run.json",
            "--csv=a.csv --html=./a.csv": "two purposes",
        }.items():
            with self.subTest(arguments=arguments):
                self.assertIn(message, self.refuse("bench", *arguments.split()))

    def test_a_name_from_a_list_stays_text_in_the_saved_run(self) -> None:
        self.write("a.csv", b'name,shape\n"a"", ""rows"": 9, \\",2x2x2\n')
        self.assertEqual(list(self.measure("--csv=a.csv")), ['a", "rows": 9, \\ 2x2x2 f32 hot'])

    def test_the_html_report_stands_alone_and_keeps_names_as_text(self) -> None:
        name = '<img src=x> & "|"'
        run = self.save_run("a.json", result(name, 1e-4), result("plain", 2e-5, cold=True))
        self.assertIn(r'\<img src=x> & "\|"', self.succeed("report", run, "--html=a.html").stdout)
        page = (self.dir / "a.html").read_text()
        self.assertNotRegex(page, r"<img|<script|<link|href=|url\(")
        roofline, speed = map(ElementTree.fromstring, re.findall("(?s)<svg.*?</svg>", page))
        for plot in (roofline, speed):
            heights = {mark[0].text: float(mark.attrib["cy"]) for mark in plot.iter("circle")}
            self.assertGreater(heights[f"{name}: 20.0 GOP/s"], heights["plain: 100.0 GOP/s"])
        roof = next(roofline.iter("polyline")).attrib["points"].split()
        at_peak = [mark.attrib["cy"] for mark in roofline.iter("circle")][1]
        self.assertEqual(roof[-1].split(",")[1], at_peak)

    def test_compare_flags_only_changes_beyond_the_noise(self) -> None:
        names = ("faster", "slower", "slight", "noisy", "busy", "gone")
        before = self.save_run("a.json", *(result(name, 1e-3) for name in names))
        after = self.save_run(
            "b.json",
            *(result("faster", 8e-4), result("slower", 1.1e-3), result("slight", 1.04e-3)),
            *(result("noisy", 1.2e-3, 0.15), result("busy", 2e-3, disturbed=True)),
            result("new", 1e-3),
            isa="avx512",
        )

        def verdicts(*options: str) -> list[str]:
            output = self.succeed("compare", before, after, *options).stdout
            self.assertIn("conditions differ", output)
            return re.findall(r"(?m)^\|.*\| (\S*)[^|]*\|$", output)[1:]

        self.assertEqual(verdicts(), ["FASTER", "SLOWER", "", "", "unsure:", "only", "only"])
        self.assertEqual(verdicts("--threshold=2")[2:4], ["SLOWER", ""])

    def test_a_damaged_run_is_refused_by_name(self) -> None:
        good = self.save_run("good.json", result("a", 1))
        for bad in (
            self.write("cut.json", (self.dir / good).read_bytes()[:-9]),
            self.write("other.json", b"[1]"),
            self.save_run("zero.json", result("a", 0)),
            self.save_run("empty.json", result("a", 1, fastest=[])),
        ):
            self.assertIn(f"{bad}: ", self.refuse("compare", good, bad))
        other = self.save_run("b.json", result("b", 1))
        self.assertIn("no case in common", self.refuse("compare", good, other))
