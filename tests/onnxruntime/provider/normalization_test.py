"""Layer and RMS normalisation."""

import itertools

import numpy as np
from harness import Model, ProviderTest, kiln_session

SHAPES = (2, 3, 2), (1, 5, 23), (4, 70, 384), (1, 2, 9001), (2, 0, 16)


def spelt(model, x, width, centres, form, axis=-1):
    def mean(value):
        if model.opset < 18:
            return model.op("ReduceMean", value, axes=[axis])
        return model.op("ReduceMean", value, [axis])

    x = model.op("Sub", x, mean(x)) if centres else x
    root = model.op("Sqrt", model.op("Add", mean(model.op("Pow", x, 2.0)), 0.1))
    if form == "quotient":
        y = model.op("Div", x, root)
    else:
        inverse = (
            model.op("Reciprocal", root) if form == "reciprocal" else model.op("Div", 1.0, root)
        )
        y = model.op("Mul", x, inverse)
    y = model.op("Mul", model.random(width), y)
    return model.op("Add", y, model.random(width)) if centres else y


class NormalizationTest(ProviderTest):
    def test_operators(self):
        forms = [("LayerNormalization", 1), ("LayerNormalization", 2), ("RMSNormalization", 1)]
        forms += [("SimplifiedLayerNormalization", 1)]
        for shape, (op, weights) in itertools.product(SHAPES, forms):
            with self.subTest(shape=shape, op=op, weights=weights):
                model = Model(opset=23)
                x = model.input(model.random(*shape) + 3, "free")
                y = model.op(op, x, *model.random(weights, shape[-1]), epsilon=0.1)
                self.check(model, y, [op])

    def test_skip_connections(self):
        forms = [("SkipLayerNormalization", weights) for weights in (1, 2, 3)]
        forms += [("SkipSimplifiedLayerNormalization", weights) for weights in (1, 2)]
        for shape, (op, weights), shared in itertools.product(SHAPES[:-1], forms, (0, 1)):
            with self.subTest(shape=shape, op=op, weights=weights, shared=shared):
                model, op = Model(), f"com.microsoft.{op}"
                inputs = model.input(shape, "free"), model.input(shape[shared:], "free")
                rows = model.random(weights, shape[-1])
                y, _, _, sums = model.op(op, *inputs, *rows, epsilon=0.1, outputs=4)
                self.check(model, [y] if shared else [y, sums], [op])

    def test_spellings(self):
        forms = "quotient", "reciprocal", "one over"
        for centres, form, opset in itertools.product((0, 1), forms, (11, 18)):
            with self.subTest(centres=centres, form=form, opset=opset):
                model = Model(opset=opset)
                x = model.input(model.random(2, 9, 50) + 3, "free")
                self.check_whole(model, spelt(model, x, 50, centres, form))

    def test_a_large_mean_costs_no_accuracy(self):
        model = Model()
        x = model.random(3, 768) + 1000
        y = model.op("LayerNormalization", model.input(x), np.ones(768, np.float32))
        x = x.astype(np.float64)
        expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        session = kiln_session(model.finish(y))
        self.assertEqual(session.layers, ["LayerNormalization"])
        self.assert_close(session.run(None, model.feeds)[0], expected.astype(np.float32), 1e-4)

    def test_other_forms_are_left(self):
        for case in (
            lambda m, x: spelt(m, x, 8, True, "quotient", axis=1),
            lambda m, x: m.op("LayerNormalization", x, m.random(8, 8), axis=1),
            lambda m, x: m.op("LayerNormalization", x, m.input((8,))),
            lambda m, x: m.op("LayerNormalization", x, m.random(8), outputs=3),
        ):
            model = Model()
            self.check(model, case(model, model.input((2, 8, 8))), [])

    def test_wrong_shapes_are_errors(self):
        model = Model()
        inputs = [model.input((2, 3, 8), "free") for _ in range(2)]
        y = model.op("com.microsoft.SkipLayerNormalization", *inputs, model.random(8))
        session = kiln_session(model.finish(y))
        for name, shape, message in (
            ("input0", (2, 3, 9), "8 scales"),
            ("input1", (2, 1, 8), "skip"),
        ):
            with self.subTest(name), self.assertRaisesRegex(Exception, message):
                session.run(None, model.feeds | {name: model.random(*shape)})
