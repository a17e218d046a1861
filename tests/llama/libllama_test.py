"""Tiny generated models in the real libllama, with the plug-in and without."""

# mypy: allow-untyped-defs, allow-untyped-calls

import dataclasses
import json
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import gguf
import numpy as np
import random_model
from architecture import Shape, write_all
from installation import LLAMA, PLUGIN, ROOT, environment

DENSE = Shape(2, 256, 512, heads=4, kv_heads=2, vocabulary=301, tied=False)
TIED = dataclasses.replace(DENSE, tied=True)
EXPERTS = dataclasses.replace(DENSE, feed_forward=256, experts=6, experts_used=2)
ODD = Shape(2, 90, 131, heads=3, kv_heads=1, vocabulary=301)

# Both sides round the activations, and not alike.
TOLERANCE = 0.03


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kilns_lines(log):
    return re.findall("^kiln: .*", log, re.MULTILINE)


class ModelTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def model(self, shape, type_name, **other_types):
        path = self.directory / f"{len(list(self.directory.iterdir()))}.gguf"
        types = random_model.uniform_types(shape, type_name)
        types |= {name: other_types[p] for name in types for p in other_types if p in name}
        random_model.write(path, shape, types)
        return str(path)

    def drive(self, with_kiln, function="logits", env=None, **arguments):
        """The function's result, and the log."""
        output = self.directory / "result.npy"
        driver = Path(__file__).with_name("driver.py")
        command = [sys.executable, "-B", str(driver), function, json.dumps(arguments), str(output)]
        bindings = {"PYTHONPATH": str(LLAMA / "source"), "LLAMA_CPP_LIB_PATH": str(LLAMA / "lib")}
        env = environment(with_kiln) | bindings | {"OPENBLAS_NUM_THREADS": "1"} | (env or {})
        result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        return np.load(output), result.stderr

    def check(self, path, weights, tolerance=TOLERANCE):
        """Kiln takes that many weights, agrees with stock, and its bits never vary."""
        stock, stock_log = self.drive(False, path=path)
        variants = [{}, {"threads": 2}, {"batch": 1}, {"mmap": False}]
        kiln, log = self.drive(True, path=path, variants=variants)
        self.assertEqual(len(kilns_lines(log)), len(variants))
        self.assertIn(f"kiln: took {weights} weights", log)
        self.assertLess(error(kiln[0], stock[0]), tolerance)
        self.assertFalse(np.array_equal(kiln[0], stock[0]))
        for variant, result in zip(variants, kiln, strict=True):
            np.testing.assert_array_equal(result, kiln[0], str(variant))
        splits = re.compile(r"splits = (\d+)")
        self.assertEqual(set(splits.findall(log)), {splits.findall(stock_log)[0]})
        return log

    def check_stands_aside(self, path, reason, env):
        stock, _ = self.drive(False, path=path)
        kiln, log = self.drive(True, path=path, env=env)
        self.assertRegex("\n".join(kilns_lines(log)), f"^kiln: standing aside: .*{reason}.*$")
        np.testing.assert_array_equal(kiln, stock)

    def test_dense(self):
        self.check(self.model(DENSE, "q4_0"), weights=15)

    def test_a_tied_head_is_held_once(self):
        log = self.check(self.model(TIED, "q4_k", token_embd="q6_k", attn_v="q6_k"), weights=15)
        self.assertEqual(
            set(re.findall(r"(\w+) model buffer size = +(?!0\.0)\d", log)), {"CPU_KILN"}
        )

    def test_experts(self):
        self.check(self.model(EXPERTS, "q8_0"), weights=17)

    def test_floats_of_an_odd_width(self):
        self.check(self.model(ODD, "f16", attn_q="f32", ffn_up="bf16"), weights=15, tolerance=0.005)

    def test_logits_are_the_same_however_a_sequence_is_decoded(self):
        for shape, weights, cache in [(TIED, "q4_0", "f16"), (EXPERTS, "q8_0", "q8_0")]:
            arguments = {"path": self.model(shape, weights), "cache_type": cache}
            kiln, _ = self.drive(True, "histories", **arguments)
            for index, history in enumerate(kiln):
                np.testing.assert_array_equal(history, kiln[0], f"way {index}, {cache} cache")
            stock, _ = self.drive(False, "histories", **arguments)
            if cache == "f16":  # The default. ggml has only one way to read a cache of blocks.
                self.assertFalse((stock == stock[0]).all())
            self.assertLess(error(kiln[0], stock[0]), 2 * TOLERANCE)

    def test_other_types_stay_with_ggml(self):
        stock, _ = self.drive(
            False, path=(path := self.model(TIED, "q8_0", ffn="tq1_0", norm="f32"))
        )
        kiln, log = self.drive(True, path=path)
        self.assertIn("took 9 weights (1 MiB of q8_0)", log)
        self.assertLess(error(kiln, stock), TOLERANCE)

    def test_lora(self):
        path, lora = self.model(TIED, "q8_0"), self.directory / "lora.gguf"
        writer = gguf.GGUFWriter(lora, "llama")
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 4)
        random = np.random.default_rng(0)
        for name in ["blk.0.attn_v.weight", "blk.1.ffn_down.weight"]:
            rows, columns = TIED.tensors()[name]
            for part, extents in {"a": (4, columns), "b": (rows, 4)}.items():
                writer.add_tensor(f"{name}.lora_{part}", random.normal(0, 0.1, extents).astype("f"))
        write_all(writer)
        variants = [{}, {"lora": str(lora)}]
        (plain, stock), _ = self.drive(False, path=path, variants=variants)
        (_, kiln), log = self.drive(True, path=path, variants=variants)
        self.assertIn("took 15 weights", log)
        self.assertLess(error(kiln, stock), TOLERANCE)
        self.assertGreater(error(plain, stock), 5 * TOLERANCE)

    def test_models_and_contexts_side_by_side(self):
        first, second = self.model(TIED, "q4_0"), self.model(EXPERTS, "q8_0")
        (one,), (other,) = (self.drive(True, path=path)[0] for path in (first, second))
        results, _ = self.drive(True, "side_by_side", first=first, second=second)
        np.testing.assert_array_equal(results, [one, one, other, other])

    def test_no_more_memory_or_threads_than_stock(self):
        large = Shape(4, 1024, 4096, heads=8, kv_heads=8, vocabulary=65536)
        path = self.model(large, "q8_0")
        (stock_peak, stock_threads, stock_left), _ = self.drive(False, "footprint", path=path)
        (peak, threads, left), log = self.drive(True, "footprint", path=path)
        self.assertIn("took 29 weights (136 MiB", log)
        self.assertLess(peak, 1.05 * stock_peak)
        self.assertEqual(threads, stock_threads)
        self.assertLess(left, stock_left + 16 * 2**20)

    def test_weights_that_would_not_fit_stay_with_ggml(self):
        path, meminfo = self.model(TIED, "q8_0"), self.directory / "meminfo"
        # Without flash attention, Kiln runs nothing but the weights that it takes.
        variants = [{"flash": False}, {"flash": False, "mmap": False}]
        stock, _ = self.drive(False, path=path, variants=variants[:1])
        preload = f"{PLUGIN} {ROOT}/build/tests/llama/libscarce_memory.so"
        env = {"LD_PRELOAD": preload, "FAKE_MEMINFO": str(meminfo)}
        for kib, taken in {0: 0, 1024: 9}.items():
            meminfo.write_text(f"MemAvailable: {kib} kB\n")
            kiln, log = self.drive(True, path=path, variants=variants, env=env)
            self.assertRegex(log, f"took {taken} weights.* other {15 - taken} .* stay with ggml")
            np.testing.assert_array_equal(kiln[0], kiln[1])
            self.assertLessEqual(error(kiln[0], stock[0]), TOLERANCE if taken else 0)

    def test_ggml_backend_path(self):
        path = self.model(TIED, "q4_0")
        preloaded, _ = self.drive(True, path=path)
        for also_preloaded in (False, True):
            kiln, log = self.drive(
                also_preloaded, path=path, env={"GGML_BACKEND_PATH": str(PLUGIN)}
            )
            self.assertEqual(len(kilns_lines(log)), 1)
            np.testing.assert_array_equal(kiln, preloaded)

    def test_kilns_settings_count(self):
        path = self.model(TIED, "q4_0")
        _, log = self.drive(True, path=path, env={"KILN_ISA": "portable"})
        self.assertIn("to run on portable", log)
        self.check_stands_aside(path, "KILN_ISA", {"KILN_ISA": "z80"})
        (tuning := self.directory / "tuning.txt").write_text("nonsense\n")
        self.check_stands_aside(path, "tuning.txt", {"KILN_TUNING": str(tuning)})

    def test_stands_aside_for_another_ggml(self):
        path = self.model(TIED, "q4_0")
        libraries = shutil.copytree(
            LLAMA / "lib",
            self.directory / "lib",
            symlinks=True,
            ignore=shutil.ignore_patterns("*-impl*", "*-common*"),
        )
        base = libraries / "libggml-base.so"
        original = base.read_bytes()
        for pattern, other, reason in [
            (rb"\0[0-9a-f]{7}(?=(-dirty)?\0)", b"\x000000000", "plug-in was built for"),
            (rb"\0MUL_MAT_ID\0", b"\0SOME_OTHER\0", "other headers"),
        ]:
            base.write_bytes(re.sub(pattern, other, original))
            self.check_stands_aside(path, reason, {"LLAMA_CPP_LIB_PATH": str(libraries)})

    def test_a_process_without_ggml_loads_nothing_else(self):
        def libraries(with_kiln):
            env = environment(with_kiln)
            result = subprocess.run(
                ["cat", "/proc/self/maps"], env=env, capture_output=True, text=True
            )
            self.assertEqual((result.returncode, result.stderr), (0, ""))
            return set(re.findall(r"[^/]*\.so.*", result.stdout))

        self.assertEqual(libraries(True) - libraries(False), {PLUGIN.name})
