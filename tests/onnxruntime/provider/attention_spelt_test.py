"""Attention as exporters spell it out."""

import itertools

import numpy as np
from harness import Model, ProviderTest, kiln_session, stock_session

LOWEST = np.finfo(np.float32).min


def heads(model, batch, tokens, perm=(0, 2, 1, 3), count=3):
    x = model.input((batch, tokens, count * 16), "free")
    return model.op("Transpose", model.op("Reshape", x, [0, 0, count, 16]), perm=perm)


def scores(model, batch=2, queries=70, keys=70):
    return model.op("MatMul", heads(model, batch, queries), heads(model, batch, keys, (0, 2, 3, 1)))


def weigh(model, x, batch=2, keys=70, zeroes_nans=False):
    weights = model.op("Softmax", x, axis=-1)
    if zeroes_nans:
        weights = model.op("Where", model.op("IsNaN", weights), 0.0, weights)
    y = model.op("MatMul", weights, heads(model, batch, keys))
    return model.op("Transpose", y, perm=[0, 2, 1, 3])


def left_padded_causal():
    """The second sequence's first queries see no key."""
    positions = np.arange(70)
    return (positions <= positions[:, None]) & (positions >= np.array([0, 66]).reshape(2, 1, 1, 1))


class SpeltTest(ProviderTest):
    def test_sizes_with_padding(self):
        for batch, queries, keys in (
            (1, 1, 1),
            (2, 1, 130),
            (3, 32, 32),
            (2, 130, 17),
            (8, 128, 128),
        ):
            with self.subTest(batch=batch, queries=queries, keys=keys):
                model = Model(opset=11)
                lengths = np.linspace(keys, 0, batch).reshape(-1, 1, 1, 1)
                mask = model.input(
                    np.where(np.arange(keys) < lengths, np.float32(0), LOWEST), "free"
                )
                x = model.op("Add", model.op("Div", scores(model, batch, queries, keys), 4.0), mask)
                self.check_whole(model, weigh(model, x, batch, keys))

    def test_empty_operands(self):
        for batch, queries, keys in (0, 4, 4), (2, 0, 4), (2, 4, 0):
            with self.subTest(batch=batch, queries=queries, keys=keys):
                model = Model()
                x = model.op(
                    "Add", scores(model, batch, queries, keys), model.input((keys,), "free")
                )
                self.check_whole(model, weigh(model, x, batch, keys))

    def test_rows_with_no_keys(self):
        fills = LOWEST, -np.inf, -1e9, -1e4
        for fill, form, zeroes in itertools.product(fills, ("add", "keep", "drop"), (0, 1)):
            with self.subTest(fill=fill, form=form, zeroes=zeroes):
                model = Model()
                x, kept = model.op("Mul", 0.25, scores(model)), left_padded_causal()
                if form == "add":
                    x = model.op("Add", model.input(np.where(kept, 0, fill).astype(np.float32)), x)
                elif form == "keep":
                    x = model.op("Where", model.input(kept), x, np.float32(fill))
                else:
                    x = model.op("Where", model.input(~kept), np.float32(fill), x)
                tolerance = 1e-3 if (form, fill) == ("add", -1e4) else None
                self.check_whole(model, weigh(model, x, zeroes_nans=zeroes), tolerance)

    def test_several_masks_and_a_relative_bias(self):
        model = Model()
        padding = np.where(left_padded_causal()[:, :, -1:], np.float32(0), LOWEST)
        x = model.op("Add", scores(model), model.random(3, 70, 70))
        x = model.op("Where", np.tri(70, dtype=bool), x, LOWEST)
        self.check_whole(model, weigh(model, model.op("Add", x, model.input(padding))))

    def test_masks_that_broadcast_either_way(self):
        for shape in (), (70,), (70, 1), (3, 1, 1), (2, 3, 70, 70):
            with self.subTest(shape=shape):
                model = Model()
                x = model.op("Add", scores(model, batch=1), model.input(shape))
                self.check_whole(model, weigh(model, x, batch=1))

    def test_scales_on_both_operands(self):
        model = Model()
        q = model.op("Mul", heads(model, 2, 9), 0.5)
        k = model.op("Div", heads(model, 2, 70, (0, 2, 3, 1)), model.input(np.float32([3])))
        self.check_whole(model, weigh(model, model.op("MatMul", q, k)))

    def test_soft_cap(self):
        model = Model()
        x = model.op("Tanh", model.op("Div", model.op("Mul", scores(model), 0.25), 2.0))
        x = model.op("Add", model.op("Mul", x, 2.0), model.input((70, 70)))
        self.check_whole(model, weigh(model, x))

    def test_f16_is_left_even_with_softmax_in_f32(self):
        model = Model(dtype=np.float16)
        mask = np.where(left_padded_causal(), 0, -np.inf).astype(np.float16)
        x = model.op("Add", model.op("Mul", scores(model), 0.25), model.input(mask))
        weights = model.op("Cast", model.op("Softmax", model.op("Cast", x, to=1)), to=10)
        self.check(model, model.op("MatMul", weights, heads(model, 2, 70)), [])

    def test_repeated_heads_with_shapes_worked_out(self):
        def repeated(x):
            x = model.op("Expand", model.op("Unsqueeze", x, [2]), [1, 1, 3, 1, 1])
            return model.op("Reshape", x, [0, 6, -1, 16])

        for queries, kv_heads in itertools.product((1, 20), ((2, 2), (2, 6), (1, 1))):
            with self.subTest(queries=queries, kv_heads=kv_heads):
                model = Model()
                k, v = [model.input((2, count, 70, 16), "free") for count in kv_heads]
                k, v = [repeated(x) if n == 2 else x for x, n in zip((k, v), kv_heads, strict=True)]
                # PyTorch's exporter transposes K as a batch of matrices.
                shape = model.op("Shape", k)
                batch, rows, cols = [model.op("Slice", shape, [a], [b]) for a, b in
                                     ((-9, -2), (-2, -1), (-1, 9))]  # fmt: skip
                k = model.op("Reshape", k, model.op("Concat", [-1], rows, cols, axis=0))
                k = model.op("Transpose", k, perm=[0, 2, 1])
                k = model.op("Reshape", k, model.op("Concat", batch, cols, rows, axis=0))
                x = model.op("MatMul", heads(model, 2, queries, count=6), k)
                x = model.op("Add", x, model.input((2, 1, queries, 70)))
                self.check_whole(model, model.op("MatMul", model.op("Softmax", x), v))

    def test_heads_merged_with_the_batch(self):
        model = Model()
        q, k, v = [model.op("Reshape", heads(model, 2, 70), [6, -1, 16]) for _ in "qkv"]
        x = model.op("MatMul", q, model.op("Transpose", k, perm=[0, 2, 1]))
        mask = np.where(left_padded_causal(), np.float32(0), LOWEST)
        x = model.op("Add", model.op("Reshape", x, [2, 3, -1, 70]), model.input(mask))
        weights = model.op("Softmax", model.op("Reshape", x, [6, -1, 70]))
        self.check_whole(model, model.op("MatMul", weights, v))

    def test_operands_that_turn_out_to_be_vectors(self):
        for q, k, mask, v in (
            ((8,), (8, 5), (5,), (5, 4)),
            ((8,), (8, 5), (3, 5), (2, 5, 4)),
            ((8,), (2, 8, 5), (5,), (5, 4)),
            ((5, 8), (8,), (), (2, 5, 4)),
            ((2, 3, 8), (8, 5), (5,), (5,)),
            ((8,), (8, 5), (5,), (5,)),
            ((8,), (8,), (5,), (5, 4)),
            ((0, 5, 8), (8,), (5,), (5, 4)),
        ):
            with self.subTest(q=q, k=k, mask=mask, v=v):
                model = Model()
                q, k, mask, v = (model.input(shape, None) for shape in (q, k, mask, v))
                x = model.op("Add", model.op("MatMul", q, k), mask)
                self.check_whole(model, model.op("MatMul", model.op("Softmax", x), v))

    def test_heads_merged_with_the_queries(self):
        for caps in False, True:
            with self.subTest(caps=caps):
                model = Model()
                q, k, v = (model.input(s, "free") for s in ((2, 12, 8), (2, 8, 5), (2, 5, 4)))
                x = model.op("Mul", model.op("MatMul", q, k), 0.25)
                x = model.op("Mul", model.op("Tanh", x), 2.0) if caps else x
                x = model.op("Add", x, model.input((12, 1), "free"))
                x = model.op("Reshape", x, model.input(np.array([2, 4, 3, 5])))
                x = model.op("Where", np.tri(3, 5, dtype=bool), x, -np.inf)
                x = model.op("Reshape", x, model.input(np.array([2, 12, 5])))
                self.check_whole(model, model.op("MatMul", model.op("Softmax", x), v))

    def test_any_scale_that_a_run_gives(self):
        for scale in 0, -1, np.inf, np.nan:
            with self.subTest(scale=scale):
                model = Model()
                x = model.op("Mul", scores(model), model.input(np.array(scale, np.float32)))
                self.check_whole(model, weigh(model, x))

    def test_packed_projections(self):
        for form in "Split", "Gather":
            model = Model()
            x = model.op("Reshape", model.input((2, 50, 144), "free"), [0, 0, 3, 3, 16])
            x = model.op("Transpose", x, perm=[2, 0, 3, 1, 4])
            if form == "Split":
                q, k, v = [model.op("Squeeze", part, [0]) for part in model.op(form, x, outputs=3)]
            else:
                q, k, v = [model.op(form, x, index) for index in (0, 1, -1)]
            x = model.op("MatMul", q, model.op("Transpose", k, perm=[0, 1, 3, 2]))
            self.check_whole(model, model.op("MatMul", model.op("Softmax", x), v))

    def test_rearrangements_that_need_a_copy(self):
        model = Model()
        x = model.op("Transpose", model.input((5, 6, 8)), perm=[2, 0, 1])
        x = model.op("Transpose", model.op("Reshape", x, [3, 10, 8]), perm=[1, 0, 2])
        x = model.op("MatMul", model.op("Reshape", x, [2, 15, 8]), model.input((8, 40)))
        self.check_whole(model, model.op("MatMul", model.op("Softmax", x), model.input((40, 3))))

    def test_fused_products(self):
        model = Model()
        q, k = model.input((9, 2, 3, 16)), model.input((70, 2, 3, 16))
        flags = {"transB": 1, "transBatchA": 1, "transBatchB": 1}
        x = model.op("com.microsoft.FusedMatMul", q, k, alpha=0.25, **flags)
        self.check_whole(model, weigh(model, x))

    def test_what_others_read_stays_outside(self):
        model = Model()
        q = heads(model, 2, 70)
        y = weigh(model, model.op("MatMul", q, heads(model, 2, 70, (0, 2, 3, 1))))
        proto = model.finish(y, q)
        session = kiln_session(proto)
        self.assertEqual([layer.count("Transpose") for layer in session.layers], [3])
        expected = stock_session(proto).run(None, model.feeds)
        for actual, wanted in zip(session.run(None, model.feeds), expected, strict=True):
            self.assert_close(actual, wanted)

    def test_what_is_not_attention_is_left(self):
        def weights_are_read(model, x):
            weights = model.op("Softmax", x)
            return weights, model.op("MatMul", weights, heads(model, 2, 70))

        def other_axis(model, x):
            return model.op("MatMul", model.op("Softmax", x, axis=2), heads(model, 2, 70))

        def scale_after_mask(model, x):
            return weigh(model, model.op("Mul", model.op("Add", x, model.random(70)), 0.3))

        def scale_by_key(model, x):
            return weigh(model, model.op("Mul", x, model.random(70)))

        def small_fill(model, x):
            return weigh(model, model.op("Where", np.tri(70, dtype=bool), x, -3.0))

        for case in weights_are_read, other_axis, scale_after_mask, scale_by_key, small_fill:
            with self.subTest(case.__name__):
                model = Model()
                self.check(model, case(model, scores(model)), [])

    def test_small_products_with_nothing_to_absorb_are_left(self):
        for queries, keys, layers in (1, 99, []), (20, 20, []), (20, 99, ["MatMul+Softmax+MatMul"]):
            model = Model()
            x = model.op("MatMul", model.input((3, queries, 8)), model.input((3, 8, keys)))
            y = model.op("MatMul", model.op("Softmax", x), model.input((3, keys, 8)))
            self.check(model, y, layers)

    def test_wrong_shapes_are_errors(self):
        model = Model()
        x = model.op("Add", scores(model), model.input((70,), "free"))
        session = kiln_session(model.finish(weigh(model, x)))
        for name, shape, message in (
            ("input0", (2, 70, 47), "cannot reshape"),
            ("input1", (3, 70, 48), "cannot broadcast"),
            ("input2", (69,), "cannot broadcast"),
            ("input3", (2, 69, 48), "differ in their number of keys"),
        ):
            with self.subTest(name), self.assertRaisesRegex(Exception, message):
                session.run(None, model.feeds | {name: model.random(*shape)})
