"""kiln pack and kiln inspect."""

import os
import pty
import struct
import subprocess
import zlib

import numpy as np
from program import PROGRAM, ProgramTest, checkpoint


class PackTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.up = self.integers(20, 64)
        tensors = {
            "up": self.up,
            "odd": self.integers(4, 7).astype(np.float16),
            "bias": self.integers(20),
            "ids": np.zeros((2, 2), np.int64),
        }
        self.model = self.write("model.safetensors", checkpoint(tensors))

    def listing(self) -> dict[str, list[str]]:
        rows = [line.split() for line in self.succeed("inspect", "out.kiln").stdout.splitlines()]
        return {row[-1]: row[:3] for row in rows[1:-1]}

    def test_packs_the_matrices_and_tells_of_the_rest(self) -> None:
        shard = self.write(
            "second.safetensors", checkpoint({"h.0\x1b": self.integers(32, 5), "x": self.up})
        )
        options = ("--skip", "x", "--type", "q4_0", "-o", "out.kiln")
        notes = self.succeed("pack", "--kxn", "h.*", self.model, shard, *options).stderr
        self.assertEqual(
            self.listing(),
            {"up": ["q4_0", "64", "20"], "odd": ["f16", "7", "4"], r"h.0\x1b": ["q4_0", "32", "5"]},
        )
        self.assertIn("'odd': kept as f16", notes)
        self.assertIn("left out 2 tensor(s)", notes)
        self.assertNotIn("\r", notes)

    def test_matmul_takes_the_packed_weights_as_w(self) -> None:
        self.succeed("pack", self.model, "--type", "up=bf16", "-o", "out.kiln")
        a = self.integers(2, 3, 64)
        self.save("a.npy", a)
        self.assert_same(self.product("a.npy", "out.kiln:up", "--alpha=2"), 2 * a @ self.up.T)
        for arguments, message in {
            "a.npy out.kiln": "name the weights",
            "a.npy out.kiln:down": "down",
            "a.npy out.kiln:odd": "A has 64 columns but W has 7 rows",
            "a.npy out.kiln:up --transpose-w": "does not apply to packed weights",
            "a.npy missing.kiln:up": "missing.kiln",
            "out.kiln:up a.npy": "only W may be packed",
        }.items():
            self.assertIn(message, self.refuse("matmul", *arguments.split(), "-o", "c.npy"))

    def test_a_type_with_a_pattern_wins_over_the_general_one(self) -> None:
        self.write(self.model, checkpoint(dict.fromkeys(("a", "b=1", "b=2"), self.up)))
        types = ("--type=b*=q8_0", "--type=b=2=bf16", "--type=q4_0")
        self.succeed("pack", self.model, *types, "-o", "out.kiln")
        self.assertEqual([row[0] for row in self.listing().values()], ["q4_0", "q8_0", "bf16"])

    def test_f16_is_refused_for_a_value_that_would_become_infinite(self) -> None:
        w = np.zeros((100, 50), np.float32)
        command = ("pack", self.model, "--type=f16", "-o", "out.kiln")
        w[0, 0], w[-1, -1] = np.inf, 65519
        self.write(self.model, checkpoint({"w": w}))
        self.assertEqual(self.succeed(*command).stdout, "out.kiln: 1 matrix, 10.9 KiB\n")
        w[-1, -1] = -65520
        self.write(self.model, checkpoint({"w": w}))
        self.assertRegex(self.refuse(*command), "'w'.* is -65520, which is too large for f16")

    def test_the_file_is_as_documented(self) -> None:
        self.succeed("pack", self.model, "--skip", "odd", "-o", "out.kiln")
        file = (self.dir / "out.kiln").read_bytes()
        magic, version, index_crc, index, size, crc = struct.unpack_from("<8sIIQQ28xI", file)
        self.assertEqual((magic, version, size), (b"\x89KILN\r\n\x1a", 1, len(file)))
        self.assertEqual((crc, index_crc), (zlib.crc32(file[:60]), zlib.crc32(file[index:])))
        offset, length, n, k, crc, name_bytes, kind = struct.unpack_from("<QQqqIIB", file, index)
        self.assertEqual((n, k, kind, name_bytes, file[index + 48 :]), (20, 64, 1, 2, b"up"))
        data = file[offset : offset + length]
        self.assertEqual(crc, zlib.crc32(data))
        panels = np.frombuffer(data, np.float32).reshape(2, k, 16)
        self.assert_same(np.hstack(list(panels))[:, :n], self.up.T)

    def test_shows_progress_on_a_terminal(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        command = [str(PROGRAM), "pack", self.model, "-o", "out.kiln"]
        subprocess.run(
            command, cwd=self.dir, stdout=subprocess.DEVNULL, stderr=terminal, check=True
        )
        self.assertIn(b"#] 100%", os.read(screen, 4096))

    def test_refusals_name_the_cause_and_change_nothing(self) -> None:
        self.write("out.kiln", b"\x89KILN\r\n\x1a earlier")
        cut = self.write("cut.safetensors", (self.dir / self.model).read_bytes()[:-200])
        infinite = self.write(
            "inf.safetensors", checkpoint({"w": np.full((1, 32), np.inf, np.float32)})
        )
        for message, *arguments in (
            ("unknown weight type", self.model, "--type", "iq2_xs"),
            ("no matrix matches 'down'", self.model, "--kxn", "down"),
            ("no matrix matches 'down'", self.model, "--type", "down=f16"),
            ("no matrix of", self.model, "--skip", "*"),
            ("comes twice", self.model, self.model),
            ("truncated", cut),
            ("inf.safetensors: 'w'", infinite, "--type", "q4_0"),
        ):
            self.assertIn(message, self.refuse("pack", *arguments, "-o", "out.kiln"))
        self.assertIn("would replace it", self.refuse("pack", self.model, "-o", self.model))

    def test_inspect_tells_what_is_wrong(self) -> None:
        self.succeed("pack", self.model, "-o", "out.kiln")
        file = (self.dir / "out.kiln").read_bytes()
        self.assertIn("not a file of packed weights", self.refuse("inspect", self.model))
        self.assertIn("is truncated", self.refuse("inspect", self.write("cut", file[:-1])))
        changed = self.write("changed", file[:2000] + b"\x01" + file[2001:])
        self.assertIn('"up" fails its checksum', self.refuse("inspect", changed))
        self.assertRegex(self.kiln("inspect", changed).stdout, r"ok +odd\n.*WRONG +up\n")

    def test_matmul_refuses_damaged_weights_unless_told_not_to_verify(self) -> None:
        self.succeed("pack", self.model, "-o", "out.kiln")
        file = bytearray((self.dir / "out.kiln").read_bytes())
        file[2000] ^= 1
        self.write("out.kiln", bytes(file))
        operands = (self.save("a.npy", self.integers(64)), "out.kiln:up")
        self.assertIn("is damaged", self.refuse("matmul", *operands, "-o", "c.npy"))
        self.assertEqual(self.product(*operands, "--no-verify").shape, (20,))
