import itertools
import math
import threading
import tracemalloc
import unittest
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import kiln

RANDOM = np.random.default_rng(1)


def integers(*shape: int, dtype: Any = np.float32) -> Any:
    """Values that multiply and add exactly in every type, so tests need no tolerance."""
    return RANDOM.integers(-8, 9, shape).astype(dtype)


class OnlyDlpack:
    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)


class MatMulTest(unittest.TestCase):
    def test_only_fast_math_rounds_a_to_bf16(self) -> None:
        a = np.full((4, 64), 1 + 2**-10, np.float32)
        w = kiln.pack(np.ones((64, 16), np.float32), "bf16")
        native = kiln.info()["isa"] in ("avx512bf16", "amx", "i8mm")
        assert_array_equal(kiln.matmul(a, w), 64.0625)
        assert_array_equal(kiln.matmul(a, w, fast_math=True), 64 if native else 64.0625)

    def test_shapes_are_those_of_numpy(self) -> None:
        lefts = [(5,), (3, 5), (0, 5), (2, 3, 5), (4, 1, 3, 5)]
        for left, right in itertools.product(lefts, [(5,), (5, 17), (5, 0), (2, 5, 7)]):
            a, w = integers(*left), integers(*right)
            assert_array_equal(kiln.matmul(a, w), a @ w, strict=True)
            if w.ndim == 2:
                assert_array_equal(kiln.matmul(a, kiln.pack(w)), a @ w, strict=True)

    def test_reads_arrays_as_users_have_them(self) -> None:
        a, w = integers(6, 8), integers(8, 5)
        frozen = np.frombuffer(a.tobytes(), np.float32).reshape(a.shape)
        unaligned = np.frombuffer(b"x" + a.tobytes(), np.float32, offset=1).reshape(a.shape)
        for given in (
            a[::-2, ::-1],
            a.T.copy().T,
            np.broadcast_to(a[0], (3, 8)),
            frozen,
            unaligned,
            a.astype(np.float16),
        ):
            assert_array_equal(kiln.matmul(given, w), given @ w)
        assert_array_equal(kiln.matmul(OnlyDlpack(a), OnlyDlpack(w)), a @ w)

    def test_copies_nothing_and_writes_only_out(self) -> None:
        a, w = integers(600, 600), integers(600, 600)
        whole = np.full((600, 1200), 7, np.float32)
        out = whole[:, ::2]
        tracemalloc.start()
        self.assertIs(kiln.matmul(a.T, w[::-1], out=out), out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        self.assertLess(peak, a.nbytes / 10)
        assert_array_equal(out, a.T @ w[::-1])
        assert_array_equal(whole[:, 1::2], 7)

    def test_bias_and_activations(self) -> None:
        a, w, bias = integers(3, 4) / 8, integers(4, 9) / 8, integers(9) / 4
        x = (a @ w + bias).astype(np.float64)
        expected: dict[Any, Any] = {
            None: x,
            "relu": np.maximum(x, 0),
            "sigmoid": 1 / (1 + np.exp(-x)),
            "silu": x / (1 + np.exp(-x)),
            "tanh": np.tanh(x),
            "hard_swish": x * np.clip(x + 3, 0, 6) / 6,
            "gelu": x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
            "gelu_tanh": x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        }
        for name, values in expected.items():
            assert_allclose(kiln.matmul(a, w, bias=bias, activation=name), values, atol=2e-6)
        for number in (2, 2.0, np.float32(2), np.array(2.0)):
            assert_array_equal(kiln.matmul(a, w, bias=number), a @ w + 2)

    def test_integers_give_exact_int32(self) -> None:
        a, w = np.full((2, 256), 255, np.uint8), np.full((256, 3), -128, np.int8)
        rows, columns = np.array([[0], [200]], np.uint8), np.array([-1, 0, 127], np.int8)
        for weights in (w, kiln.pack(w)):
            assert_array_equal(
                kiln.matmul(a, weights), np.full((2, 3), -8355840, np.int32), strict=True
            )
            assert_array_equal(
                kiln.matmul(a, weights, a_zero_point=rows, w_zero_point=columns, bias=5),
                (a.astype(int) - rows) @ (w.astype(int) - columns) + 5,
            )
            assert_array_equal(kiln.matmul(a, weights, a_zero_point=np.uint8(254)), -32768)

    def test_scale_comes_before_the_bias_and_makes_integer_sums_floats(self) -> None:
        a, w, scales, bias = integers(3, 8), integers(8, 5), abs(integers(5)) / 4, integers(5)
        expected = np.maximum(a @ w * scales + bias, 0)
        options: dict[str, Any] = {"scale": scales, "bias": bias, "activation": "relu"}
        packed = kiln.pack(w.astype(np.int8))
        for left, right in ((a, w), (a, packed), (a.astype(np.int8), packed)):
            assert_array_equal(kiln.matmul(left, right, **options), expected, strict=True)
        for dtype in (np.float32, np.int8):
            image, taps = a[None].astype(dtype), w.T[:, None].astype(dtype)
            assert_array_equal(kiln.conv(image, taps, **options)[0], expected, strict=True)
        assert_array_equal(kiln.matmul(a, w, scale=-0.5), a @ w / -2)
        a[:, 0] = 127  # So that quantising a row loses nothing.
        assert_array_equal(
            kiln.matmul(a, packed, scale=scales, quantize_activations=True), a @ w * scales
        )

    def test_a_residual_is_added_in_place(self) -> None:
        a, w, residual = integers(3, 8), integers(8, 5), integers(3, 5)
        expected = a @ w + residual
        assert_array_equal(kiln.matmul(a, w, bias=residual, out=residual), expected)

    def test_groups_give_what_separate_calls_do(self) -> None:
        experts = [kiln.pack(integers(64, 20), kind) for kind in ("f32", "q4_0", "q8_0")] * 3
        groups = [(integers(rows, 64), w) for rows, w in enumerate(experts)]
        for (a, w), y in zip(groups, kiln.matmul_groups(groups, activation="silu"), strict=True):
            assert_array_equal(y, kiln.matmul(a, w, activation="silu"), strict=True)
        with self.assertRaisesRegex(ValueError, "A needs 64 columns"):
            kiln.matmul_groups([(integers(2, 2), experts[0])])

    def test_each_group_has_its_own_scale_bias_and_out(self) -> None:
        a, w, bias = integers(5, 8), integers(8, 3), integers(2, 3)
        groups = [(a[:2], kiln.pack(w)), (a[2:], kiln.pack(-w))]
        y = np.empty((5, 3), np.float32)
        kiln.matmul_groups(groups, scale=[2, None], bias=list(bias), out=[y[:2], y[2:]])
        assert_array_equal(y, np.vstack([2 * a[:2] @ w + bias[0], bias[1] - a[2:] @ w]))
        with self.assertRaisesRegex(ValueError, "bias has 3 entries, but must have 2"):
            kiln.matmul_groups(groups, bias=[1, 2, 3])
        with self.assertRaisesRegex(TypeError, "a list with an entry for each group"):
            kiln.matmul_groups(groups, bias=bias[0, :2])
        with self.assertRaisesRegex(ValueError, "group"):
            kiln.matmul_groups(groups, out=[y[:2], y[1:4]])

    def test_threads_do_not_change_the_bits(self) -> None:
        a, w = RANDOM.standard_normal((2, 300, 300), np.float32)
        assert_array_equal(kiln.matmul(a, w, threads=1), kiln.matmul(a, w, threads=3))

    def test_other_threads_run_during_a_call(self) -> None:
        a, out = np.ones((2000, 2000), np.float32), np.zeros((2000, 2000), np.float32)
        worker = threading.Thread(target=lambda: kiln.matmul(a, a, out=out, threads=1))
        worker.start()
        saw_it_half_done = False
        while worker.is_alive():
            saw_it_half_done |= out[0, 0] != 0 and out[-1, -1] == 0
        self.assertTrue(saw_it_half_done)

    def test_mistakes_raise_with_their_cause(self) -> None:
        a, w, square = integers(2, 3), integers(3, 4), integers(3, 3)
        cases: list[tuple[type[Exception], str, dict[str, Any]]] = [
            (ValueError, "A is 2x3 but the weights are 4x3", {"w": w.T}),
            (TypeError, "a has 64-bit floats", {"a": a.astype(np.float64)}),
            (TypeError, "w has 64-bit integers", {"w": w.astype(np.int64)}),
            (
                TypeError,
                "exact product needs int8",
                {"a": a.astype(np.int32), "w": w.astype(np.int8)},
            ),
            (TypeError, "This list is not", {"a": [[1.0, 2.0, 3.0]]}),
            (TypeError, "native byte order", {"a": a.astype(">f4")}),
            (ValueError, "at least one axis", {"a": np.array(1, np.float32)}),
            (ValueError, "the limit is 7", {"a": a.reshape(1, 1, 1, 1, 1, 1, 2, 3)}),
            (ValueError, "do not broadcast", {"a": integers(2, 2, 3), "w": integers(3, 3, 4)}),
            (ValueError, "A bias needs 4", {"bias": integers(5)}),
            (ValueError, "activation is 'swish'", {"activation": "swish"}),
            (ValueError, "float product", {"a_zero_point": 1}),
            (ValueError, r"the result has \[2,4\]", {"out": integers(4, 2)}),
            (TypeError, "writable", {"out": np.frombuffer(bytes(32), np.float32).reshape(2, 4)}),
            (ValueError, "shares elements", {"a": square, "w": square, "out": square}),
            (ValueError, "threads is 0", {"threads": 0}),
        ]
        for error, message, arguments in cases:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                kiln.matmul(**{"a": a, "w": w, **arguments})

    def test_info(self) -> None:
        kiln.matmul(integers(2, 3), integers(3, 4))
        info = kiln.info()
        self.assertEqual(info["version"], kiln.__version__)
        self.assertEqual(info["kernels"] > 0, info["isa"] != "portable")


class ConvTest(unittest.TestCase):
    def test_matches_sliding_windows(self) -> None:
        for dtype, result, zero in ((np.float32, np.float32, 0), (np.int8, np.int32, 3)):
            x, w = integers(2, 9, 8, 4, dtype=dtype), integers(6, 3, 2, 4, dtype=dtype)
            padded = np.pad(x.astype(int) - zero, ((0, 0), (1, 1), (0, 2), (0, 0)))
            windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
            sums = np.einsum("nyxcij,oijc->nyxo", windows[:, ::2, :, :, :, ::2], w.astype(int))
            bias = integers(6, dtype=result)
            expected = np.maximum(sums + bias, 0).astype(result)
            options: dict[str, Any] = {
                "stride": (2, 1),
                "padding": (1, (0, 2)),
                "dilation": (1, 2),
                "bias": bias,
                "activation": "relu",
                "a_zero_point": zero,
            }
            assert_array_equal(kiln.conv(x, w, **options), expected, strict=True)
            assert_array_equal(kiln.plan_conv(w, **options).run(x), expected, strict=True)
            first = [np.moveaxis(array, 3, 1).copy() for array in (x, w, expected)]
            assert_array_equal(kiln.conv(*first[:2], channels_first=True, **options), first[2])

    def test_a_plan_keeps_its_own_values_and_takes_images_of_any_size(self) -> None:
        w, bias = integers(5, 3, 2), integers(5)
        images = [integers(2, size, 2) for size in (3, 40)]
        expected = [kiln.conv(x, w, bias=bias) for x in images]
        plan = kiln.plan_conv(w, bias=bias)
        w[:] = bias[:] = np.nan
        for x, y in zip(images, expected, strict=True):
            out = np.empty_like(y)
            self.assertIs(plan.run(x, out=out), out)
            assert_array_equal(out, y)
        with self.assertRaisesRegex(ValueError, "each of the 5 columns or output channels"):
            kiln.plan_conv(w, bias=integers(4))
        with self.assertRaisesRegex(ValueError, "stride has 2 entries, but w has 1"):
            kiln.plan_conv(w, stride=(1, 1))

    def test_groups_on_one_axis(self) -> None:
        x, w = integers(1, 7, 2), integers(2, 3, 1)
        expected = [np.correlate(x[0, :, c], w[c, :, 0], "same") for c in range(2)]
        assert_array_equal(kiln.conv(x, w, groups=2, padding=1)[0].T, expected)

    def test_mistakes_raise_with_their_cause(self) -> None:
        x, w = integers(1, 5, 5, 2), integers(3, 3, 3, 2)
        with self.assertRaisesRegex(ValueError, "padding has 1 entries"):
            kiln.conv(OnlyDlpack(x), w, padding=[0])
        with self.assertRaisesRegex(ValueError, "one to three spatial"):
            kiln.conv(x[0, 0], w, stride=(1, 1))
        with self.assertRaisesRegex(ValueError, "channel"):
            kiln.conv(x, w[..., :1])
