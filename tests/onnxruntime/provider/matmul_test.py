"""MatMul and Gemm, and the nodes that are fused after them."""

import itertools
import math

import numpy as np
from harness import Model, ProviderTest, kiln_session


def linear(model, shape=(2, 5, 24), declared="free", n=40):
    return model.op("MatMul", model.input(shape, declared), model.random(shape[-1], n, scale=0.3))


class MatMulTest(ProviderTest):
    def test_any_rank_and_size(self):
        shapes = [(24,), (1, 24), (300, 200), (2, 5, 24), (0, 24), (3, 0), (1, 2) * 4 + (7,)]
        for shape, declared in itertools.product(shapes, ["fixed", None]):
            with self.subTest(shape=shape, declared=declared):
                model = Model()
                self.check(model, linear(model, shape, declared), ["MatMul"])

    def test_f16_does_not_overflow_where_stock_keeps_f32(self):
        model = Model(dtype=np.float16)
        x = model.input(np.full((2, 8), 200, np.float16))
        large = model.op("MatMul", x, np.full((8, 8), 200, np.float16))
        y = model.op("MatMul", large, np.full((8, 8), 2**-10, np.float16))
        (result,) = kiln_session(model.finish(y)).run(None, model.feeds)
        np.testing.assert_array_equal(result, np.full((2, 8), 2500))

    def test_gemm_with_every_transposition_and_addend(self):
        addends = [None, (), (9,), (1, 9), (6, 1), (6, 9)]
        for a, b, addend, constant in itertools.product([0, 1], [0, 1], addends, [False, True]):
            with self.subTest(transA=a, transB=b, addend=addend, constant=constant):
                model = Model()
                x = model.input((7, 6) if a else (6, 7))
                w = model.random(9, 7) if b else model.random(7, 9)
                c = None if addend is None else model.random(*addend)
                c = c if constant or c is None else model.input(c)
                y = model.op("Gemm", x, w, c, transA=a, transB=b, alpha=0.5, beta=-2.0)
                self.check(model, y, ["Gemm"])

    def test_operators_that_were_saved_fused(self):
        model = Model()
        x = model.input((6, 7))
        y = model.op("com.microsoft.FusedMatMul", x, model.random(9, 7), transB=1, alpha=0.25)
        y = model.op(
            "com.microsoft.FusedGemm", y, model.random(9, 5), model.random(5), activation="Relu"
        )
        self.check(model, y, ["com.microsoft.FusedMatMul", "com.microsoft.FusedGemm"])

    def test_other_types_are_left(self):
        model = Model(dtype=np.float64)
        session = self.check(model, linear(model), [], tolerance=0)
        self.assertIn('Kiln leaves MatMul "MatMul0": it is not of f32', session.log)

    def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(self):
        model = Model()
        proto = model.finish(model.op("Sigmoid", linear(model, (64, 300), n=500)))
        rows = model.feeds["input0"]
        (together,) = kiln_session(proto, threads=2).run(None, {"input0": rows})
        (alone,) = kiln_session(proto, threads=1).run(None, {"input0": rows[17:18]})
        np.testing.assert_array_equal(together[17:18], alone)


