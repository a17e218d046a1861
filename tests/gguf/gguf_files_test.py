"""The kiln program on files that the gguf package wrote."""

import os
import struct
import time
from typing import Any

import gguf
import numpy as np
from program import Array, ProgramTest

Type = gguf.GGMLQuantizationType
Tensors = dict[str, tuple[Array, Any]]


class GgufTest(ProgramTest):
    def tensor(self, kind: Any, *shape: int) -> tuple[Array, Any]:
        """Any bytes but those that would make a scale huge, or no number."""
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        return self.random.integers(0, 256, size, np.uint8) & 0xBF, kind

    def model(self, tensors: Tensors, alignment: int = 0, **options: Any) -> str:
        writer = gguf.GGUFWriter(self.dir / "m.gguf", "llama", **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_token_list([f"token {i}" for i in range(9000)])
        writer.add_token_scores([0.5] * 100)
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return "m.gguf"

    def decoder(self) -> Tensors:
        return {
            "token_embd.weight": self.tensor(Type.Q6_K, 300, 256),
            "position_embd.weight": self.tensor(Type.F16, 8, 256),
            "blk.0.attn_norm.weight": self.tensor(Type.F32, 256),
            "blk.0.attn_q.weight": self.tensor(Type.Q4_K, 256, 256),
            "blk.1.attn_q.weight": self.tensor(Type.Q4_K, 256, 256),
            "blk.0.ffn_up_exps.weight": self.tensor(Type.Q8_0, 3, 272, 256),
        }

    def listing(self) -> dict[str, list[str]]:
        rows = [line.split() for line in self.succeed("inspect", "m.kiln").stdout.splitlines()]
        return {row[-1]: row[:3] for row in rows[1:-1]}

    def assert_holds(self, name: str, data: Array, kind: Any) -> None:
        """A product with the identity shows each weight, but for the rounding of A's scale."""
        expected = gguf.dequantize(data, kind).T
        identity = self.save("a.npy", np.eye(len(expected), dtype=np.float32))
        actual = self.product(identity, f"m.kiln:{name}")
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())

    def test_every_type_keeps_its_values_or_is_refused_by_name(self) -> None:
        packed = set()
        for kind in set(Type) - {Type.Q8_1, Type.I32, Type.I64}:
            name = kind.name.lower()
            data, _ = tensor = self.tensor(kind, 20, 256)
            if kind == Type.MXFP4:
                data[:, ::17] = 120
            model = self.model({"w": tensor})
            with self.subTest(name):
                if self.kiln("dump", "1x16x256", "--type", name).returncode != 0:
                    message = self.refuse("pack", model, "-o", "m.kiln")
                    self.assertIn(f"the type {name}, which Kiln lacks: 'w'", message)
                    continue
                self.succeed("pack", model, "-o", "m.kiln")
                self.assertEqual(self.listing(), {"w": [name, "256", "20"]})
                self.assert_holds("w", data, kind)
                packed.add(name)
        self.assertLessEqual({"f32", "bf16", "q4_0", "q5_0", "q2_k", "iq4_xs", "mxfp4"}, packed)

    def test_experts_filters_and_vectors(self) -> None:
        tensors = self.decoder() | {"v.patch_embd.weight": self.tensor(Type.F16, 8, 3, 4, 4)}
        notes = self.succeed("pack", self.model(tensors, alignment=256), "-o", "m.kiln").stderr
        self.assertIn("left out 1 tensor(s)", notes)
        listing = self.listing()
        self.assertEqual(len(listing), 8)
        self.assertEqual(listing["v.patch_embd.weight"], ["f16", "48", "8"])
        experts, kind = tensors["blk.0.ffn_up_exps.weight"]
        self.assert_holds("blk.0.ffn_up_exps.weight.2", experts[2], kind)

    def test_a_transposed_convolution_sums_over_its_first_axis(self) -> None:
        layer = {"up.weight": self.tensor(Type.F16, 8, 3, 16), "up.bias": self.tensor(Type.F32, 3)}
        self.succeed("pack", self.model(layer), "-o", "m.kiln")
        self.assertEqual(self.listing(), {"up.weight": ["f16", "8", "48"]})

    def test_a_type_converts_floats_and_blocks_alike(self) -> None:
        tensors = self.decoder()
        types = ("--type=q4_0", "--type=blk.1.*=f32")
        notes = self.succeed("pack", self.model(tensors), *types, "-o", "m.kiln").stderr
        self.assertIn("quantises 5 matrices a second time", notes)
        listing = self.listing()
        self.assertEqual(listing["token_embd.weight"][0], "q8_0")
        self.assertEqual(listing["position_embd.weight"][0], "q4_0")
        self.assert_holds("blk.1.attn_q.weight", *tensors["blk.1.attn_q.weight"])

    def test_any_part_of_a_split_model_stands_for_all(self) -> None:
        self.succeed("pack", self.model(self.decoder()), "-o", "whole.kiln")
        self.random = np.random.default_rng(1)
        self.model(self.decoder(), split_max_tensors=2, small_first_shard=True)
        parts = sorted(path.name for path in self.dir.glob("m-*-of-*.gguf"))
        self.assertEqual(len(parts), 4)
        for named in (parts[:1], parts[2:3], parts):
            self.succeed("pack", *named, "-o", "m.kiln")
            self.assertEqual(*((self.dir / n).read_bytes() for n in ("m.kiln", "whole.kiln")))
        self.assertEqual(self.cases(parts[0]), self.cases("m.gguf"))

        self.write(parts[2], (self.dir / parts[1]).read_bytes())
        self.assertIn("that it is part 3 of 4", self.refuse("pack", parts[0], "-o", "m.kiln"))
        (self.dir / parts[2]).rename(self.dir / "renamed.gguf")
        self.assertIn(parts[2], self.refuse("pack", parts[0], "-o", "m.kiln"))
        self.assertIn("must end in -00002-of-00004.gguf", self.refuse("bench", "renamed.gguf"))

    def test_a_type_that_kiln_lacks_is_never_dropped_in_silence(self) -> None:
        grid = self.tensor(Type.IQ2_XXS, 16, 256)
        model = self.model(self.decoder() | {"blk.0.x.weight": grid, "blk.1.x.weight": grid})
        named = "iq2_xxs, which Kiln lacks: 'blk.0.x.weight', 'blk.1.x.weight'"
        self.assertIn(named, self.refuse("pack", model, "-o", "m.kiln"))
        self.assertIn(named, self.succeed("bench", "--list", model).stderr)
        self.succeed("pack", model, "--skip", "*.x.weight", "-o", "m.kiln")
        self.assertEqual(len(self.listing()), 7)

    def test_bench_takes_the_shapes_and_types_that_are_multiplied(self) -> None:
        os.rename(self.dir / self.model(self.decoder()), self.dir / "blob")
        self.assertEqual(
            [case.rsplit(" ", 1)[0] for case in self.cases("blob")],
            [
                "output 1x300x256 q6_k",
                "attn_q 1x256x256 q4_k",
                "attn_q 512x256x256 q4_k",
                "ffn_up_exps 1x272x256 q8_0",
                "ffn_up_exps 512x272x256 q8_0",
            ],
        )
        model = self.model({"blk.0.attn_q.weight": self.tensor(Type.Q4_0, 32, 64)})
        table = self.succeed("bench", model, "--rows=3", "--rounds=1", "--threads=1").stdout
        self.assertIn("attn_q 3x32x64 q4_0", table)

    def test_tunings_serve_products_of_the_models_shapes(self) -> None:
        model = self.model({"blk.0.attn_q.weight": self.tensor(Type.Q4_K, 32, 256)})
        self.succeed("tune", model, "--rows=4", "--threads=1", "--seconds=3", "-o", "tuning.txt")
        choice = (self.dir / "tuning.txt").read_text().split("-> ")[1].split("  #")[0]
        tuned = os.environ | {"KILN_TUNING": "tuning.txt"}
        plan = self.succeed("dump", "4x32x256", "--type=q4_k", "--threads=1", env=tuned).stdout
        self.assertIn(f"Tuning: {choice}.", plan)

    def test_bad_files_are_refused_quickly(self) -> None:
        tensors = {"a": self.tensor(Type.Q4_0, 16, 32), "b": self.tensor(Type.Q4_0, 16, 32)}
        good = (self.dir / self.model(tensors)).read_bytes()
        entry = good.index(struct.pack("<Q1sI", 1, b"b", 2))

        def changed(at: int, form: str, value: object) -> bytes:
            return good[:at] + struct.pack(form, value) + good[at + struct.calcsize(form) :]

        big_endian = (self.dir / self.model({}, endianess=gguf.GGUFEndian.BIG)).read_bytes()
        for message, content in (
            ("not a GGUF file: it starts with 'version https", b"version https://git-lfs"),
            ("not a GGUF file", b""),
            ("big-endian", big_endian),
            ("version 1,", changed(4, "<I", 1)),
            ("version 4,", changed(4, "<I", 4)),
            (f"claims {2**60} tensors", changed(8, "<Q", 2**60)),
            (f"claims {2**64 - 1} keys", changed(16, "<q", -1)),
            ("bytes in a name", changed(24, "<Q", 2**40)),
            ("strings or arrays", changed(good.index(b"token 0") - 16, "<Q", 2**31)),
            ("comes twice", changed(entry + 8, "1s", b"a")),
            ("5 axes", changed(entry + 9, "<I", 5)),
            ("multiple of 32", changed(entry + 13, "<Q", 31)),
            ("overflows", changed(entry + 21, "<Q", 2**62)),
            ("the type number 999", changed(entry + 29, "<I", 999)),
            ("overlaps", changed(entry + 33, "<Q", 0)),
            ("truncated", changed(entry + 33, "<q", -32)),
            *(("truncated", good[:size]) for size in (6, 100, entry + 20, len(good) - 1)),
        ):
            with self.subTest(message):
                start = time.monotonic()
                refusal = self.refuse("pack", self.write("m.gguf", content), "-o", "m.kiln")
                self.assertIn(message, refusal)
                self.assertIn("m.gguf", refusal)
                self.assertLess(time.monotonic() - start, 5)
