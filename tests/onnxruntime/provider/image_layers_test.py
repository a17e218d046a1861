"""The layers that keep images channels last between convolutions."""

import itertools

import numpy as np
import onnx
from conv_test import conv
from harness import Model, ProviderTest, captured_log, kiln_session, stock_session

# It has every size of block that the loops over channels take.
CHANNELS = 47


def image(model, sizes=(9, 10), channels=CHANNELS, shape="free"):
    return conv(model, model.input((2, 3, *sizes), shape), 3, channels, (1,) * len(sizes))


def head(model, x, channels=CHANNELS, axes=2):
    return conv(model, x, channels, 5, (1,) * axes)


class BetweenTest(ProviderTest):
    def check_between(self, op, *inputs, sizes=(9, 10), channels=CHANNELS, opset=19, **attributes):
        model = Model(opset)
        y = model.op(op, image(model, sizes), *inputs, **attributes)
        with self.subTest(op=op, inputs=inputs, opset=opset, **attributes):
            self.check(model, head(model, y, channels, len(sizes)), ["Conv", op, "Conv"])


class SurprisesTest(BetweenTest):
    def test_an_image_may_be_empty(self):
        for axis, shape in itertools.product(range(3), ["fixed", "free"]):
            with self.subTest(axis=axis, shape=shape):
                model = Model()
                x = image(model, shape=shape)
                empty = model.op("Relu", model.op("Slice", x, [0], [0], [axis]))
                y = head(model, model.op("Concat", empty, x, axis=axis))
                self.check(model, y, ["Conv", "Slice", "Relu", "Concat", "Conv"])

    def test_the_maximum_of_no_pixels_is_minus_infinity(self):
        model = Model()
        empty = model.op("Slice", image(model, shape="free"), [0], [0], [2])
        y = model.op("ReduceMax", empty, axes=[2, 3])
        self.check(model, y, ["Conv", "Slice", "ReduceMax"])

    def test_a_pruned_model_may_still_declare_its_old_channels(self):
        model = Model()
        x = image(model)
        part = model.op("Slice", x, [0], model.input(np.array([4])), [1])
        parts = [model.op("Tanh", part), model.op("Relu", head(model, x))]
        proto = model.finish(head(model, model.op("Concat", *parts, axis=1), 9))
        for name in part, parts[0]:
            stale = onnx.helper.make_tensor_value_info(name, 1, ["n", 6, "h", "w"])
            proto.graph.value_info.append(stale)
        session = kiln_session(proto)
        self.assertEqual(session.layers[1:4], ["Slice", "Tanh", "Conv+Relu+Concat"])
        expected = stock_session(proto).run(None, model.feeds)
        self.assert_close(session.run(None, model.feeds)[0], expected[0])

    def test_a_vector_of_channels_is_no_image(self):
        for op, inputs in ("Pad", [[0, 1, 0, 4]]), ("Resize", [None, np.float32([1, 2])]):
            with self.subTest(op):
                model = Model()
                x = image(model, (2, 10), channels=5)
                y = model.op(op, model.op("ReduceMean", x, axes=[2, 3], keepdims=0), *inputs)
                y = model.op("Add", head(model, x, 5), y)
                self.check(model, y, ["Conv", "ReduceMean", "Conv+Add"])

    def test_a_backward_slice_may_end_at_either_extreme(self):
        for end in 2**63 - 1, 2**31 - 1, -(2**63):
            self.check_between("Slice", [-1], [end], [3], [-1])


