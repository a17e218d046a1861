import unittest

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import kiln

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def exact(q, k, v, bias=0.0, scale=None, soft_cap=None, sinks=None):
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    if q.ndim > 2:
        k, v = (np.repeat(array, q.shape[-3] // array.shape[-3], -3) for array in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    weights = np.exp(scores + bias)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return weights @ v / np.maximum(total, 1e-300)


class AttentionTest(unittest.TestCase):
    def test_grouped_heads_broadcast_batches_and_a_cache_read_in_place(self):
        q = normal(2, 1, 6, 9, 40)
        k = normal(3, 100, 2, 40, dtype=np.float16).swapaxes(1, 2)[:, :, :70]
        v = normal(2, 24, 70).swapaxes(1, 2)
        result = kiln.attention(q, k, v)
        self.assertEqual((result.shape, result.dtype), ((2, 3, 6, 9, 24), np.float32))
        assert_allclose(result, exact(q, k, v), atol=2e-6)
        assert_allclose(kiln.attention(q[0, 0, 0], k[0, 0], v[0]), result[0, 0, 0], atol=0)
        self.assertEqual(kiln.attention(q.astype(np.float16), k, v).dtype, np.float16)

    def test_every_way_to_mask_gives_the_same_bits(self):
        q, k, v = normal(4, 30, 16), normal(2, 90, 16), normal(2, 90, 8)
        keep = np.tri(30, 90, 60, dtype=bool)
        causal = kiln.attention(q, k, v, causal=True)
        assert_allclose(causal, exact(q, k, v, np.where(keep, 0, -np.inf)), atol=2e-6)
        masks = [keep, np.broadcast_to(np.where(keep, 0, -np.inf), (4, 30, 90))]
        for dtype in (np.float16, np.float32, np.float64):
            masks.append(np.where(keep, 0, np.finfo(dtype).min).astype(dtype))
        for mask in masks:
            assert_array_equal(kiln.attention(q, k, v, mask=mask), causal)
        assert_array_equal(kiln.attention(q, k, v, mask=np.array(False)), 0)

    def test_left_padding_with_nans_changes_no_bit(self):
        q, k, v = normal(2, 50, 16), normal(2, 50, 16), normal(2, 50, 16)
        padded = [np.pad(x, ((0, 0), (77, 0), (0, 0)), constant_values=np.nan) for x in (q, k, v)]
        result = kiln.attention(*padded, causal=True, mask=np.arange(127) >= 77, threads=2)
        assert_array_equal(result[:, 77:], kiln.attention(q, k, v, causal=True, threads=1))
        assert_array_equal(result[:, :77], 0)

    def test_windows_slopes_caps_and_sinks(self):
        q, k, v = normal(2, 20, 16), normal(1, 80, 16), normal(1, 80, 8)
        slopes, sinks = np.array([0.5, 0.0625]), np.array([1.5, -2])
        distance = np.arange(60, 80)[:, None] - np.arange(80)
        bias = np.where(
            (distance >= 0) & (distance < 25), -distance * slopes[:, None, None], -np.inf
        )
        options = {"scale": 0.7, "soft_cap": 3, "sinks": sinks}
        result = kiln.attention(q, k, v, causal=True, window=25, alibi_slopes=slopes, **options)
        assert_allclose(result, exact(q, k, v, bias, **options), atol=2e-6)

    def test_a_cache_of_blocks_gives_the_bits_of_its_values(self):
        codes = RANDOM.integers(-128, 128, (1, 40, 2, 32), np.int8)
        scales = normal(1, 40, 2, 1, dtype=np.float16) / 64
        blocks = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1).reshape(
            1, 40, 68
        )
        values = (codes * scales.astype(np.float32)).reshape(1, 40, 64)
        q = normal(2, 3, 64)
        assert_array_equal(
            kiln.attention(q, blocks, blocks, k_type="q8_0", v_type="q8_0"),
            kiln.attention(q, values, values),
        )

    def test_mistakes_are_named(self):
        q, k = normal(4, 3, 8), normal(2, 5, 8)
        for error, text, arrays, options in [
            (ValueError, "has a depth of 8, but K", (q, k[..., :7], k), {}),
            (ValueError, "no multiple of the 2", (q[:3], k, k), {}),
            (ValueError, "2 heads of 5 keys", (q, k, k[:, :4]), {}),
            (ValueError, r"\[\.\.\., 4, 3, 5\]", (q, k, k), {"mask": np.ones((3, 4), bool)}),
            (ValueError, "heads, tokens, depth", (q[0, 0], k, k), {}),
            (ValueError, "shares elements with Q", (q, k, k), {"out": q}),
            (ValueError, "window is 0", (q, k, k), {"window": 0}),
            (ValueError, "scale is nan", (q, k, k), {"scale": np.nan}),
            (TypeError, "scale is", (q, k, k), {"scale": "1"}),
            (TypeError, "causal is", (q, k, k), {"causal": 1}),
            (TypeError, "q has 64-bit floats", (q.astype(np.float64), k, k), {}),
            (TypeError, "v must be", (q, k, None), {}),
        ]:
            with self.subTest(text), self.assertRaisesRegex(error, text):
                kiln.attention(*arrays, **options)
