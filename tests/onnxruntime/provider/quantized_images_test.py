"""What lies between the convolutions of quantised models keeps their images channels last."""

import itertools

import numpy as np
from harness import Model
from quantized_test import (
    BYTES,
    F32,
    Coded,
    Q,
    QuantizedTest,
    activations,
    convolve,
    dequantize,
    dynamically_quantized,
    geometry,
    precise_session,
    qdq_conv,
    quantize,
    rounded,
    weights,
)

CONV = "DQ+DQ+DQ+Conv+Q"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def pooled(x):
    n, c, height, width = x.shape
    return x.reshape(n, c, height // 2, 2, width // 2, 2).max((3, 5))


def qlinear_conv(model, x, channels):
    w = weights(model, np.int8, channels, x.codes.shape[1], 3, 3, axis=0)
    values = convolve(x.real(), w.real())
    scale, zero = F32(np.abs(values).max() / 100), x.zero.dtype.type(model.rng.integers(90))
    name = model.op("QLinearConv", *x.inputs(), *w.inputs(), scale, zero, **geometry())
    return Coded(name, rounded(values / scale, zero), scale, zero)


def qlinear(model, op, values, *inputs, scale, zero):
    inputs = [part for x in inputs for part in x.inputs()]
    scale = F32(scale)
    arguments = [scale, zero, *inputs] if op == "Concat" else [*inputs, scale, zero]
    attributes = {"Concat": {"axis": 1}, "GlobalAveragePool": {"channels_last": 0}}.get(op, {})
    name = model.op(f"com.microsoft.QLinear{op}", *arguments, **attributes)
    return Coded(name, rounded(values / scale, zero), scale, zero)


class BetweenCodesTest(QuantizedTest):
    def check_codes(self, model, y, layers):
        self.assert_nearly_equal(self.run_as(model, y.name, layers), y.codes)
        first = [line for line in self.log if "takes" in line and "Conv" in line][0]
        self.assertIn("channels last", first)

    def test_qdq_nodes_that_choose_elements(self):
        choices = {
            "MaxPool": ([], {"kernel_shape": [2, 2], "strides": [2, 2]}, pooled),
            "Resize": ([None, [1.0, 1.0, 2.0, 1.0]], {}, lambda x: x.repeat(2, 2)),
            "Slice": ([[4], [16], [1]], {}, lambda x: x[:, 4:16]),
        }
        for dtype, (op, (inputs, attributes, choose)) in itertools.product(BYTES, choices.items()):
            with self.subTest(dtype=dtype, op=op):
                model = Model()
                x = qdq_conv(model, activations(model, dtype, 2, 3, 8, 10), 20, dtype)
                y = model.op(op, dequantize(model, x), *inputs, **attributes)
                y = Coded(model.op(Q, y, x.scale, x.zero), choose(x.codes), x.scale, x.zero)
                self.check_codes(model, qdq_conv(model, y, 8, dtype), [CONV, f"DQ+{op}+Q", CONV])

    def test_qdq_concat_changes_scales(self):
        for dtype, axis in itertools.product(BYTES, [1, 3]):
            with self.subTest(dtype=dtype, axis=axis):
                model = Model()
                x = activations(model, dtype, 2, 20, 8, 10)
                parts = [qdq_conv(model, x, 20, dtype), x]
                y = model.op("Concat", *(dequantize(model, part) for part in parts), axis=axis)
                y = quantize(model, y, np.concatenate([each.real() for each in parts], axis), dtype)
                self.check_codes(
                    model, qdq_conv(model, y, 8, dtype), [CONV, "DQ+DQ+Concat+Q", CONV]
                )

    def test_qdq_squeeze_and_excite(self):
        for dtype in BYTES:
            with self.subTest(dtype=dtype):
                model = Model()
                x = qdq_conv(model, activations(model, dtype, 2, 3, 8, 10), 20, dtype)
                means = x.real().mean((2, 3), keepdims=True)
                gate = model.op("GlobalAveragePool", dequantize(model, x))
                gate = qdq_conv(model, quantize(model, gate, means, dtype), 20, dtype)
                name = model.op("Sigmoid", dequantize(model, gate))
                gate = quantize(model, name, sigmoid(gate.real()), dtype)
                y = model.op("Mul", dequantize(model, gate), dequantize(model, x))
                y = quantize(model, y, gate.real() * x.real(), dtype)
                # A gate's codes are read as they are only if they start from zero.
                product = "DQ+DQ+Mul+Q" if dtype == np.uint8 else "DQ+Mul+Q"
                layers = [CONV, "DQ+GlobalAveragePool+Q", f"{CONV}+DQ+Sigmoid+Q", product, CONV]
                self.check_codes(model, qdq_conv(model, y, 8, dtype), layers)

    def test_qdq_silu_is_a_table(self):
        for dtype in BYTES:
            with self.subTest(dtype=dtype):
                model = Model()
                x = qdq_conv(model, activations(model, dtype, 2, 3, 8, 10), 20, dtype)
                name = model.op("Sigmoid", dequantize(model, x))
                gate = quantize(model, name, sigmoid(x.real()), dtype)
                y = model.op("Mul", dequantize(model, x), dequantize(model, gate))
                y = quantize(model, y, gate.real() * x.real(), dtype)
                layers = [CONV, "DQ+Sigmoid+Q+DQ+DQ+Mul+Q", CONV]
                z = qdq_conv(model, y, 8, dtype)
                self.check_codes(model, z, layers)
                # As an output too, its result is channels first.
                session = precise_session(model.finish(y.name, z.name))
                self.assertEqual(len(session.layers), 3)
                self.assert_nearly_equal(session.run(None, model.feeds)[0], y.codes)

    def test_qlinear_operators(self):
        model = Model()
        zero = np.uint8(0)
        x = qlinear_conv(model, activations(model, np.uint8, 2, 3, 8, 10), 20)
        gate = qlinear(model, "Sigmoid", sigmoid(x.real()), x, scale=1 / 255, zero=zero)
        y = qlinear(model, "Mul", x.real() * gate.real(), gate, x, scale=0.0113, zero=zero + 30)
        gate = qlinear(model, "Sigmoid", sigmoid(y.real()), y, scale=1 / 255, zero=zero)
        y = qlinear(model, "Mul", x.real() * gate.real(), x, gate, scale=0.0173, zero=zero + 90)
        y = qlinear(model, "Add", x.real() + y.real(), x, y, scale=0.0317, zero=zero + 70)
        both = np.concatenate([y.real(), x.real()], 1)
        y = qlinear(model, "Concat", both, y, x, scale=y.scale, zero=y.zero)
        name = model.op("MaxPool", y.name, kernel_shape=[2, 2], strides=[2, 2])
        y = qlinear_conv(model, Coded(name, pooled(y.codes), y.scale, y.zero), 24)
        between = ["QLinearSigmoid+QLinearMul", "QLinearMul+QLinearAdd", "QLinearConcat", "MaxPool"]
        layers = ["QLinearConv", *between, "QLinearConv"]
        self.check_codes(model, y, layers)
        means = y.real().mean((2, 3), keepdims=True)
        y = qlinear(model, "GlobalAveragePool", means, y, scale=y.scale * 0.377, zero=y.zero)
        self.check_codes(model, y, [*layers, "QLinearGlobalAveragePool"])

    def test_qlinear_average_pool(self):
        for dtype, counts_padding in itertools.product(BYTES, [0, 1]):
            with self.subTest(dtype=dtype, counts_padding=counts_padding):
                model = Model()
                x = qlinear_conv(model, activations(model, dtype, 2, 3, 8, 10), 20)
                scale, zero, box = x.scale * F32(0.613), dtype(50), np.ones((20, 1, 3, 3))
                counts = 9 if counts_padding else convolve(np.ones(x.codes.shape), box, 20, 2)
                codes = rounded(convolve(x.real(), box, 20, 2) / counts / scale, zero)
                window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
                operator = "com.microsoft.QLinearAveragePool"
                y = model.op(
                    operator, *x.inputs(), scale, zero, count_include_pad=counts_padding, **window
                )
                layers = ["QLinearConv", "QLinearAveragePool"]
                self.check_codes(model, Coded(y, codes, scale, zero), layers)

    def test_dynamic_quantisers_stay_with_onnx_runtime(self):
        model = Model()
        y = model.input((1, 3, 8, 10))
        values = model.feeds[y]
        for channels in [20, 8]:
            x = dynamically_quantized(values)
            w = weights(model, np.uint8, channels, values.shape[1], 3, 3)
            codes, scale, zero = model.op("DynamicQuantizeLinear", y, outputs=3)
            sums = model.op("ConvInteger", codes, w.name, zero, w.zero, **geometry())
            y = model.op("Mul", model.op("Cast", sums, to=1), model.op("Mul", scale, w.scale))
            values = convolve(x.centred(), w.centred()).astype(F32) * (x.scale * w.scale)
        self.assert_close(self.run_as(model, y, 2 * ["ConvInteger+Cast+Mul"]), values)
        self.assertIn("channels last", self.log[0])

    def test_an_image_is_channels_first_where_that_shows(self):
        for by_channel in [False, True]:
            with self.subTest(by_channel=by_channel):
                model = Model()
                x = qdq_conv(model, activations(model, np.uint8, 2, 3, 8, 10), 20, np.uint8)
                if by_channel:
                    scales = np.linspace(0.01, 0.02, 20, dtype=F32)
                    x = Coded(x.name, x.codes, scales, np.arange(20, dtype=np.uint8), axis=1)
                y = dequantize(model, x)
                mean = model.op("GlobalAveragePool", y)
                if by_channel:
                    y, expected = mean, x.real().mean((2, 3), keepdims=True)
                else:
                    y, expected = model.op("Sub", y, mean), x.real()
                    y = model.op("Flatten", model.op("Softsign", y))
                    expected = expected - expected.mean((2, 3), keepdims=True)
                    expected = (expected / (1 + np.abs(expected))).reshape(2, -1)
                self.assert_close(self.run_as(model, y, [CONV]), expected.astype(F32), 1e-2)
