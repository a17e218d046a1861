"""kiln pack on checkpoints as they are downloaded."""

import json
import struct

import numpy as np
from program import Array, ProgramTest, checkpoint, safetensors_bytes

SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
INDEX = "model.safetensors.index.json"


class CheckpointTest(ProgramTest):
    def model(self, tensors: dict[str, Array], **config: object) -> str:
        (self.dir / "config.json").unlink(missing_ok=True)
        if config:
            self.write("config.json", json.dumps(config).encode())
        return self.write("model.safetensors", checkpoint(tensors))

    def types(self, *arguments: str) -> dict[str, str]:
        self.succeed("pack", *arguments, "-o", "out.kiln")
        rows = [line.split() for line in self.succeed("inspect", "out.kiln").stdout.splitlines()]
        return {row[-1]: row[0] for row in rows[1:-1]}

    def assert_packs(self, expected: dict[str, Array], *arguments: str) -> None:
        """The file must hold just these KxN matrices of f32."""
        self.succeed("pack", *arguments, "-o", "out.kiln")
        file = (self.dir / "out.kiln").read_bytes()
        (at,) = struct.unpack_from("<Q", file, 16)
        found = {}
        while at < len(file):
            offset, size, n, k, _, letters = struct.unpack_from("<QQqqII", file, at)
            panels = np.frombuffer(file[offset : offset + size], np.float32).reshape(-1, k, 16)
            found[file[at + 48 : at + 48 + letters].decode()] = np.hstack(list(panels))[:, :n]
            at += 48 + letters
        self.assertEqual(sorted(found), sorted(expected))
        for name, matrix in expected.items():
            np.testing.assert_array_equal(found[name], matrix, name, strict=True)

    def refusal(self, *arguments: str) -> str:
        return self.refuse("pack", *arguments, "-o", "out.kiln")


class ShardsTest(CheckpointTest):
    def setUp(self) -> None:
        super().setUp()
        self.a, self.b = self.integers(3, 4), self.integers(5, 6)
        self.both = {"a": self.a.T, "b": self.b.T}
        self.write(SHARDS[0], checkpoint({"a": self.a}))
        self.write(SHARDS[1], checkpoint({"b": self.b}))
        self.index(a=SHARDS[0], b=SHARDS[1])

    def index(self, **shards: object) -> None:
        self.write(INDEX, json.dumps({"metadata": {}, "weight_map": shards}).encode())

    def test_a_folder_an_index_and_the_shards_give_the_same(self) -> None:
        self.write("consolidated.safetensors", checkpoint({"other_name": self.a}))
        self.write("._" + SHARDS[0], b"macOS")
        for inputs in ((".",), (INDEX,), SHARDS, (*SHARDS, INDEX)):
            self.assert_packs(self.both, *inputs)
        (self.dir / INDEX).unlink()
        self.assert_packs(self.both, ".")

    def test_a_folders_further_weights_are_packed_too(self) -> None:
        (self.dir / "2_Dense").mkdir()
        self.write("2_Dense/model.safetensors", checkpoint({"a": self.b}))
        self.write("vision.safetensors", checkpoint({"c": self.a}))
        self.write("stale.safetensors", checkpoint({"a": -self.a}))
        self.assert_packs(self.both | {"2_Dense.a": self.b.T, "c": self.a.T}, ".")

    def test_a_cache_of_links(self) -> None:
        for folder in ("blobs", "refs", "snapshots/c0ffee"):
            (self.dir / "cache" / folder).mkdir(parents=True)
        self.write("cache/refs/main", b"c0ffee")
        for i, name in enumerate((*SHARDS, INDEX)):
            (self.dir / name).rename(self.dir / f"cache/blobs/{i}")
            (self.dir / "cache/snapshots/c0ffee" / name).symlink_to(f"../../blobs/{i}")
        for path in ("cache", "cache/snapshots/c0ffee", f"cache/snapshots/c0ffee/{INDEX}"):
            self.assert_packs(self.both, path)

    def test_a_whole_model_wins_over_its_other_copies(self) -> None:
        self.write("model.fp16.safetensors", checkpoint({"a": self.a.astype(np.float16)}))
        self.model({"a": -self.a})
        self.assert_packs({"a": -self.a.T}, ".")

    def test_a_missing_shard_is_refused(self) -> None:
        self.assertRegex(self.refusal(SHARDS[0]), f"{SHARDS[1]}.* is missing")
        (self.dir / SHARDS[1]).unlink()
        self.assertRegex(self.refusal(INDEX), f"{SHARDS[1]} is missing")
        (self.dir / INDEX).unlink()
        self.assertRegex(self.refusal("."), f"{SHARDS[1]}.* is missing")
        (self.dir / SHARDS[0]).unlink()
        self.assertIn("no .safetensors file", self.refusal("."))

    def test_a_missing_or_repeated_tensor_is_refused(self) -> None:
        self.index(a=SHARDS[0], b=SHARDS[1], c=SHARDS[1])
        self.assertIn("'c' is missing", self.refusal("."))
        self.write(SHARDS[1], checkpoint({"a": self.a, "b": self.b, "c": self.b}))
        self.assertIn("'a' comes twice", self.refusal("."))
        twice = checkpoint({"x": self.a, "y": self.b}).replace(b'"y"', b'"x"')
        self.assertIn("may come twice", self.refusal(self.write("twice.safetensors", twice)))

    def test_a_bad_index_is_refused(self) -> None:
        for shard in ("../x.safetensors", "/x.safetensors", "", 7):
            self.index(a=shard)
            self.assertIn("not a file in the index's folder", self.refusal(INDEX))
        for text in (b"", b"[]", b"{", b'{"weight_map": {}}'):
            self.assertIn("not an index of shards", self.refusal(self.write(INDEX, text)))
        self.assertIn("line 2, column 1", self.refusal(self.write(INDEX, b'{"a": 1,\n}')))


