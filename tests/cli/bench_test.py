"""kiln bench. No speed is held against a bar."""

import json
import os
import re
from typing import Any

from program import ProgramTest


class BenchTest(ProgramTest):
    def measure(self, *arguments: str, **options: Any) -> dict[str, Any]:
        command = ("bench", "--rounds=2", "--json=run.json", *arguments)
        self.table = self.succeed(*command, **options).stdout
        self.saved = json.loads((self.dir / "run.json").read_text())
        return {one["name"]: one["outcome"] for one in self.saved["results"]}

    def test_every_type_passes_its_check_and_has_every_figure(self) -> None:
        refusal = str(self.refuse("bench", "5x130x256", "--type", "none"))
        types = re.findall(r"\w+", refusal.partition("Choose from ")[2].partition(".")[0])
        self.assertLessEqual({"f32", "u8i8", "bf16", "q4_0", "nbits2"}, set(types))
        outcomes = self.measure("5x130x256", "--type", ",".join(types))
        self.assertEqual(list(outcomes), [f"5x130x256 {name} hot" for name in types])
        for name, outcome in outcomes.items():
            self.assertIn(name, self.table)
            self.assertEqual((outcome["operations"], outcome["rounds"]), (2 * 5 * 130 * 256, 2))
            self.assertGreater(min(outcome["figures"].values()), 0)
            self.assertEqual(set(outcome["figures"]), {"packing_us", "first_call_us"})
        self.assertEqual(outcomes["5x130x256 q4_0 hot"]["bytes"], 130 * 8 * 18)
        self.assertEqual(self.succeed("report", "run.json").stdout, self.table)

    def test_convolutions_batches_and_cold_weights_pass_their_checks(self) -> None:
        rows = ["shape,type,cache", "9x7x6-8-k3x1s2d1x2p0g2n2", "20x5-7-k4,u8i8", "4x5x6x3-4-k3"]
        rows += ["3x4x5x6", "1x1024x1024,,cold", "3x3x512-512-k1,,cold"]
        rows += ["5x4x6-8-k3s2g2to0x1", "9x5-7-k4s3t,u8i8", "18x18x16-16-k3f"]
        outcomes = self.measure("--csv", self.write("a.csv", "\n".join(rows).encode()))
        self.assertEqual(
            {name: (one["operations"] / 2, one["cold"]) for name, one in outcomes.items()},
            {
                "9x7x6-8-k3x1s2d1x2p0g2n2 f32 hot": (2 * 4 * 4 * 8 * 3 * 3, False),
                "20x5-7-k4 u8i8 hot": (21 * 7 * 4 * 5, False),
                "4x5x6x3-4-k3 f32 hot": (4 * 5 * 6 * 4 * 27 * 3, False),
                "3x4x5x6 f32 hot one-shot": (3 * 4 * 5 * 6, False),
                "1x1024x1024 f32 cold": (1024 * 1024, True),
                "3x3x512-512-k1 f32 cold": (9 * 512 * 512, True),
                "5x4x6-8-k3s2g2to0x1 f32 hot": (5 * 4 * 6 * 9 * 4, False),
                "9x5-7-k4s3t u8i8 hot": (9 * 5 * 4 * 7, False),
                "18x18x16-16-k3f f32 hot": (18 * 18 * 16 * 9 * 16, False),
            },
        )

    def test_attention_passes_its_check_with_each_type_of_cache(self) -> None:
        outcomes = self.measure("3x70x32-h4kv2i", "2x2x64-h1", "--type", "f32,f16,bf16,q8_0,q4_0")
        self.assertEqual(len(outcomes), 10)
        self.assertEqual(outcomes["3x70x32-h4kv2i q4_0 hot"]["operations"], 4 * 4 * 3 * 69 * 32)
        self.assertEqual(outcomes["2x2x64-h1 f16 hot"]["bytes"], 2 * 2 * 64 * 2)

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

    def test_an_option_that_does_not_apply_gets_a_note(self) -> None:
        self.write("a.csv", b"1,2,3")
        for arguments, note in {
            "8x8x4-4-k3 --one-shot": "--one-shot does not apply to convolutions",
            "4x4x4 --fast-math": "--fast-math applies only to convolutions and to products with "
            "bf16 weights",
            "8x8x4-4-k3 --rows=2": "--rows does not apply to convolutions",
            "--csv=a.csv --rows=2": "a.csv: --rows does not apply to it",
        }.items():
            notes = self.succeed("bench", "--list", *arguments.split()).stderr
            self.assertEqual(notes, f"kiln: note: {note}\n")

    def test_fast_math_applies_to_bf16_weights_as_in_the_library(self) -> None:
        options = ["--type=bf16", "--fast-math"]
        self.assertEqual(self.cases("16x64x64", *options), ["16x64x64 bf16 hot fast-math"])
        self.succeed("bench", "16x64x64", "--rounds=1", *options)
        plans = {self.succeed("dump", "16x64x64", *options[:count]).stdout for count in (1, 2)}
        if re.search(r"avx512bf16|amx", self.succeed("info").stdout):
            self.assertEqual(len(plans), 2)
        plan = self.succeed("dump", "28x28x32-32-k3", "--fast-math").stdout
        self.assertIn("Winograd", plan)

    def test_numbers_are_decimal(self) -> None:
        self.assertEqual(self.cases("1x010x8", "--rows=010"), ["10x10x8 f32 hot"])

    def test_a_bad_request_is_refused_before_anything_runs(self) -> None:
        self.write("a.csv", b"1,2,3")
        for arguments, message in {
            "": "give a shape",
            "4x4": "is not a shape",
            "8x8x4-4-k3z1": "is not a convolution",
            "8x8x4-4-k3o1": "is not a convolution",
            "8x8x4-4-k3s2to2": "has output padding",
            "2x2x4-4-k3p2t": "leaves no output",
            "8x8x4-6-k3g4": "groups do not divide",
            "2x2x4-4-k5p0": "filter larger",
            "8x8x4-4-k3 --type=q4_0": "a convolution takes",
            "2x4x4x4 --type=f16": "in f32 only",
            "1x2000000x2000000": "GiB of memory",
            "4x4x4 1x1x33026 --type=u8u8": "1x1x33026 u8u8 hot: MatMul: K is 33026",
            "4x4x4 3x3x4096-4-k3 --type=u8u8": "K is 36864",
            "--suite=vgg": "Choose from bert-base",
            "4x4x4 --json=missing/run.json": "missing/run.json",
            "4x4x4 --html=a.csv/run.html": "a.csv/run.html: Not a directory",
            "4x4x4 --json=run.json --html=.": ".: Is a directory",
            "--csv=a.csv --html=./a.csv": "two purposes",
            "4x4x4 --json=run --html=run": "two purposes",
        }.items():
            with self.subTest(arguments=arguments):
                self.assertIn(message, self.refuse("bench", *arguments.split()))
                self.assertEqual(self.kiln("bench", *arguments.split()).stdout, "")

    def test_a_name_from_a_list_stays_text_in_the_saved_run(self) -> None:
        self.write("a.csv", b'name,shape\n"a"", ""rows"": 9, \\",2x2x2\n')
        self.assertEqual(list(self.measure("--csv=a.csv")), ['a", "rows": 9, \\ 2x2x2 f32 hot'])

    def test_the_saved_run_names_the_tuning_file(self) -> None:
        self.write("tuning.txt", b"kiln-tuning 1\n")
        self.measure("2x2x2", env=os.environ | {"KILN_TUNING": "tuning.txt"})
        self.assertEqual(self.saved["notes"]["tuning"], "tuning.txt")
