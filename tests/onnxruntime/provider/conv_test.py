"""Convolutions, and images that stay channels last between them."""

from harness import Model, ProviderTest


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
