"""The error of the search for the K formats' scales."""

import unittest

import numpy as np

import kiln


class QuantiserTest(unittest.TestCase):
    def test_the_error_is_no_higher_than_ggml_s(self) -> None:
        random, shape = np.random.default_rng(0), (256, 768)
        # The limits are the RMS errors of ggml_quantize_chunk on these very rows.
        for name, rows, limits in (
            ("normal", random.standard_normal(shape), (0.07160, 0.01778)),
            ("uniform", random.uniform(-1, 1, shape), (0.03152, 0.007644)),
            ("heavy tails", random.standard_t(3, shape), (0.1614, 0.04426)),
            ("small", random.laplace(size=shape) * 0.02, (0.002399, 0.0006148)),
            ("positive", random.uniform(1, 2, shape), (0.03371, 0.01506)),
            ("negative", -random.uniform(1, 2, shape), (0.01671, 0.01506)),
        ):
            w = rows.astype(np.float32).T
            for kind, limit in zip(("q4_k", "q6_k"), limits, strict=True):
                with self.subTest(name, kind=kind):
                    error = kiln.pack(w, kind).unpack() - w
                    self.assertLessEqual(np.sqrt(np.mean(error**2)), limit)

    def test_zeros_stay_zeros_and_huge_values_are_refused(self) -> None:
        w = np.zeros((256, 1), np.float32)
        for kind in ("q4_k", "q6_k"):
            self.assertFalse(kiln.pack(w, kind).unpack().any())
            for huge in (1e12, 3e38):
                with self.assertRaisesRegex(ValueError, "too large"):
                    kiln.pack(np.resize(np.array([huge, -huge, 1], np.float32), w.shape), kind)