class LayoutTest(CheckpointTest):
    def gpt2_block(self, prefix: str = "h.0.") -> dict[str, Array]:
        shapes = {
            "attn.c_attn": (8, 24),
            "attn.c_proj": (8, 8),
            "mlp.c_fc": (8, 32),
            "mlp.c_proj": (32, 8),
        }
        return {f"{prefix}{name}.weight": self.integers(*kn) for name, kn in shapes.items()}

    def test_layers_with_gpt2s_names_in_either_order(self) -> None:
        layers, table = self.gpt2_block(), self.integers(10, 8)
        biases = {n.replace("weight", "bias"): w[0] for n, w in layers.items()}
        rest = {"wte.weight": table, "h.0.attn.bias": np.ones((1, 1, 4, 4), np.float32)}
        for stored in (layers, {name: w.T for name, w in layers.items()}):
            for more in ({}, biases):
                self.assert_packs(
                    layers | {"wte.weight": table.T}, self.model(stored | rest | more)
                )
        self.assert_packs(layers, self.model(layers), "--kxn", "*.c_*.weight")

    def test_layers_that_are_always_kxn(self) -> None:
        names = ("projector.mm_input_projection_weight", "cls.predictions.dense.weight", "a.kernel")
        layers = {name: self.integers(4, 6) for name in names}
        self.assert_packs(layers, self.model(layers))

    def test_two_models_in_one_file_keep_their_own_orders(self) -> None:
        first, second = self.gpt2_block("decoder.h.0."), self.gpt2_block("encoder.h.0.")
        self.assert_packs(first | second, self.model(first | {n: w.T for n, w in second.items()}))

    def test_a_square_layer_needs_a_config_or_an_option(self) -> None:
        name, w = "h.0.attn.c_proj.weight", self.integers(8, 8)
        self.assertIn("nothing tells whether", self.refusal(self.model({name: w})))
        self.assert_packs({name: w.T}, "model.safetensors", "--nxk", "*")
        self.assertIn("both", self.refusal("model.safetensors", "--nxk", "*", "--kxn", "*"))
        self.assert_packs({name: w}, self.model({name: w}, model_type="gpt2", limit=np.inf))
        self.assert_packs({name: w.T}, self.model({name: w}, model_type="gpt_bigcode"))

    def test_stacked_experts_in_either_order(self) -> None:
        at = "layers.0.mlp."
        router = self.integers(3, 8)
        for shapes, more, config in (
            ({"gate_up_proj": (8, 12), "down_proj": (6, 8)}, {}, {}),
            ({"gate_up_proj": (8, 16), "down_proj": (8, 8)}, {}, {}),
            ({"gate_up_proj": (8, 8), "down_proj": (4, 8)}, {}, {}),
            ({"up_proj": (8, 6), "down_proj": (6, 8)}, {at + "gate.weight": router}, {}),
            ({"down_proj": (6, 8)}, {}, {"text_config": {"hidden_size": 8}}),
        ):
            stacks = {f"{at}experts.{name}": self.integers(3, *kn) for name, kn in shapes.items()}
            expected = {f"{name}.{e}": w[e] for name, w in stacks.items() for e in range(3)}
            expected |= {name: w.T for name, w in more.items()}
            for stored in (stacks, {name: w.swapaxes(1, 2) for name, w in stacks.items()}):
                with self.subTest(shapes=[w.shape for w in stored.values()]):
                    self.assert_packs(expected, self.model(stored | more, **config))

    def test_a_stack_with_no_sign_of_its_order_needs_a_config_or_an_option(self) -> None:
        name, w = "feed_forward.experts.up_proj", self.integers(2, 8, 6)
        kxn = {f"{name}.{e}": w[e] for e in range(2)}
        nxk = {expert: matrix.T for expert, matrix in kxn.items()}
        self.assertRegex(self.refusal(self.model({name: w})), f"nothing tells whether '{name}' is")
        self.assert_packs(kxn, "model.safetensors", "--kxn", name)
        self.assert_packs(nxk, "model.safetensors", "--nxk", name)
        self.assert_packs(kxn, self.model({name: w}, model_type="llama4"))
        self.assert_packs(nxk, self.model({name: w}, model_type="nemotron_h"))

    def test_experts_whose_rows_are_joined(self) -> None:
        w, router = self.integers(6, 4), self.integers(2, 4)
        up, down, gate = "ffn.experts.mlp.w1", "ffn.experts.mlp.w2", "ffn.router.layer.weight"
        expected = {f"{up}.0": w[:3].T, f"{up}.1": w[3:].T, f"{down}.0": w[:3], f"{down}.1": w[3:]}
        self.assert_packs(expected | {gate: router.T}, self.model({up: w, down: w, gate: router}))

    def test_no_tensor_of_more_axes_is_dropped(self) -> None:
        filters = {
            "stem.weight": self.integers(5, 3, 2, 2),
            "conv1.weight": self.integers(4, 2, 20),
            "mixer.0.weight": self.integers(4, 2, 3),
            "logit_scale": self.integers(4, 1, 1),
        }
        stack, table = self.integers(2, 3, 32), self.integers(1, 5, 32)
        expected = {name: w.reshape(len(w), -1).T for name, w in filters.items()}
        expected |= {"w.0": stack[0].T, "w.1": stack[1].T, "pos_embed": table[0].T}
        model = self.model(filters | {"w": stack, "pos_embed": table})
        self.assert_packs(expected, model, "--nxk", "w")

    def test_a_transposed_convolution_sums_over_its_first_axis(self) -> None:
        transposed = {
            "up.weight": self.integers(6, 3, 2, 2),
            "grouped.weight": self.integers(6, 2, 2, 2),
            "ups.0.weight_v": self.integers(4, 2, 16),
            "head.deconv1.weight": self.integers(3, 3, 4, 4),
        }
        ordinary = {
            "down.weight": self.integers(3, 6, 2, 2),
            "deconv_dw.weight": self.integers(4, 1, 4, 4),
        }
        lengths = {"up": 3, "grouped": 4, "ups.0": 2, "down": 3}
        biases = {f"{name}.bias": self.integers(length) for name, length in lengths.items()}
        expected = {name: w.reshape(len(w), -1) for name, w in transposed.items()}
        expected |= {name: w.reshape(len(w), -1).T for name, w in ordinary.items()}
        self.assert_packs(expected, self.model(transposed | ordinary | biases))


