"""The error of convolutions with fast_math, against double precision."""

import unittest
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import kiln


def in_double(x: Any, w: Any) -> Any:
    """A padded 3x3 convolution of [1, H, W, C] with [O, 3, 3, C]."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.tensordot(sliding_window_view(padded, (3, 3), (1, 2)), w, ([4, 5, 3], [1, 2, 3]))


def error(actual: Any, exact: Any) -> float:
    return float(np.abs(actual - exact).max() / np.abs(exact).max())


class WinogradTest(unittest.TestCase):
    def setUp(self) -> None:
        self.random = np.random.default_rng(0)

    def filter(self, outputs: int, channels: int) -> Any:
        weights = self.random.standard_normal((outputs, 3, 3, channels), np.float32)
        return weights * np.float32(2 / (9 * channels)) ** 0.5

    def test_one_layer_of_each_variant(self) -> None:
        for side, channels, bound in ((5, 128, 1e-6), (14, 128, 5e-6), (36, 64, 2e-5)):
            x = self.random.standard_normal((1, side, side, channels), np.float32)
            w = self.filter(channels, channels)
            fast = kiln.conv(x, w, padding=1, fast_math=True)
            self.assertLess(error(fast, in_double(x, w)), bound)
            self.assertFalse(np.array_equal(fast, kiln.conv(x, w, padding=1)))
            plan = kiln.plan_conv(w, padding=1, fast_math=True)
            assert_array_equal(plan.run(np.concatenate([-x, x, -x]))[1:2], fast)
            assert_array_equal(plan.unpack(), w)

    def test_a_whole_network(self) -> None:
        """Stages as in VGG-19, with no shortcut to dilute the error, and every variant."""
        fast = np.maximum(self.random.standard_normal((1, 48, 48, 32), np.float32), 0)
        exact = fast
        for channels, layers in ((32, 4), (64, 6), (128, 4), (256, 2)):
            for _ in range(layers):
                w = self.filter(channels, fast.shape[3])
                fast = kiln.conv(fast, w, padding=1, activation="relu", fast_math=True)
                exact = np.maximum(in_double(exact, w), 0)
                self.assertLess(error(fast, exact), 1e-4)
            fast, exact = fast[:, ::2, ::2], exact[:, ::2, ::2]
