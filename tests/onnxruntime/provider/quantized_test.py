"""Products and convolutions of bytes. Stock saturates u8 x s8 on AVX2, so NumPy is the judge."""

import dataclasses
import itertools
import os
import platform
import unittest
from unittest import mock

import numpy as np
import onnxruntime
from harness import Model, ProviderTest, kiln_session, stock_session

BYTES = [np.uint8, np.int8]
F32 = np.float32
Q, DQ = "QuantizeLinear", "DequantizeLinear"


@dataclasses.dataclass
class Coded:
    """A quantised tensor: its name in the model, and what it holds."""

    name: str
    codes: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    axis: int = 0

    def inputs(self):
        return self.name, self.scale, self.zero

    def _along_axis(self, values):
        return values.reshape(-1, *[1] * (self.codes.ndim - 1 - self.axis))

    def centred(self):
        return self.codes.astype(np.int64) - self._along_axis(self.zero)

    def real(self):
        return self.centred() * self._along_axis(self.scale).astype(np.float64)


def random_codes(model, dtype, shape):
    limits = np.iinfo(dtype)
    return np.asarray(model.rng.integers(limits.min, limits.max + 1, shape), dtype)


def activations(model, dtype, *shape, scale=0.03):
    codes = random_codes(model, dtype, shape)
    return Coded(model.input(codes), codes, F32(scale), random_codes(model, dtype, ()))


def weights(model, dtype, *shape, axis=None):
    """With a scale and a zero point for each index of `axis`, or else one of each."""
    codes = random_codes(model, dtype, shape)
    channels = () if axis is None else shape[axis]
    scale = np.asarray(model.rng.uniform(0.001, 0.002, channels), F32)
    zero = random_codes(model, dtype, channels)
    return Coded(model.constant(codes), codes, scale, zero, axis or 0)


def dequantize(model, x):
    return model.op(DQ, *x.inputs(), axis=x.axis)


def rounded(values, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(values) + zero, limits.min, limits.max).astype(zero.dtype)


def quantize(model, name, values, dtype):
    """With a range that clamps a few values at each end."""
    low, high = np.quantile(values, [0.02, 0.98])
    low, high = min(low, 0), max(high, 0)
    # A round share of the range would put many values at ties.
    scale = F32((high - low) / 254.713)
    zero = dtype(np.iinfo(dtype).min + round(-low / scale))
    return Coded(model.op(Q, name, scale, zero), rounded(values / scale, zero), scale, zero)


def convolve(x, w, group=1, stride=1, pad=1):
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    pairs = zip(
        np.split(windows[:, :, ::stride, ::stride], group, 1), np.split(w, group), strict=True
    )
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)


def geometry(group=1, stride=1, pad=1):
    return {"group": group, "strides": [stride] * 2, "pads": [pad] * 4}


def dynamically_quantized(x):
    low, high = min(x.min(), F32(0)), max(x.max(), F32(0))
    scale = (high - low) / F32(255) if high > low else F32(1)
    zero = np.uint8(np.rint(-low / scale))
    return Coded("", rounded(x / scale, zero), scale, zero)


