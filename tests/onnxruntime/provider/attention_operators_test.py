"""The operators that are attention as a whole."""

import itertools

import numpy as np
from harness import Model, ProviderTest, kiln_session, stock_session

GROUP_QUERY = "com.microsoft.GroupQueryAttention"
MULTI_HEAD = "com.microsoft.MultiHeadAttention"
PROJECTED = "com.microsoft.Attention"
LOWEST = np.finfo(np.float32).min


def int32(values):
    return np.array(values, np.int32)


def bias_with_masked_rows(model, *shape):
    """Among its first rows are those that Softmax averages, and one where it gives NaN."""
    bias = model.random(*shape)
    bias[..., 1] = LOWEST
    bias[..., 0, :] = LOWEST
    bias[..., 1, :] = -np.inf
    bias[..., 2, :] = np.where(np.arange(shape[-1]) % 2, -np.inf, LOWEST)
    return bias


def group_query(model, lengths, tokens, past, packed=False, new=None, extras=(), **attributes):
    """Six heads over two. `past` is the cache's capacity, and `extras` the inputs after total."""
    batch, depth = len(lengths), 32
    new = tokens if new is None else new
    if packed:
        qkv = [model.input((batch, tokens, 10 * depth), "free"), None, None]
    else:
        shapes = [(tokens, 6 * depth), (new, 2 * depth), (new, 2 * depth)]
        qkv = [model.input((batch, *shape), "free") for shape in shapes]
    cache = [None if past is None else model.input((batch, 2, past, depth), "free") for _ in "kv"]
    counts = [model.input(int32(lengths) - 1, "free"), model.input(int32(max(*lengths, tokens)))]
    inputs = *qkv, *cache, *counts, *extras
    return model.op(GROUP_QUERY, *inputs, outputs=3, num_heads=6, kv_num_heads=2, **attributes)


def rotary_caches(model, pairs=16):
    angles = model.rng.uniform(0, 7, (200, pairs))
    return [np.cos(angles).astype(model.dtype), np.sin(angles).astype(model.dtype)]