class FusionTest(ProviderTest):
    def test_single_nodes(self):
        channels = np.linspace(0.5, 2, 40, dtype=np.float32)
        cases = [
            ("Relu", [], {}),
            ("Sigmoid", [], {}),
            ("Tanh", [], {}),
            ("LeakyRelu", [], {"alpha": 0.3}),
            ("HardSigmoid", [], {"alpha": 0.3}),
            ("Clip", [-0.5, 0.25], {}),
            ("Clip", [None, 0.25], {}),
            ("PRelu", [channels], {}),
            ("Gelu", [], {}),
            ("Gelu", [], {"approximate": "tanh"}),
            ("com.microsoft.BiasGelu", [channels], {}),
            ("com.microsoft.FastGelu", [channels], {}),
            ("com.microsoft.QuickGelu", [], {}),
            *((op, [channels], {}) for op in ["Add", "Sub", "Mul", "Div", "Min", "Max"]),
        ]
        for op, operands, attributes in cases:
            with self.subTest(op=op, attributes=attributes):
                model = Model(opset=20)
                y = model.op(op, linear(model), *operands, **attributes)
                self.check(model, y, [f"MatMul+{op}"])

    def test_operands_of_each_shape_on_either_side(self):
        shapes = [(), (40,), (5, 1), (5, 40), (2, 1, 40), (2, 5, 40)]
        for shape, is_left, constant in itertools.product(shapes, [False, True], [False, True]):
            with self.subTest(shape=shape, is_left=is_left, constant=constant):
                model = Model()
                other = model.random(*shape) if constant else model.input(shape)
                pair = [other, linear(model)]
                self.check(model, model.op("Sub", *pair[:: 1 if is_left else -1]), ["MatMul+Sub"])

    def test_a_result_that_turns_out_to_have_many_axes(self):
        for shape in (8,), (3, 1, 1, 8), (2, 1, 1, 1, 2, 1, 1, 1, 1, 1):
            with self.subTest(shape=shape):
                model = Model()
                x = model.input((2, 1, 2, 3, 1, 2, 3, 2, 2, 8), None)
                y = model.op("MatMul", x, model.random(8, 8))
                self.check_whole(model, model.op("Add", y, model.input(shape, None)))

    def test_an_operand_that_turns_out_larger_than_the_result(self):
        for declared, other in [("free", (3, 5, 40)), (None, (4, 3, 5, 40))]:
            model = Model()
            y = model.op("Add", linear(model, (3, 1, 24), declared), model.input(other, declared))
            self.check(model, y, ["MatMul+Add"])

    def test_an_operand_that_is_known_to_be_larger_is_left(self):
        model = Model()
        y = model.op("Mul", linear(model, (3, 1, 24), "fixed"), model.input((3, 5, 40)))
        self.check(model, y, ["MatMul"])

    def test_a_value_that_is_read_twice_ends_the_layer(self):
        model = Model()
        biased = model.op("Add", linear(model), model.random(40))
        self.check(model, [model.op("Relu", biased), biased], ["MatMul+Add"])

    def test_steps_follow_the_gemm_that_fixed_shapes_make(self):
        model = Model()
        y = model.op("Relu", model.op("Add", linear(model, declared="fixed"), model.random(40)))
        y = model.op("Add", y, model.input((5, 40)))
        self.check(model, y, ["Gemm+Reshape+Relu+Add"])

    def test_batch_normalization(self):
        model = Model()
        scale, bias, mean = (model.random(40) for _ in range(3))
        x = model.op("Relu", linear(model, (6, 24)))
        y = model.op("BatchNormalization", x, scale, bias, mean, 1 + model.random(40) ** 2)
        self.check(model, y, ["MatMul+Relu+BatchNormalization"])

    def test_a_long_chain_is_cut(self):
        model = Model()
        y = linear(model)
        for _ in range(30):
            y = model.op("HardSigmoid", y, alpha=0.9, beta=0.05)
        self.check(model, y, ["MatMul" + "+HardSigmoid" * 5])


def erf_gelu(model, x, root=math.sqrt(2)):  # noqa: B008
    erf = model.op("Erf", model.op("Div", x, root))
    return model.op("Mul", model.op("Mul", x, model.op("Add", erf, 1.0)), 0.5)


def tanh_gelu(model, x):
    cubic = model.op("Add", x, model.op("Mul", model.op("Pow", x, 3.0), 0.044715))
    tanh = model.op("Tanh", model.op("Mul", cubic, math.sqrt(2 / math.pi)))
    return model.op("Mul", model.op("Mul", 0.5, x), model.op("Add", 1.0, tanh))


def silu(model, x):
    return model.op("Mul", model.op("Sigmoid", x), x)


class SpeltActivationTest(ProviderTest):
    def test_each_spelling_is_fused_whole(self):
        for spell in [erf_gelu, tanh_gelu, silu]:
            with self.subTest(spell=spell.__name__):
                model = Model()
                proto = model.finish(spell(model, linear(model)))
                (layer,) = kiln_session(proto).layers
                self.assertCountEqual(layer.split("+"), [node.op_type for node in model.nodes])
                self.check(model, proto.graph.output[0].name, [layer])

    def test_a_near_miss_is_left(self):
        model = Model()
        self.check(model, erf_gelu(model, linear(model), root=1.414), ["MatMul"])

    def test_a_spelling_whose_middle_is_read_is_left(self):
        model = Model()
        x = linear(model)
        gate = model.op("Sigmoid", x)
        self.check(model, [model.op("Mul", gate, x), gate], ["MatMul"])