def precise_session(proto):
    """One in which what Kiln takes does not depend on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.x64quantprecision", "1")
    return kiln_session(proto, options=options)


class QuantizedTest(ProviderTest):
    def run_as(self, model, output, layers, is_precise=True):
        """Gives the output, once Kiln has taken these layers. Their nodes may be in any order."""
        session = (precise_session if is_precise else kiln_session)(model.finish(output))
        short = [layer.replace(DQ, "DQ").replace("+" + Q, "+Q") for layer in session.layers]
        self.assertCountEqual(
            [sorted(layer.replace("com.microsoft.", "").split("+")) for layer in short],
            [sorted(layer.split("+")) for layer in layers],
            "\n".join(session.log),
        )
        self.log = session.log
        return session.run(None, model.feeds)[0]

    def assert_nearly_equal(self, actual, expected):
        """A value that lies within float error of a tie may round the other way."""
        self.assertEqual((actual.shape, actual.dtype), (expected.shape, expected.dtype))
        differences = np.abs(actual.astype(int) - expected)
        self.assertLessEqual(differences.max(), 2)
        self.assertLess(np.mean(differences > 0), 0.005)


class IntegerOperatorsTest(QuantizedTest):
    def test_matmul_integer_is_exact(self):
        for a_type, w_type, axis in itertools.product(BYTES, BYTES, [None, 1]):
            for rows in [(), (1,), (2, 33), (0,)]:
                with self.subTest(a=a_type, w=w_type, axis=axis, rows=rows):
                    model = Model()
                    a = activations(model, a_type, *rows, 70)
                    w = weights(model, w_type, 70, 37, axis=axis)
                    zero = model.input(a.zero) if axis else a.zero
                    y = model.op("MatMulInteger", a.name, w.name, zero, w.zero)
                    expected = (a.centred() @ w.centred()).astype(np.int32)
                    self.assert_close(self.run_as(model, y, ["MatMulInteger"]), expected)

    def test_extreme_bytes_do_not_saturate(self):
        model = Model()
        a = model.input(np.full((8, 512), 255, np.uint8))
        y = model.op("MatMulInteger", a, np.full((512, 16), -128, np.int8))
        self.assertTrue(
            np.all(self.run_as(model, y, ["MatMulInteger"], is_precise=False) == -128 * 255 * 512)
        )

    def test_conv_integer_is_exact(self):
        for a_type, w_type, group in itertools.product(BYTES, BYTES, [1, 2, 8]):
            with self.subTest(a=a_type, w=w_type, group=group):
                model = Model()
                x = activations(model, a_type, 2, 8, 9, 7)
                w = weights(model, w_type, 24, 8 // group, 3, 3)
                zero = model.input(x.zero)
                y = model.op("ConvInteger", x.name, w.name, zero, w.zero, **geometry(group, 2))
                expected = convolve(x.centred(), w.centred(), group, 2).astype(np.int32)
                self.assert_close(self.run_as(model, y, ["ConvInteger"]), expected)

    def test_qlinear_matmul_is_exact(self):
        for a_type, w_type, axis in itertools.product(BYTES, BYTES, [None, 1]):
            with self.subTest(a=a_type, w=w_type, axis=axis):
                model = Model()
                a = activations(model, a_type, 3, 11, 70)
                w = weights(model, w_type, 70, 37, axis=axis)
                scale, zero = F32(0.2), a_type(77)
                y = model.op("QLinearMatMul", *a.inputs(), *w.inputs(), scale, zero)
                sums = (a.centred() @ w.centred()).astype(F32)
                expected = rounded(sums * (a.scale * w.scale / scale), zero)
                self.assert_close(self.run_as(model, y, ["QLinearMatMul"]), expected)

    def test_qlinear_conv_is_exact(self):
        for dtype, axis, group in itertools.product(BYTES, [None, 0], [1, 20]):
            with self.subTest(dtype=dtype, axis=axis, group=group):
                model = Model()
                x = activations(model, dtype, 2, 20, 9, 7)
                w = weights(model, np.int8, 40, 20 // group, 3, 3, axis=axis)
                bias = model.rng.integers(-9999, 9999, 40, np.int32)
                scale, zero = F32(0.1), dtype(77)
                inputs = (*x.inputs(), *w.inputs(), scale, zero, bias)
                y = model.op("QLinearConv", *inputs, **geometry(group))
                sums = convolve(x.centred(), w.centred(), group) + bias[:, None, None]
                ratio = np.reshape(x.scale * w.scale / scale, (-1, 1, 1))
                expected = rounded(sums.astype(F32) * ratio, zero)
                self.assert_close(self.run_as(model, y, ["QLinearConv"]), expected)

    def test_qgemm(self):
        for trans_a, trans_b, gives_codes in itertools.product([0, 1], repeat=3):
            with self.subTest(trans_a=trans_a, trans_b=trans_b, gives_codes=gives_codes):
                model = Model()
                a = activations(model, np.uint8, *((70, 9) if trans_a else (9, 70)))
                w = weights(model, np.int8, *((37, 70) if trans_b else (70, 37)), axis=1 - trans_b)
                bias = model.rng.integers(-9999, 9999, 37, np.int32)
                coding = (F32(0.1), np.uint8(77)) if gives_codes else ()
                inputs = (*a.inputs(), *w.inputs(), bias, *coding)
                y = model.op(
                    "com.microsoft.QGemm", *inputs, alpha=0.5, transA=trans_a, transB=trans_b
                )
                left = a.centred().T if trans_a else a.centred()
                sums = (left @ (w.centred().T if trans_b else w.centred()) + bias).astype(F32)
                scale = F32(0.5) * a.scale * w.scale
                expected = (
                    rounded(sums * (scale / coding[0]), coding[1]) if coding else sums * scale
                )
                self.assert_close(self.run_as(model, y, ["QGemm"]), expected)

    def test_qlinear_add_joins_the_product(self):
        for dtype, is_left, is_bias in itertools.product(BYTES, [False, True], [False, True]):
            with self.subTest(dtype=dtype, is_left=is_left, is_bias=is_bias):
                model = Model()
                a, w = activations(model, dtype, 40, 70), weights(model, np.int8, 70, 37)
                term = weights(model, dtype, 37) if is_bias else activations(model, dtype, 40, 37)
                scale, zero = F32(0.0713), dtype(77)
                y = model.op("QLinearMatMul", *a.inputs(), *w.inputs(), scale, zero)
                # The sum reads the codes by a scale and a zero point of its own.
                y = Coded(y, rounded(a.real() @ w.real() / scale, zero), F32(0.0531), dtype(60))
                pair = (*y.inputs(), *term.inputs()) if is_left else (*term.inputs(), *y.inputs())
                total = model.op("com.microsoft.QLinearAdd", *pair, F32(0.0917), zero)
                expected = rounded((y.real() + term.real()) / 0.0917, zero)
                actual = self.run_as(model, total, ["QLinearMatMul+QLinearAdd"])
                self.assert_nearly_equal(actual, expected)

    def test_what_varies_or_could_overflow_is_left(self):
        model = Model()
        a, w = activations(model, np.uint8, 4, 64), weights(model, np.uint8, 64, 16)
        rest = (*w.inputs(), F32(0.1), a.zero)
        varying = model.op("QLinearMatMul", a.name, model.input(np.asarray(a.scale)), a.zero, *rest)
        long = activations(model, np.uint8, 1, 40000)
        deep = model.op("MatMulInteger", long.name, np.ones((40000, 2), np.uint8))
        log = "\n".join(self.check(model, [varying, deep], []).log)
        self.assertIn("one constant scale", log)
        self.assertIn("could overflow", log)


class DynamicTest(QuantizedTest):
    def test_products_share_a_quantiser(self):
        model = Model()
        x = model.input((2, 19, 70), "free")
        codes, scale, zero = model.op("DynamicQuantizeLinear", x, outputs=3)
        a = dynamically_quantized(model.feeds[x])
        y, expected = model.input((2, 19, 37), "free"), model.feeds["input1"]
        for dtype, axis in [(np.int8, None), (np.uint8, 1), (np.int8, 1)]:
            w, bias = weights(model, dtype, 70, 37, axis=axis), model.random(37)
            sums = model.op("Cast", model.op("MatMulInteger", codes, w.name, zero, w.zero), to=1)
            product = model.op("Mul", sums, model.op("Mul", scale, w.scale))
            y = model.op("Relu", model.op("Add", model.op("Add", bias, product), y))
            expected = np.maximum(a.real() @ w.real() + bias + expected, 0)
        actual = self.run_as(model, y, 3 * ["MatMulInteger+Cast+Mul+Add+Add+Relu"])
        self.assert_close(actual, expected.astype(F32))

    def test_dynamic_quantize_matmul(self):
        makers = [lambda x: x, np.abs, lambda x: -np.abs(x), np.zeros_like]
        for make, dtype, rows in itertools.product(makers, BYTES, [1, 900]):
            with self.subTest(dtype=dtype, rows=rows):
                model = Model()
                values = make(model.random(1, rows, 70))
                w, bias = weights(model, dtype, 70, 37, axis=1), model.random(37)
                operator = "com.microsoft.DynamicQuantizeMatMul"
                y = model.op(operator, model.input(values), *w.inputs(), bias)
                y = model.op("Add", y, model.input((1, rows, 37)))
                product = dynamically_quantized(values).real() @ w.real()
                expected = (product + bias + model.feeds["input1"]).astype(F32)
                self.assert_close(self.run_as(model, y, ["DynamicQuantizeMatMul+Add"]), expected)

    def test_matmul_integer_to_float(self):
        for dtype, is_constant in itertools.product(BYTES, [False, True]):
            with self.subTest(dtype=dtype, is_constant=is_constant):
                model = Model()
                a, w = activations(model, dtype, 2, 9, 70), weights(model, np.int8, 70, 37, axis=1)
                given = model.constant if is_constant else model.input
                scale, zero, bias = given(np.asarray(a.scale)), given(a.zero), model.random(37)
                inputs = (a.name, w.name, scale, w.scale, zero, w.zero, bias)
                y = model.op("com.microsoft.MatMulIntegerToFloat", *inputs)
                expected = (a.real() @ w.real() + bias).astype(F32)
                self.assert_close(self.run_as(model, y, ["MatMulIntegerToFloat"]), expected)


def qdq_conv(model, x, channels, dtype, group=1):
    """Gives the float result, and its value."""
    w = weights(model, np.int8, channels, x.codes.shape[1] // group, 3, 3, axis=0)
    codes = model.rng.integers(-9999, 9999, channels, np.int32)
    bias = Coded(model.constant(codes), codes, x.scale * w.scale, np.zeros(channels, np.int32))
    y = model.op("Conv", *(dequantize(model, each) for each in (x, w, bias)), **geometry(group))
    values = convolve(x.real(), w.real(), group) + bias.real()[:, None, None]
    return quantize(model, y, values, dtype)


class QdqTest(QuantizedTest):
    def test_matmul(self):
        for a_type, w_type, axis in itertools.product(BYTES, BYTES, [None, 1]):
            with self.subTest(a=a_type, w=w_type, axis=axis):
                model = Model()
                a = activations(model, a_type, 3, 11, 70)
                w = weights(model, w_type, 70, 37, axis=axis)
                y = model.op("MatMul", dequantize(model, a), dequantize(model, w))
                values = a.real() @ w.real()
                self.assert_close(self.run_as(model, y, ["DQ+DQ+MatMul"]), values.astype(F32))
                y = model.op("Clip", y, -1.0, 6.0)
                y = quantize(model, y, np.clip(values, -1, 6), a_type)
                actual = self.run_as(model, y.name, ["DQ+DQ+MatMul+Clip+Q"])
                self.assert_nearly_equal(actual, y.codes)

    def test_a_bias_of_gemm_may_have_any_scale(self):
        for factor, beta in [(1, 1.0), (3, 1.0), (1, 0.5)]:
            with self.subTest(factor=factor, beta=beta):
                model = Model()
                a, w = activations(model, np.int8, 9, 70), weights(model, np.int8, 37, 70, axis=0)
                codes = model.rng.integers(-99999, 99999, 37, np.int32)
                bias = Coded(model.constant(codes), codes, factor * a.scale * w.scale, 0 * codes)
                inputs = [dequantize(model, each) for each in (a, w, bias)]
                y = model.op("Gemm", *inputs, transB=1, beta=beta)
                expected = (a.real() @ w.real().T + beta * bias.real()).astype(F32)
                self.assert_close(self.run_as(model, y, ["DQ+DQ+DQ+Gemm"]), expected)

    def test_scales_along_the_depth_are_left(self):
        model = Model()
        a, w = activations(model, np.uint8, 9, 32), weights(model, np.uint8, 32, 32, axis=0)
        y = model.op("Gemm", dequantize(model, a), dequantize(model, w), alpha=2.0)
        self.assertEqual(kiln_session(model.finish(y)).layers, [])

    def test_a_residual_block_is_two_layers(self):
        for dtype, group in itertools.product(BYTES, [1, 20]):
            with self.subTest(dtype=dtype, group=group):
                model = Model()
                x = activations(model, dtype, 2, 20, 9, 7)
                y = qdq_conv(model, qdq_conv(model, x, 20, dtype, group), 20, dtype)
                total = model.op("Add", dequantize(model, x), dequantize(model, y))
                total = quantize(model, total, x.real() + y.real(), dtype)
                layers = ["DQ+DQ+DQ+Conv+Q", "DQ+DQ+DQ+Conv+Q+DQ+DQ+Add+Q"]
                self.assert_nearly_equal(self.run_as(model, total.name, layers), total.codes)

    def test_a_chain_may_be_longer_than_an_epilogue(self):
        for length, quantizes in itertools.product(range(1, 9), [False, True]):
            with self.subTest(length=length, quantizes=quantizes):
                model = Model()
                a, w = activations(model, np.int8, 40, 70), weights(model, np.uint8, 70, 37, axis=1)
                y = model.op("MatMul", dequantize(model, a), dequantize(model, w))
                values = a.real() @ w.real()
                for _ in range(length):
                    if quantizes:
                        coded = quantize(model, y, values, np.int8)
                        y, values = dequantize(model, coded), coded.real()
                    term = activations(model, np.int8, 40, 37)
                    y, values = model.op("Add", y, dequantize(model, term)), values + term.real()
                y = quantize(model, y, values, np.int8)
                actual = kiln_session(model.finish(y.name)).run(None, model.feeds)[0]
                self.assert_nearly_equal(actual, y.codes)

    def test_quantised_weights_alone_are_as_close_as_stock(self):
        for op, dtype, axis in itertools.product(["MatMul", "Gemm"], BYTES, [None, 1]):
            with self.subTest(op=op, dtype=dtype, axis=axis):
                model = Model()
                x, w = model.input((9, 100)), weights(model, dtype, 100, 37, axis=axis)
                bias = [model.random(37)] if op == "Gemm" else []
                y = model.op(op, x, dequantize(model, w), *bias)
                expected = model.feeds[x] @ w.real() + sum(bias)
                error = np.linalg.norm(self.run_as(model, y, [f"DQ+{op}"]) - expected)
                stock = stock_session(model.finish(y)).run(None, model.feeds)[0]
                self.assertLess(error, 1.2 * np.linalg.norm(stock - expected))


@unittest.skipUnless(platform.machine() == "x86_64", "only x86 has a saturating product")
@mock.patch.dict(os.environ, KILN_ISA="avx2")
class WithoutVnniTest(QuantizedTest):
    def test_an_integer_operator_is_taken_if_it_could_saturate(self):
        for weight, layers in [(64, []), (-64, []), (65, ["MatMulInteger"])]:
            with self.subTest(weight=weight):
                model = Model()
                a = model.input(np.full((8, 512), 255, np.uint8))
                y = model.op("MatMulInteger", a, np.full((512, 16), weight, np.int8))
                sums = self.run_as(model, y, layers, is_precise=False)
                self.assertTrue(np.all(sums == weight * 255 * 512))

    def test_qdq_of_u8_and_s8_is_left_whole(self):
        model = Model()
        x = qdq_conv(model, activations(model, np.uint8, 1, 3, 8, 8), 16, np.uint8)
        y = model.op("MaxPool", dequantize(model, x), kernel_shape=[2, 2], strides=[2, 2])
        y = model.op(DQ, model.op(Q, y, x.scale, x.zero), x.scale, x.zero)
        y = model.op("MatMul", y, dequantize(model, weights(model, np.int8, 4, 16)))
        self.run_as(model, y, [], is_precise=False)
        self.assertEqual(sum("without VNNI" in line for line in self.log), 2)