class GroupQueryTest(ProviderTest):
    # Each sequence's length, the new tokens, and the capacity of the past.
    STEPS = (
        ([70, 70], 70, None),
        ([70, 70], 70, 0),
        ([70, 3, 66], 70, 0),
        ([5], 5, 100),
        ([100], 30, 70),
        ([131, 131], 1, 130),
        ([131, 2, 77], 1, 130),
        ([9, 90], 1, 100),
    )

    def test_prompts_and_decoding(self):
        for step, packed, dtype in itertools.product(self.STEPS, (0, 1), (np.float32, np.float16)):
            with self.subTest(step=step, packed=packed, dtype=dtype):
                model = Model(dtype=dtype)
                outputs = group_query(model, *step, packed, None, rotary_caches(model), do_rotary=1)
                self.check(model, outputs, [GROUP_QUERY])

    def test_options(self):
        options = (
            {"local_window_size": 1},
            {"local_window_size": 20},
            {"softcap": 1.5, "scale": 0.4},
            {"smooth_softmax": 1},
            {"causal": 0},
        )
        for step, attributes in itertools.product(self.STEPS, options):
            with self.subTest(step=step, **attributes):
                model = Model()
                self.check(model, group_query(model, *step, **attributes), [GROUP_QUERY])

    def test_rotary_pairs_and_positions(self):
        for step, interleaved, pairs in itertools.product(self.STEPS, (0, 1), (8, 16)):
            with self.subTest(step=step, interleaved=interleaved, pairs=pairs):
                model = Model()
                positions = model.input(model.rng.integers(0, 99, (len(step[0]), step[1])))
                extras = [*rotary_caches(model, pairs), positions]
                attributes = {"do_rotary": 1, "rotary_interleaved": interleaved}
                outputs = group_query(model, *step, extras=extras, **attributes)
                self.check(model, outputs, [GROUP_QUERY])

    def test_bias_and_sinks(self):
        for (lengths, tokens, past), heads in itertools.product(self.STEPS, (1, 6)):
            with self.subTest(lengths=lengths, heads=heads):
                model = Model()
                shape = (len(lengths) if heads == 1 else 1, heads, tokens, max(lengths))
                bias = model.input(bias_with_masked_rows(model, *shape) if tokens > 2 else shape)
                extras = [None, None, None, bias, model.random(6) if heads == 6 else None]
                outputs = group_query(model, lengths, tokens, past, extras=extras)
                self.check(model, outputs, [GROUP_QUERY])

    def test_a_layer_may_read_the_cache_of_another(self):
        for tokens in (1, 7, 40):
            model = Model()
            outputs = group_query(model, [40], tokens, 40, 0, 0, rotary_caches(model), do_rotary=1)
            self.check(model, outputs, [GROUP_QUERY])

    def test_past_and_present_may_share_a_buffer(self):
        for lengths, tokens in ([9, 90], 1), ([50], 20), ([20, 20], 20):
            model = Model()
            outputs = group_query(
                model, lengths, tokens, 99, 1, 0, rotary_caches(model), do_rotary=1
            )
            results = []
            for make_session in stock_session, kiln_session:
                session = make_session(model.finish(*outputs))
                feeds = {name: value.copy() for name, value in model.feeds.items()}
                caches = [feeds["input1"], feeds["input2"]]
                binding = session.io_binding()
                for name, value in feeds.items():
                    binding.bind_input(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)
                binding.bind_output(outputs[0])
                for name, cache in zip(outputs[1:], caches, strict=True):
                    binding.bind_output(name, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
                session.run_with_iobinding(binding)
                results.append([binding.copy_outputs_to_cpu()[0], *caches])
            self.assertEqual(session.layers, [GROUP_QUERY])
            for expected, actual in zip(*results, strict=True):
                self.assert_close(actual, expected)

    def test_wrong_inputs_are_errors(self):
        model = Model()
        outputs = group_query(model, [11], 1, 10, True, None, rotary_caches(model), do_rotary=1)
        session = kiln_session(model.finish(*outputs))
        long_past = model.random(1, 2, 300, 32)
        for changes, message in (
            ({"input0": model.random(1, 1, 321)}, "cannot split"),
            ({"input1": model.random(1, 3, 10, 32)}, "a past cache is"),
            ({"input3": int32([11])}, "seqlens_k does not fit"),
            ({"input3": int32([-1])}, "seqlens_k does not fit"),
            ({"input3": int32([1, 1])}, "a number for each sequence"),
            ({"input3": int32([19]), "input4": int32(20)}, "does not fit its cache"),
            (
                {"input1": long_past, "input2": long_past, "input3": int32([250])}
                | {"input4": int32(251)},
                "position 250",
            ),
        ):
            with self.subTest(message), self.assertRaisesRegex(Exception, message):
                session.run(None, model.feeds | changes)

    def test_it_is_left_if_its_scores_are_read(self):
        model = Model()
        inputs = model.input((1, 4, 48)), None, None, None, None, int32([3]), int32(4)
        outputs = model.op(
            GROUP_QUERY, *inputs, outputs=4, num_heads=1, kv_num_heads=1, qk_output=1
        )
        self.assertIn("its scores are an output", "".join(self.check(model, outputs, []).log))


class StandardTest(ProviderTest):
    def attention(self, model, queries, keys, *extras, rank=4, outputs=1, **attributes):
        """A batch of two, with six heads over two."""
        shapes = [(6, queries, 24), (2, keys, 24), (2, keys, 40)]
        if rank == 3:
            shapes = [(tokens, heads * depth) for heads, tokens, depth in shapes]
            attributes |= {"q_num_heads": 6, "kv_num_heads": 2}
        qkv = [model.input((2, *shape), "free") for shape in shapes]
        return model.op("Attention", *qkv, *extras, outputs=outputs, **attributes)

    def test_shapes_and_masks(self):
        sizes = (70, 70), (5, 90), (90, 5)
        masks = None, "bool", "float", "by head"
        for (queries, keys), rank, causal, kind in itertools.product(sizes, (3, 4), (0, 1), masks):
            with self.subTest(queries=queries, rank=rank, causal=causal, mask=kind):
                model = Model(opset=23)
                shape = (2, 6, queries, keys) if kind == "by head" else (queries, keys)
                mask = bias_with_masked_rows(model, *shape)
                mask = kind and model.input(mask > -1 if kind == "bool" else mask)
                y = self.attention(model, queries, keys, mask, rank=rank, is_causal=causal)
                self.check(model, y, ["Attention"])

    def test_past_scale_and_soft_cap(self):
        for tokens, past, dtype in (1, 80, np.float32), (7, 0, np.float32), (7, 70, np.float16):
            model = Model(opset=23, dtype=dtype)
            cache = [model.input((2, 2, past, depth), "free") for depth in (24, 40)]
            attributes = {"is_causal": 1, "scale": 0.3, "softcap": 2.0}
            outputs = self.attention(model, tokens, tokens, None, *cache, outputs=3, **attributes)
            self.check(model, outputs, ["Attention"])

    def test_lengths(self):
        for causal in 0, 1:
            model = Model(opset=24)
            lengths = model.input(np.array([3, 77]))
            y = self.attention(model, 5, 90, None, None, None, lengths, is_causal=causal)
            self.check(model, y, ["Attention"])

    def test_windows(self):
        for left, right in (3, 0), (0, 0), (9, 4), (-1, 2), (70, -1):
            with self.subTest(left=left, right=right):
                model = Model(opset=25)
                y = self.attention(model, 80, 90, left_window_size=left, right_window_size=right)
                self.check(model, y, ["Attention"])

    def test_repeated_heads_are_not_copied(self):
        model = Model(opset=23)
        q = model.op("Transpose", model.input((2, 9, 6, 16)), perm=[0, 2, 1, 3])
        kv = [model.op("Unsqueeze", model.input((2, 2, 30, 16)), [2]) for _ in "kv"]
        kv = [model.op("Expand", x, [2, 2, 3, 30, 16]) for x in kv]
        y = model.op("Attention", q, *[model.op("Reshape", x, [2, 6, 30, 16]) for x in kv])
        self.check_whole(model, y)


class MultiHeadTest(ProviderTest):
    def paddings(self, model, queries, keys):
        """Each form of mask for a batch of three, whose last sequence is empty."""
        kept = int32(np.arange(keys) < np.array([[keys], [3], [0]]))
        by_query = int32(model.rng.random((3, queries, keys)) < 0.7)
        return [None, kept, kept[:, ::-1].copy(), by_query, int32([keys, 3, 0])]

    def test_masks_and_biases(self):
        cases = itertools.product(((70, 70), (6, 80), (1, 9)), range(5), (0, 1), (0, 1))
        for (queries, keys), form, causal, has_bias in cases:
            with self.subTest(queries=queries, form=form, causal=causal, has_bias=has_bias):
                model = Model()
                shapes = (queries, 48), (keys, 48), (keys, 60)
                qkv = [model.input((3, *shape), "free") for shape in shapes]
                mask = self.paddings(model, queries, keys)[form]
                bias = bias_with_masked_rows(model, 1, 3, max(queries, 3), keys)[:, :, :queries]
                inputs = model.random(156), mask, model.input(bias.copy()) if has_bias else None
                attributes = {"unidirectional": causal, "mask_filter_value": float(LOWEST)}
                y = model.op(MULTI_HEAD, *qkv, *inputs, num_heads=3, **attributes)
                self.check(model, y, [MULTI_HEAD])

    def test_past(self):
        for tokens, past in (1, 70), (5, 70), (5, 0):
            model = Model()
            qkv = [model.input((2, tokens, 48)) for _ in "qkv"]
            cache = [model.input((2, 3, past, 16)) for _ in "kv"]
            inputs = *qkv, model.random(144), None, None, *cache
            outputs = model.op(MULTI_HEAD, *inputs, outputs=3, num_heads=3, unidirectional=1)
            self.check(model, outputs, [MULTI_HEAD])

    def test_keys_that_come_as_heads(self):
        model = Model()
        inputs = model.input((2, 4, 48)), model.input((2, 3, 70, 16)), model.input((2, 3, 70, 16))
        y = model.op(MULTI_HEAD, *inputs, model.random(144), num_heads=3, scale=0.1)
        self.check(model, y, [MULTI_HEAD])

    def test_projection(self):
        for form, causal, past in itertools.product(range(7), (0, 1), (None, 66)):
            with self.subTest(form=form, causal=causal, past=past):
                model = Model()
                keys = 9 + (past or 0)
                more = [int32([keys, 5, 4, 2, 0, 4]), int32([[1], [1], [1]])]
                mask = [*self.paddings(model, 9, keys), *more][form]
                inputs = [model.input((3, 9, 40), "free"), model.random(40, 144, scale=0.2)]
                inputs += [model.random(144), mask, past and model.input((2, 3, 3, past, 16))]
                attributes = {"num_heads": 3, "unidirectional": causal}
                outputs = model.op(PROJECTED, *inputs, outputs=2 if past else 1, **attributes)
                # A query with no keys has its scores rounded beside the mask's -10000.
                self.check(model, outputs, [PROJECTED], tolerance=1e-5 if form in (0, 6) else 1e-3)

    def test_projection_to_other_widths(self):
        model = Model()
        inputs = model.input((2, 9, 40)), model.random(40, 126, scale=0.2), model.random(126)
        bias = model.input((2, 3, 9, 9))
        attributes = {"num_heads": 3, "qkv_hidden_sizes": [48, 48, 30]}
        self.check(model, model.op(PROJECTED, *inputs, None, None, bias, **attributes), [PROJECTED])
