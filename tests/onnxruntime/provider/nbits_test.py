"""MatMulNBits, and block-quantised weights behind DequantizeLinear."""

import itertools

import ml_dtypes
import numpy as np
import onnxruntime
from harness import Model, ProviderTest, kiln_session, stock_session

NBITS = "com.microsoft.MatMulNBits"


def packed(codes, bits):
    """Along the last axis, the first code in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    groups = codes.reshape(*codes.shape[:-1], -1, each)
    return (groups << (bits * np.arange(each))).sum(-1).astype(np.uint8)


def nbits(model, rows, k, n, bits=4, block=32, zero_points=None, level=0, bias=None):
    """The product, and its value in double precision."""
    blocks = -(-k // block)
    codes = model.rng.integers(0, 2**bits, (n, blocks, block))
    scales = model.random(n, blocks, scale=0.02)
    zeros, given = np.full((n, blocks), 2 ** (bits - 1)), None
    if zero_points == "integer":
        zeros = model.rng.integers(0, 2**bits, (n, blocks))
        given = packed(zeros, bits)
    elif zero_points == "float":
        zeros = given = model.random(n, blocks) + model.dtype(2 ** (bits - 1))
    x = model.input((*rows, k), "free")
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level}
    y = model.op(NBITS, x, packed(codes, bits), scales, given, None, bias, **attributes)
    weights = (codes - zeros[..., None].astype(np.float64)) * scales[..., None]
    return y, model.feeds[x].astype(np.float64) @ weights.reshape(n, -1)[:, :k].T


def error(session, model, exact):
    return np.linalg.norm(session.run(None, model.feeds)[0] - exact) / np.linalg.norm(exact)


class MatMulNBitsTest(ProviderTest):
    def test_below_level_4_activations_stay_floats(self):
        formats = itertools.product([2, 4, 8], [16, 128], [None, "integer", "float"], [0, 1, 3])
        for bits, block, zero_points, level in formats:
            with self.subTest(bits=bits, block=block, zero_points=zero_points, level=level):
                model = Model()
                y, exact = nbits(model, (2, 3), 200, 37, bits, block, zero_points, level)
                session = kiln_session(model.finish(y))
                self.assertEqual(session.layers, [NBITS])
                self.assertLess(error(session, model, exact), 1e-6)

    def test_at_level_4_it_is_about_as_close_as_stock(self):
        cases = itertools.product([4, 8], [32, 128], [None, "integer"], [1, 70])
        for bits, block, zero_points, rows in cases:
            with self.subTest(bits=bits, block=block, zero_points=zero_points, rows=rows):
                model = Model()
                y, exact = nbits(model, (rows,), 512, 300, bits, block, zero_points, level=4)
                ours = error(kiln_session(model.finish(y)), model, exact)
                self.assertGreater(ours, 1e-4)
                self.assertLess(ours, 1.2 * error(stock_session(model.finish(y)), model, exact))

    def test_the_bias_and_a_gate_are_fused(self):
        for dtype, steps in [(np.float32, "+Sigmoid+Mul+Mul"), (np.float16, "")]:
            model = Model(dtype=dtype)
            y, _ = nbits(model, (2, 3), 64, 40, bias=model.random(40))
            y = model.op("Mul", model.op("Mul", y, model.op("Sigmoid", y)), model.input((2, 3, 40)))
            self.check(model, y, [NBITS + steps])

    def test_f16_is_taken_only_where_stock_keeps_f16(self):
        codes, scales = np.full((32, 1, 16), 0x99, np.uint8), np.full(32, 30, np.float16)
        for value, reshapes in (50, False), (1, True):
            model = Model(dtype=np.float16)
            x = model.op("Mul", model.input(np.full((1, 4, 32), value, np.float16)), 2.0)
            if reshapes:
                x = model.op("Reshape", x, [4, 32])
            y = model.op(NBITS, x, codes, scales, K=32, N=32, bits=4, block_size=32)
            self.check(model, model.op("Div", y, 1000.0), [NBITS] if reshapes else [])

    def test_reordered_blocks_are_left(self):
        model = Model()
        y, _ = nbits(model, (3,), 64, 40)
        model.nodes[0].input[4] = model.constant(np.arange(64, dtype=np.int32) % 2)
        self.check(model, y, [])


class DequantizedBlocksTest(ProviderTest):
    def model(self, dtype, has_zero_points, k=100, n=37):
        model = Model(opset=21)
        limits = ml_dtypes.iinfo(dtype)
        codes = model.rng.integers(limits.min, limits.max + 1, (k, n))
        zeros = model.rng.integers(limits.min, limits.max + 1, (4, n)) * has_zero_points
        scales = model.random(4, n, scale=0.02)
        given = zeros.astype(dtype) if has_zero_points else None
        w = model.op("DequantizeLinear", codes.astype(dtype), scales, given, axis=0, block_size=32)
        proto = model.finish(model.op("MatMul", model.input((5, k)), w))
        weights = (codes - zeros.repeat(32, 0)[:k]) * scales.repeat(32, 0)[:k]
        return model, proto, model.feeds["input0"] @ weights

    def test_the_session_chooses_the_accuracy(self):
        types = [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]
        for dtype, has_zero_points in itertools.product(types, [False, True]):
            with self.subTest(dtype=dtype, has_zero_points=has_zero_points):
                model, proto, exact = self.model(dtype, has_zero_points)
                session = kiln_session(proto)
                self.assertEqual(session.layers, ["DequantizeLinear+MatMul"])
                self.assertTrue(1e-4 < error(session, model, exact) < 1e-2)
                options = onnxruntime.SessionOptions()
                options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
                self.assertLess(error(kiln_session(proto, options=options), model, exact), 1e-6)
