import os
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import kiln


class TuningTest(unittest.TestCase):
    def test_tunes_recorded_and_given_problems_and_changes_no_bit(self) -> None:
        a, w = np.random.default_rng(3).standard_normal((2, 96, 96), np.float32)
        with kiln.record() as problems:
            before = kiln.matmul(a, w, threads=1)
            kiln.matmul(a, w, threads=1)
        self.assertEqual(len(problems), 1)
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "tuning.txt"
        done: list[float] = []
        results = kiln.tune(
            [(2, 64, 64, "q8_0"), *problems, (3, 32, 32, "f32")],
            seconds=3,
            file=path,
            progress=done.append,
        )
        self.assertEqual((done, done[-1]), (sorted(done), 1))
        for result, shape in zip(results, ("2x64x64", "96x96x96", "3x32x32"), strict=True):
            self.assertIn(shape, result.problem)
            self.assertIn(f"{result.problem} -> {result.choice}", path.read_text())
        assert_array_equal(kiln.matmul(a, w, threads=1), before)

    def test_a_named_pipe_gets_every_result(self) -> None:
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "pipe"
        os.mkfifo(path)
        with ThreadPoolExecutor() as pool:
            text = pool.submit(path.read_text)
            try:
                results = kiln.tune([(2, 32, 32, "f32"), (3, 32, 32, "f32")], seconds=2, file=path)
            finally:
                os.close(os.open(path, os.O_RDWR))  # The reader must not wait for ever.
        for result in results:
            self.assertIn(f"{result.problem} -> {result.choice}", text.result())

    def test_an_interrupt_ends_the_search(self) -> None:
        def interrupt(done: float) -> None:
            raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            kiln.tune([(512, 512, 512, "f32")], seconds=1000, progress=interrupt)

    def test_mistakes_raise_with_their_cause(self) -> None:
        with self.assertRaisesRegex(ValueError, "multiple of 32"):
            kiln.tune([(1, 16, 33, "q4_0")])
        with self.assertRaisesRegex(ValueError, "above zero"):
            kiln.tune([(1, 16, 32, "f32")], seconds=0)