class PoolingTest(BetweenTest):
    def test_windows(self):
        geometries = [
            {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
            {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [0, 2, 1, 0]},
            {"kernel_shape": [1, 4], "strides": [3, 4]},
            {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
            {"kernel_shape": [4, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        ]
        for geometry, ceil, opset in itertools.product(geometries, [0, 1], [17, 19]):
            self.check_between("MaxPool", ceil_mode=ceil, opset=opset, **geometry)
            for counts in [0, 1]:
                rules = {"ceil_mode": ceil, "count_include_pad": counts}
                self.check_between("AveragePool", opset=opset, **rules, **geometry)

    def test_a_window_that_is_larger_than_the_image(self):
        for op in ["MaxPool", "AveragePool"]:
            self.check_between(op, kernel_shape=[10, 11], strides=[2, 2])

    def test_dilations_on_one_to_three_axes(self):
        for op, axes in itertools.product(["MaxPool", "AveragePool"], [1, 2, 3]):
            self.check_between(
                op,
                sizes=(9, 7, 8)[:axes],
                kernel_shape=[3, 2, 2][:axes],
                dilations=[2, 3, 1][:axes],
                pads=[1] * 2 * axes,
            )

    def test_whole_axes(self):
        for sizes in [(30,), (9, 10), (3, 4, 5)]:
            self.check_between("GlobalAveragePool", sizes=sizes)
            self.check_between("GlobalMaxPool", sizes=sizes)
        self.check_between("ReduceMean", [-1, -2])
        self.check_between("ReduceMean", axes=[2], opset=17)
        self.check_between("ReduceMax", [3])
        model = Model()
        y = model.op("ReduceMean", image(model), axes=[2, 3], keepdims=0)
        self.check(model, y, ["Conv", "ReduceMean"])

    def test_threads_share_a_large_image_that_leaves_channels_first(self):
        model = Model()
        x = image(model, (61, 67))
        y = model.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
        layers = ["Conv", "MaxPool", "GlobalAveragePool"]
        self.check(model, [y, model.op("GlobalAveragePool", x)], layers)

    def test_indices_and_means_of_channels_are_left(self):
        model = Model()
        outputs = model.op("MaxPool", image(model), kernel_shape=[2, 2], outputs=2)
        mean = model.op("ReduceMean", image(model), axes=[1])
        self.check(model, [*outputs, head(model, mean, 1)], ["Conv"] * 3)


class ResizeTest(BetweenTest):
    def test_modes(self):
        roundings = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
        modes = [{"mode": "linear"}, *({"nearest_mode": name} for name in roundings)]
        sources = ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
        targets = [
            ([1.0, 1.0, 2.0, 0.5],),
            ([1.0, 1.0, 1.05, 1.7],),
            (None, [2, CHANNELS, 1, 25]),
        ]
        for mode, source, target in itertools.product(modes, sources, targets):
            self.check_between(
                "Resize", None, *target, coordinate_transformation_mode=source, **mode
            )

    def test_old_operator_sets(self):
        for mode in ["nearest", "linear"]:
            self.check_between("Upsample", opset=7, scales=[1.0, 1.0, 2.0, 3.0], mode=mode)
            self.check_between("Upsample", [1.0, 1.0, 2.0, 1.5], opset=9, mode=mode)
            self.check_between("Resize", [1.0, 1.0, 0.7, 1.5], opset=10, mode=mode)

    def test_other_axes(self):
        self.check_between("Resize", None, [1.0, 1.0, 2.5], sizes=(9,), mode="linear")
        self.check_between(
            "Resize", None, [1.0, 1.0, 2.0, 2.0, 2.0], sizes=(3, 4, 5), mode="linear"
        )
        self.check_between("Resize", None, [2.0, 2.0], axes=[0, 1], channels=2 * CHANNELS)
        self.check_between("Resize", None, [1.0] * 4)

    def test_sizes_that_another_image_gives(self):
        model = Model()
        skip = image(model)
        up = model.op("Resize", image(model, (4, 6)), None, None, model.op("Shape", skip))
        y = head(model, model.op("Add", model.op("Relu", up), up))
        self.check(model, y, ["Conv", "Conv", "Resize", "Relu+Add", "Conv"])

    def test_padding(self):
        for mode in ["reflect", "edge"]:
            self.check_between("Pad", [0, 0, 3, 1, 0, 0, 0, 2], mode=mode)
            self.check_between("Pad", [0, 0, -2, 1, 0, 0, 3, -2], mode=mode)
        self.check_between("Pad", [1, 2, 3, -1], 0.5, [1, -1], channels=CHANNELS + 4)
        self.check_between("Pad", pads=[0, 0, 3, 1, 0, 0, 0, 2], value=2.0, opset=10)


class RearrangingTest(BetweenTest):
    def test_concat_of_images_in_both_orders(self):
        for axis, sizes in itertools.product([0, 1, -1], [(3, 4), (61, 67)]):
            model = Model()
            x, plain = image(model, sizes), model.input((2, CHANNELS, *sizes))
            y = model.op("Concat", x, plain, x, model.random(2, CHANNELS, *sizes), axis=axis)
            y = head(model, y, CHANNELS * (4 if axis == 1 else 1))
            self.check(model, y, ["Conv", "Concat", "Conv"])

    def test_convolutions_write_straight_into_a_concat(self):
        for sizes, leaves in itertools.product([(4, 6), (40, 62)], [False, True]):
            model = Model()
            x = image(model, sizes, 32)
            small = image(model, (sizes[0] // 2, sizes[1] // 2), 8)
            parts = [
                model.op("Add", conv(model, x, 32, 32, pads=[1] * 4), x),
                x,
                conv(model, x, 32, 32, pads=[1] * 4, group=32),
                model.op("ConvTranspose", small, model.random(8, 7, 2, 2), strides=[2, 2]),
            ]
            y = model.op("Concat", *parts, axis=1)
            outputs = [head(model, y, 103), *[y] * leaves]
            proto = model.finish(*outputs)
            (joined,) = (name for name in kiln_session(proto).layers if name != "Conv")
            self.assertCountEqual(
                joined.split("+"), ["Conv", "Add", "Conv", "ConvTranspose", "Concat"]
            )
            for fast_math in [False, True]:
                self.check(model, outputs, ["Conv"] * 3 + [joined], 1e-4, fast_math=fast_math)

    def test_images_of_different_sizes_cannot_be_concatenated(self):
        for axis in [0, 1]:
            model = Model()
            y = model.op("Concat", image(model, (4, 6)), image(model, (6, 4)), axis=axis)
            session = kiln_session(model.finish(head(model, y, CHANNELS * (1 + axis))))
            with captured_log(), self.assertRaisesRegex(Exception, "Concat's inputs differ"):
                session.run(None, model.feeds)

    def test_split(self):
        for opset, inputs, attributes in [
            (11, [], {"split": [16, 16, 15]}),
            (13, [[16, 16, 15]], {}),
            (18, [], {"num_outputs": 3}),
        ]:
            model = Model(opset)
            a, _, c = model.op("Split", image(model), *inputs, outputs=3, axis=1, **attributes)
            self.check(model, [a, head(model, c, 15)], ["Conv", "Split", "Conv"])

    def test_slice(self):
        most = np.iinfo(np.int64).max
        self.check_between("Slice", [7], [most], [1], channels=40)
        self.check_between("Slice", [1, -3], [-1, -most], [-1, 2], [2, -1])
        self.check_between("Slice", [100, -100], [2, -100], [2, 3], [-3, -1])
        self.check_between("Slice", starts=[1, 0], ends=[2, 8], channels=8, opset=9)

    def test_depth_to_space(self):
        for mode, leaves in itertools.product(["DCR", "CRD"], [False, True]):
            model = Model()
            y = model.op("DepthToSpace", image(model, (41, 50), 45), blocksize=3, mode=mode)
            self.check(model, [head(model, y, 5), *[y] * leaves], ["Conv", "DepthToSpace", "Conv"])

    def test_a_model_that_keeps_channels_last_itself(self):
        model = Model()
        x = model.op("Transpose", model.input((2, 9, 10, 3)), perm=[0, 3, 1, 2])
        y = model.op("Transpose", conv(model, x, 3, 8), perm=[0, 2, 3, 1])
        self.check(model, y, ["Transpose", "Conv", "Transpose"])


class ElementwiseTest(ProviderTest):
    def test_squeeze_and_excite(self):
        model = Model()
        x = image(model)
        gate = conv(model, model.op("GlobalAveragePool", x), CHANNELS, CHANNELS, (1, 1))
        y = model.op("Relu", model.op("Mul", model.op("Sigmoid", gate), x))
        layers = ["Conv", "GlobalAveragePool", "Conv+Sigmoid", "Mul+Relu", "Conv"]
        self.check(model, head(model, y), layers)

    def test_normalisation_before_a_convolution(self):
        model = Model()
        x = image(model)
        vectors = [np.abs(model.random(CHANNELS)) + 0.1 for _ in range(4)]
        y = model.op("Relu", model.op("BatchNormalization", x, *vectors))
        y = model.op("Concat", x, head(model, y), axis=1)
        layers = ["Conv", "BatchNormalization+Relu", "Conv+Concat", "Conv"]
        self.check(model, head(model, y, CHANNELS + 5), layers)

    def test_nodes_that_lead_to_no_convolution_are_left(self):
        model = Model()
        x = image(model)
        y = model.op("Concat", model.op("Relu", x), x, axis=1)
        self.check(model, model.op("Resize", y, None, [1.0, 1.0, 2.0, 2.0]), ["Conv"])

    def test_a_function_of_one_element_is_left_and_sees_channels_last(self):
        for op, leaves in itertools.product(["Elu", "Celu", "Mish", "Softplus"], [False, True]):
            model = Model(opset=18)
            y = model.op(op, image(model))
            session = self.check(model, [head(model, y), *[y] * leaves], ["Conv", "Conv"])
            self.assertEqual(any("channels last" in line for line in session.log), not leaves)

    def test_an_operator_that_kiln_lacks_sees_channels_first(self):
        model = Model()
        x = image(model)
        y = model.op("Add", model.op("Softmax", x, axis=1), x)
        self.check(model, head(model, y), ["Conv", "Add", "Conv"])
