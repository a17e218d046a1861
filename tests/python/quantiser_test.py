"""The error of the search for the scales of ggml's types."""

import unittest

import numpy as np

import kiln
from kiln import _kiln

# The RMS errors of ggml_quantize_chunk, without an importance matrix, on the test's very rows.
GGML_ERRORS = {
    "q4_1": (0.07841, 0.03503, 0.174, 0.002601, 0.01752, 0.01753),
    "q5_0": (0.0429, 0.01801, 0.1148, 0.001511, 0.0352, 0.03519),
    "q5_1": (0.03801, 0.01696, 0.08395, 0.00126, 0.008484, 0.008493),
    "q2_k": (0.2972, 0.1346, 0.6044, 0.009794, 0.1466, 0.07069),
    "q3_k": (0.1512, 0.0724, 0.3295, 0.004982, 0.1305, 0.1236),
    "q4_k": (0.07160, 0.03152, 0.1614, 0.002399, 0.03371, 0.01671),
    "q5_k": (0.03626, 0.01593, 0.08139, 0.001213, 0.01689, 0.00888),
    "q6_k": (0.01778, 0.007644, 0.04426, 0.0006148, 0.01506, 0.01506),
    "iq4_nl": (0.07635, 0.03709, 0.1767, 0.002489, 0.08355, 0.08345),
    "iq4_xs": (0.07692, 0.0374, 0.1787, 0.00251, 0.08426, 0.08417),
    "mxfp4": (0.1152, 0.08333, 0.248, 0.003566, 0.2284, 0.2284),
    "tq2_0": (0.8099, 0.2867, 1.379, 0.02351, 0.5734, 0.5739),
}
# q4_0 and q8_0 give ggml's own bytes.
SEARCHED = [
    name
    for name in _kiln.weight_types
    if name not in ("f32", "f16", "bf16", "int8", "q4_0", "q8_0") and not name.startswith("nbits")
]


class QuantiserTest(unittest.TestCase):
    def test_the_error_is_no_higher_than_ggml_s(self) -> None:
        random, shape = np.random.default_rng(0), (256, 768)
        samples = {
            "normal": random.standard_normal(shape),
            "uniform": random.uniform(-1, 1, shape),
            "heavy tails": random.standard_t(3, shape),
            "small": random.laplace(size=shape) * 0.02,
            "positive": random.uniform(1, 2, shape),
            "negative": -random.uniform(1, 2, shape),
        }
        for kind in SEARCHED:
            for (name, rows), limit in zip(samples.items(), GGML_ERRORS[kind], strict=True):
                with self.subTest(name, kind=kind):
                    w = rows.astype(np.float32).T
                    error = kiln.pack(w, kind).unpack() - w
                    self.assertLessEqual(np.sqrt(np.mean(error**2)), limit)

    def test_weights_whose_unit_is_below_the_smallest_f16_survive(self) -> None:
        w = np.random.default_rng(0).standard_normal((256, 64), np.float32) * 1e-6
        for kind in ("q3_k", "q4_k", "q5_k", "q6_k"):
            error = kiln.pack(w, kind).unpack() - w
            self.assertLess(np.sqrt(np.mean(error**2)), 0.2e-6, kind)

    def test_ternary_weights_are_exact_and_others_become_ternary(self) -> None:
        random = np.random.default_rng(0)
        w = random.integers(-1, 2, (512, 20)).astype(np.float32) * 0.375
        np.testing.assert_array_equal(kiln.pack(w, "tq2_0").unpack(), w)
        column = kiln.pack(random.standard_normal((256, 1), np.float32), "tq2_0").unpack()
        np.testing.assert_array_equal(np.unique(column / column.max()), [-1, 0, 1])

    def test_mxfp4_holds_floats_of_any_size(self) -> None:
        codes = np.resize(np.array([12, -8, 6, 4, -3, 2, 1, 0], np.float32), (32, 1))
        for exponent in (-128, -127, -70, 0, 70, 124):
            w = np.ldexp(codes, exponent)
            np.testing.assert_array_equal(kiln.pack(w, "mxfp4").unpack(), w)
        largest = np.full((32, 1), np.finfo(np.float32).max)
        self.assertTrue(np.isfinite(kiln.pack(largest, "mxfp4").unpack()).all())

    def test_zeros_stay_zeros_and_huge_values_are_refused(self) -> None:
        w = np.zeros((256, 1), np.float32)
        for kind in SEARCHED:
            self.assertFalse(kiln.pack(w, kind).unpack().any())
            for huge in (1e12, 3e38) if kind != "mxfp4" else ():
                with self.assertRaisesRegex(ValueError, "too large"):
                    kiln.pack(np.resize(np.array([huge, -huge, 1], np.float32), w.shape), kind)