class TypesTest(CheckpointTest):
    def test_heads_and_token_tables_keep_eight_bits_unless_named(self) -> None:
        w = self.integers(4, 256)
        inner = "layer.0.attention.output.dense.weight"
        model = self.model({"lm_head.weight": w, "wte.weight": w, inner: w})
        for asked, head in (
            ("q4_0", "q8_0"),
            ("q6_k", "q8_0"),
            ("nbits4", "nbits8"),
            ("f16", "f16"),
        ):
            self.assertEqual(
                self.types(model, "--type", asked),
                {"lm_head.weight": head, "wte.weight": head, inner: asked},
            )
        named = self.types(model, "--type=lm_head.*=q4_0", "--type=q4_0")
        self.assertEqual((named["lm_head.weight"], named["wte.weight"]), ("q4_0", "q8_0"))

    def test_the_second_part_of_mobileberts_head_keeps_eight_bits(self) -> None:
        name, inner = "cls.predictions.dense.weight", "cls.predictions.transform.dense.weight"
        model = self.model(dict.fromkeys((name, inner), self.integers(32, 32)))
        self.assertEqual(self.types(model, "--type=q4_0"), {name: "q8_0", inner: "q4_0"})

    def test_patterns_name_a_stack_or_one_expert_and_biases_stay_as_stored(self) -> None:
        model = self.model(
            {"experts.w": self.integers(3, 32, 32), "experts.w_bias": self.integers(3, 32)}
        )
        options = (
            "--type=q4_0",
            "--type=*.w=q8_0",
            "--type=*.w.1=f16",
            "--skip=*.w.2",
            "--nxk=*.w",
        )
        self.assertEqual(
            self.types(model, *options),
            {"experts.w.0": "q8_0", "experts.w.1": "f16", "experts.w_bias": "f32"},
        )

    def quantised(self, dtypes: dict[str, str]) -> str:
        """A float head, and a layer with tensors of these types."""
        header, end = {}, 0
        for name, dtype in ({f"fc.{n}": t for n, t in dtypes.items()} | {"head": "F32"}).items():
            size = 16 * {"F32": 4, "I32": 4, "U32": 4, "F16": 2}.get(dtype, 1)
            header[name] = {"dtype": dtype, "shape": [4, 4], "data_offsets": [end, end + size]}
            end += size
        return self.write("model.safetensors", safetensors_bytes(header, bytes(end)))

    def test_a_quantised_checkpoint_is_refused_by_its_scheme(self) -> None:
        for scheme, dtypes in (
            ("FP8", {"weight": "F8_E4M3", "weight_scale_inv": "F32"}),
            ("FP8", {"weight": "F8_E5M2", "weight_scale": "F32"}),
            ("GPTQ", {"qweight": "I32", "qzeros": "I32", "scales": "F16", "g_idx": "I32"}),
            ("AWQ", {"qweight": "I32", "qzeros": "I32", "scales": "F16"}),
            ("bitsandbytes", {"weight": "U8", "weight.absmax": "F32"}),
            ("bitsandbytes", {"weight": "I8", "SCB": "F32"}),
            ("compressed-tensors", {"weight_packed": "I32", "weight_scale": "F16"}),
            ("compressed-tensors", {"weight": "I8", "weight_scale": "F16"}),
            ("MXFP4", {"down_proj_blocks": "U8", "down_proj_scales": "U8"}),
            ("MLX", {"weight": "U32", "scales": "F16", "biases": "F16"}),
            ("'X9'", {"w": "X9", "w_scale": "F16"}),
        ):
            with self.subTest(scheme):
                model = self.quantised(dtypes)
                self.assertIn(scheme, self.refusal(model))
                self.assertIn(
                    "quantised", self.refusal(model, "--skip", f"fc.{next(iter(dtypes))}")
                )
                self.assertEqual(self.types(model, "--skip", "fc.*"), {"head": "f32"})

    def test_the_config_names_a_scheme_but_does_not_prove_one(self) -> None:
        model = self.model({"w": self.integers(2, 2)}, quantization_config={"quant_method": "new"})
        self.assertEqual(self.types(model), {"w": "f32"})
        self.assertIn("'new' in config.json", self.refusal(self.quantised({"w": "I8"})))
