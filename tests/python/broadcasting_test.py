"""Operands of every shape, against NumPy; and plans, against the calls that they stand for."""

import collections
import itertools
import unittest
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

import kiln


class BroadcastingTest(unittest.TestCase):
    def setUp(self) -> None:
        self.random = np.random.default_rng(7)

    def integers(self, shape: Any, dtype: Any = np.float32) -> Any:
        return np.asarray(self.random.integers(0, 6, shape), dtype)

    def shape_near(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Mostly one that broadcasts to `shape`. Extents are few, so wrong axes often fit too."""
        if self.random.random() < 0.3:
            return tuple(self.random.integers(1, 4, self.random.integers(1, len(shape) + 2)))
        kept = shape[self.random.integers(len(shape) + 1) :]
        return tuple(extent if self.random.random() < 0.7 else 1 for extent in kept)

    def factors(self, dtype: Any) -> tuple[Any, Any]:
        m, n, k, *batch = self.random.integers(1, 4, self.random.integers(3, 6))
        a = (k,) if self.random.random() < 0.4 else (*batch[self.random.integers(2) :], m, k)
        w = (k,) if self.random.random() < 0.4 else (*batch[self.random.integers(2) :], k, n)
        return self.integers(a, dtype), self.integers(w, dtype)

    def test_scale_and_bias_broadcast_to_the_result_or_are_refused(self) -> None:
        seen: collections.Counter[tuple[bool, bool, bool]] = collections.Counter()
        for case in range(3000):
            a, w = self.factors(np.int8 if case % 3 == 0 else np.float32)
            product = np.asarray(a.astype(np.float32) @ w)
            scale, bias = (self.integers(self.shape_near(product.shape)) for _ in range(2))
            weights = kiln.pack(w) if w.ndim == 2 and case % 2 else w
            out = np.full(product.shape, -1, np.float32)
            expected = product.copy()
            with self.subTest(a=a.shape, w=w.shape, scale=scale.shape, bias=bias.shape):
                try:
                    # With a vector, leading axes of extent 1 add none to the result.
                    padded = expected[(None,) * 8 + (...,)] if 1 in (a.ndim, w.ndim) else expected
                    padded *= scale
                    padded += bias
                except ValueError:
                    with self.assertRaisesRegex(ValueError, "does not broadcast"):
                        kiln.matmul(a, weights, scale=scale, bias=bias, out=out)
                    assert_array_equal(out, -1)
                    seen[a.ndim == 1, w.ndim == 1, False] += 1
                    continue
                result = kiln.matmul(a, weights, scale=scale, bias=bias)
                assert_array_equal(result, expected, strict=True)
                seen[a.ndim == 1, w.ndim == 1, True] += 1
        self.assertEqual(len(seen), 8)

    def test_out_may_be_the_bias_or_the_scale(self) -> None:
        for _ in range(500):
            a, w = self.factors(np.float32)
            product = a @ w
            x = self.integers((*product.shape, 2))[..., 1]
            with self.subTest(a=a.shape, w=w.shape):
                expected = product + x
                self.assertIs(kiln.matmul(a, w, bias=x, out=x), x)
                assert_array_equal(x, expected)
                assert_array_equal(kiln.matmul(a, w, scale=x, out=x), product * expected)

    def test_a_bias_for_one_row_serves_a_vector(self) -> None:
        v, w, bias = self.integers(4), self.integers((4, 3)), self.integers((1, 3))
        expected = v @ w * bias[0] + bias[0]
        assert_array_equal(kiln.matmul(v, w, scale=bias, bias=bias), expected, strict=True)
        (result,) = kiln.matmul_groups([(v, kiln.pack(w))], scale=[bias], bias=[bias])
        assert_array_equal(result, expected, strict=True)

    def test_groups_take_vectors(self) -> None:
        v, w, x = self.integers(4), self.integers((4, 3)), self.integers(3)
        expected = v @ w + x
        kiln.matmul_groups([(v, kiln.pack(w))], bias=[x], out=[x])
        assert_array_equal(x, expected)

    def test_zero_points_follow_the_rows_of_a_and_the_columns_of_w(self) -> None:
        for _ in range(500):
            a, w = self.factors(np.int8)
            a_zero = self.integers((*a.shape[:-1], 1), np.int8)
            w_shape = (*w.shape[:-2], 1, w.shape[-1]) if w.ndim > 1 else (1,)
            w_zero = self.integers(w_shape, np.int8)
            with self.subTest(a=a.shape, w=w.shape):
                assert_array_equal(
                    kiln.matmul(a, w, a_zero_point=a_zero, w_zero_point=w_zero),
                    (a.astype(int) - a_zero) @ (w.astype(int) - w_zero),
                )

    def test_a_zero_point_along_the_wrong_axis_is_refused(self) -> None:
        a, w = np.ones((2, 4), np.int8), np.ones((4, 2), np.int8)
        for shape, weights in itertools.product([(2, 1), (2, 2)], (w, kiln.pack(w))):
            zeros = self.integers(shape, np.int8)
            with self.assertRaisesRegex(ValueError, "w_zero_point .* varies along the rows"):
                kiln.matmul(a, weights, w_zero_point=zeros)
            with self.assertRaisesRegex(ValueError, "w_zero_point .* varies along the rows"):
                kiln.matmul(a.astype("f4"), weights, w_zero_point=zeros, quantize_activations=True)
            with self.assertRaisesRegex(ValueError, "a_zero_point .* varies along the columns"):
                kiln.matmul(a, weights, a_zero_point=zeros.T)

    def test_a_filter_s_zero_point_varies_only_by_output_channel(self) -> None:
        x, w = self.integers((2, 2, 2, 2), np.int8), self.integers((2, 2, 2, 2), np.int8)
        zeros = np.array([1, 3], np.int8)
        for first, axis in itertools.product((False, True), range(4)):
            options: dict[str, Any] = {"channels_first": first, "padding": [(0, 1), (0, 1)]}
            expected = kiln.conv(x, w - zeros.reshape(2, 1, 1, 1), **options)
            options["w_zero_point"] = np.moveaxis(zeros.reshape(2, 1, 1, 1), 0, axis)
            for run in (kiln.conv, lambda x, w, **given: kiln.plan_conv(w, **given).run(x)):
                if axis == (1 if first else 3):
                    assert_array_equal(run(x, w, **options), expected)
                else:
                    with self.assertRaisesRegex(ValueError, "One for each output channel"):
                        run(x, w, **options)

    def test_transposed_scales_and_zero_points_of_nbits_are_refused(self) -> None:
        codes, right = bytes(3 * 2 * 16), np.ones((3, 2), np.float32)
        kiln.pack_nbits(codes, right, right.ravel(), n=3, k=64)
        with self.assertRaisesRegex(ValueError, r"scales has the shape \[2,3\]"):
            kiln.pack_nbits(codes, right.T.copy(), n=3, k=64)
        with self.assertRaisesRegex(ValueError, r"zero_points has the shape \[2,3\]"):
            kiln.pack_nbits(codes, right, right.T.copy(), n=3, k=64)

    def test_a_plan_gives_what_conv_gives_and_refuses_what_it_refuses(self) -> None:
        def outcome(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            try:
                result = call(*arguments, **options)
            except (TypeError, ValueError) as error:
                return type(error)
            return result.dtype, np.nan_to_num(result, nan=-99).tolist()

        def planned(x: Any, w: Any, **options: Any) -> Any:
            return kiln.plan_conv(w, **options).run(x)

        types = ("f4", "f2", "i1", "u1", "i2", "i4")
        variants: list[dict[str, Any]] = [
            {},
            {"scale": -0.5},
            {"scale": np.inf},
            {"scale": np.array([1, -2], "f4"), "activation": "tanh"},
            {"scale": np.array([1, 2], "i4"), "bias": 0.5},
            {"bias": 0.5},
            {"bias": np.array([1, 2], "i4"), "activation": "relu"},
            {"a_zero_point": 1, "w_zero_point": np.array([1, 2], "i1")},
        ]
        for image, taps, groups, options in itertools.product(types, types, (1, 2), variants):
            x, w = self.integers((1, 5, 2), image), self.integers((2, 3, 2 // groups), taps)
            with self.subTest(image=image, taps=taps, groups=groups, **options):
                expected = outcome(kiln.conv, x, w, groups=groups, **options)
                self.assertEqual(outcome(planned, x, w, groups=groups, **options), expected)
        x, w = np.ones((1, 3, 2), "f4"), np.ones((1, 3, 2), "i1")
        self.assertEqual(planned(x, w, scale=-0.5).item(), -3)
