"""Conv and ConvTranspose in their many forms."""

import itertools

from harness import Model, ProviderTest, stock_session


def conv(model, x, inputs, outputs, taps=(3, 3), **attributes):
    filter_ = model.random(outputs, inputs // attributes.get("group", 1), *taps, scale=0.2)
    return model.op("Conv", x, filter_, model.random(outputs), **attributes)


class ConvTest(ProviderTest):
    def test_a_residual_block_stays_channels_last(self):
        for fast_math in [False, True]:
            model = Model()
            x = conv(model, model.input((2, 3, 20, 23), "free"), 3, 32, strides=[2, 2])
            y = model.op("Relu", conv(model, x, 32, 32, pads=[1] * 4))
            y = model.op("Relu", model.op("Add", conv(model, y, 32, 32, auto_pad="SAME_UPPER"), x))
            layers = ["Conv", "Conv+Relu", "Conv+Add+Relu"]
            session = self.check(model, y, layers, tolerance=1e-4, fast_math=fast_math)
            self.assertEqual(sum("channels last" in line for line in session.log), 2)

    def test_one_to_three_axes_with_any_geometry(self):
        for axes, group in itertools.product([1, 2, 3], [1, 2, 6]):
            with self.subTest(axes=axes, group=group):
                model = Model()
                x = model.input((2, 6, *[13, 11, 12][:axes]))
                steps = {"strides": [2, 1, 3][:axes], "dilations": [1, 2, 2][:axes]}
                pads = [1, 0, 2][:axes] + [0, 3, 1][:axes]
                x = conv(model, x, 6, 12, (3, 2, 1)[:axes], group=group, pads=pads, **steps)
                y = conv(model, x, 12, 6, (2,) * axes, group=group, auto_pad="VALID")
                self.check(model, y, ["Conv", "Conv"])

    def test_same_padding_follows_each_images_size(self):
        for mode, taps, group in itertools.product(["UPPER", "LOWER"], [(3, 4), (1, 5)], [1, 8]):
            model = Model()
            x = model.input((1, 8, 12, 12), "free")
            y = conv(model, x, 8, 8, taps, strides=[2, 3], auto_pad=f"SAME_{mode}", group=group)
            session, stock = self.check(model, y, ["Conv"]), stock_session(model.finish(y))
            for size in [(11, 13), (1, 2), (10, 14)]:
                feeds = {x: model.random(1, 8, *size)}
                self.assert_close(session.run(None, feeds)[0], stock.run(None, feeds)[0])

    def test_same_padding_is_left_where_stock_would_crop(self):
        for stride, layers in (4, ["Conv"]), (8, []):
            model = Model()
            x = model.input((1, 8, 16, 16))
            y = conv(model, x, 8, 8, strides=[stride] * 2, auto_pad="SAME_UPPER")
            self.check(model, y, layers)

    def test_a_result_whose_channels_are_a_power_of_two_apart(self):
        model = Model()
        x = model.input((2, 12, 16, 32))
        self.check(model, model.op("Add", conv(model, x, 12, 12, pads=[1] * 4), x), ["Conv+Add"])

    def test_fused_conv(self):
        for name, parameters in [
            ("Relu", {}),
            ("Clip", {"activation_params": [-0.5, 1.0]}),
            ("LeakyRelu", {"activation_params": [0.1]}),
            ("HardSigmoid", {"activation_params": [0.3, 0.4]}),
        ]:
            model = Model()
            x = model.input((1, 5, 6, 7))
            inputs = [x, model.random(5, 5, 1, 1), model.random(5), model.input((1, 5, 6, 7))]
            y = model.op("com.microsoft.FusedConv", *inputs, activation=name, **parameters)
            self.check(model, y, ["com.microsoft.FusedConv"])

    def test_each_spelling_of_hard_swish_is_fused(self):
        def relu6(model, x):
            return model.op("Clip", model.op("Add", x, 3.0), 0.0, 6.0)

        for layer, spell in {
            "HardSwish": lambda m, x: m.op("HardSwish", x),
            "HardSigmoid+Mul": lambda m, x: m.op("Mul", x, m.op("HardSigmoid", x, alpha=1 / 6)),
            "Add+Clip+Mul+Div": lambda m, x: m.op("Div", m.op("Mul", x, relu6(m, x)), 6.0),
            "Add+Clip+Mul+Mul": lambda m, x: m.op("Mul", m.op("Mul", relu6(m, x), 1 / 6), x),
        }.items():
            model = Model()
            y = spell(model, conv(model, model.input((1, 16, 6, 7)), 16, 8))
            self.check(model, y, [f"Conv+{layer}"])

    def test_a_filter_that_is_not_constant_is_left(self):
        model = Model()
        y = model.op("Conv", model.input((1, 3, 6, 7)), model.input((4, 3, 3, 3)))
        self.check(model, y, [])

    def test_an_empty_batch(self):
        model = Model()
        self.check(model, conv(model, model.input((0, 3, 6, 7), "free"), 3, 4), ["Conv"])


class ConvTransposeTest(ProviderTest):
    def test_one_to_three_axes_with_any_geometry(self):
        for axes, group in itertools.product([1, 2, 3], [1, 2, 6]):
            model = Model()
            x = conv(model, model.input((2, 3, *[7, 5, 4][:axes]), "free"), 3, 6, (1,) * axes)
            y = model.op(
                "ConvTranspose",
                x,
                model.random(6, 12 // group, *[4, 3, 2][:axes]),
                model.random(12),
                group=group,
                strides=[2, 3, 1][:axes],
                dilations=[1, 2, 2][:axes],
                pads=[1, 0, 2][:axes] + [0, 3, 1][:axes],
                output_padding=[1, 2, 0][:axes],
            )
            self.check(model, model.op("Relu", y), ["Conv", "ConvTranspose+Relu"])

    def test_padding_that_is_implied(self):
        sizes = [{}, {"output_shape": [10, 15]}, {"output_shape": [11, 17]}]
        for mode, given in itertools.product(["NOTSET", "SAME_UPPER", "SAME_LOWER"], sizes):
            with self.subTest(mode=mode, **given):
                model = Model()
                inputs = model.input((1, 4, 5, 5)), model.random(4, 3, 3, 4)
                y = model.op("ConvTranspose", *inputs, strides=[2, 3], auto_pad=mode, **given)
                self.check(model, y, ["ConvTranspose"])

    def test_an_output_shape_for_an_image_of_unknown_size_is_left(self):
        model = Model()
        inputs = model.input((1, 4, 5, 5), "free"), model.random(4, 3, 3, 3)
        y = model.op("ConvTranspose", *inputs, strides=[2, 2], output_shape=[10, 10])
        self.check(model, y, [])
