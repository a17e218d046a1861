"""NumPy arrays of ml_dtypes.bfloat16. These run under a Python that has that package."""

import unittest
from typing import Any

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

import kiln

RANDOM = np.random.default_rng(2)


def values(*shape: int) -> Any:
    return (RANDOM.integers(-8, 9, shape) / 4).astype(ml_dtypes.bfloat16)


class Bf16Test(unittest.TestCase):
    def test_every_operand_of_a_product(self) -> None:
        a, w, scale, bias = values(8, 6)[::-2], values(5, 6).T, values(5), values(4, 1)
        expected = a.astype("f4") @ w.astype("f4") * scale.astype("f4") + bias.astype("f4")
        a.flags.writeable = False
        packed = kiln.pack(w)
        self.assertEqual(packed.type, "bf16")
        for weights in (w, packed):
            assert_array_equal(kiln.matmul(a, weights, scale=scale, bias=bias), expected)
        out = values(4, 5)
        kiln.matmul_groups([(a, packed)], scale=[scale], bias=[bias], out=[out])
        assert_array_equal(out, expected.astype(out.dtype), strict=True)
        assert_array_equal(kiln.matmul(a, w, bias=scale[0]), kiln.matmul(a, w) + float(scale[0]))

    def test_a_residual_in_place(self) -> None:
        v, w, x = values(6), values(6, 5), values(5)
        expected = (v.astype("f4") @ w.astype("f4") + x.astype("f4")).astype(x.dtype)
        self.assertIs(kiln.matmul(v, w, bias=x, out=x), x)
        assert_array_equal(x, expected)

    def test_convolutions(self) -> None:
        x, w, bias = values(1, 7, 2), values(3, 2, 2), values(3)
        expected = kiln.conv(x.astype("f4"), w.astype("f4"), bias=bias.astype("f4"))
        assert_array_equal(kiln.conv(x, w, bias=bias, stride=(1,)), expected)
        assert_array_equal(kiln.plan_conv(w, bias=bias).run(x), expected)

    def test_scales_of_nbits(self) -> None:
        scales = values(3)
        packed = kiln.pack_nbits(b"\x99" * 48, scales, n=3, k=32)
        assert_array_equal(packed.unpack()[0], scales.astype("f4"))

    def test_other_types_and_a_read_only_out_are_refused(self) -> None:
        a, out = values(2, 2), values(2, 2)
        with self.assertRaisesRegex(TypeError, "a must be"):
            kiln.matmul(a.astype(ml_dtypes.float8_e4m3fn), a)
        out.flags.writeable = False
        with self.assertRaisesRegex(TypeError, "writable"):
            kiln.matmul(a, a, out=out)


if __name__ == "__main__":
    unittest.main()
