import copy
import pickle
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import kiln

RANDOM = np.random.default_rng(2)
A = RANDOM.standard_normal((3, 64), np.float32)
W = RANDOM.standard_normal((64, 40), np.float32)
ERRORS = {
    "f32": 0,
    "f16": 2e-3,
    "bf16": 2e-2,
    "q8_0": 0.02,
    "q4_0": 0.5,
    "nbits8": 0.04,
    "nbits4": 0.5,
}


def every_type() -> dict[str, kiln.PackedWeights]:
    return {name: kiln.pack(W, name) for name in ERRORS} | {
        "ünsigned": kiln.pack((W * 9 + 99).astype(np.uint8))
    }


class PackTest(unittest.TestCase):
    def test_each_type_holds_the_weights_and_multiplies_by_what_it_holds(self) -> None:
        for name, error in ERRORS.items():
            packed = kiln.pack(W, name)
            self.assertEqual((packed.type, packed.shape), (name, W.shape))
            assert_allclose(packed.unpack(), W, rtol=0, atol=error)
            assert_allclose(kiln.matmul(A, packed), A @ packed.unpack(), atol=0.25)
            assert_allclose(
                kiln.matmul(A, packed, quantize_activations=False), A @ packed.unpack(), atol=1e-4
            )

    def test_the_default_type_is_that_of_the_array(self) -> None:
        for dtype, name in ((np.float16, "f16"), (np.int8, "int8"), (np.uint8, "int8")):
            w = abs(W * 20).astype(dtype)
            self.assertEqual(kiln.pack(w).type, name)
            assert_array_equal(kiln.pack(w).unpack(), w)

    def test_gguf_blocks(self) -> None:
        block = np.float16(0.5).tobytes() + bytes(i | (15 - i) << 4 for i in range(16))
        column = (np.r_[0:16, 15:-1:-1] - 8) / 2
        for data in (block * 2, np.frombuffer(block * 2, np.uint8).reshape(2, 18)):
            assert_array_equal(
                kiln.pack_blocks(data, "Q4_0", n=2, k=32).unpack().T, [column, column]
            )
        self.assertEqual(kiln.pack_blocks(bytes(144), "q4_k", n=1, k=256).shape, (256, 1))

    def test_gguf_blocks_with_a_codebook(self) -> None:
        block = bytes([129]) + bytes(i | (15 - i) << 4 for i in range(16))
        values = 2 * np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
        packed = kiln.pack_blocks(block, "mxfp4", n=1, k=32)
        assert_array_equal(packed.unpack()[:, 0], np.r_[values, values[::-1]])

    def test_nbits_of_two_bits_in_the_longest_blocks(self) -> None:
        codes, scales = bytes([0b11100100]) * 256, np.array([1, 0.5], np.float32)
        packed = kiln.pack_nbits(codes, scales, bytes([0b1101]), n=1, k=516, bits=2, block_size=512)
        assert_array_equal(packed.unpack()[508:, 0], [-1, 0, 1, 2, -1.5, -1, -0.5, 0])

    def test_nbits(self) -> None:
        codes, scales = np.full((1, 1, 8), 0xA3, np.uint8), np.array([2], np.float16)
        for given, zero in (
            (None, 8),
            (np.array([1], np.uint8), 1),
            (np.array([0.5], np.float16), 0.5),
        ):
            packed = kiln.pack_nbits(codes, scales, given, n=1, k=3, block_size=16)
            assert_array_equal(packed.unpack()[:, 0], (np.array([3, 10, 3]) - zero) * 2)

    def test_pickles_and_copies(self) -> None:
        for packed in every_type().values():
            for twin in (pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
                self.assertEqual(repr(twin), repr(packed))
                assert_array_equal(kiln.matmul(A, twin), kiln.matmul(A, packed))
            self.assertNotIn(b"_kiln", pickle.dumps(packed))

    def test_one_thread_starts_no_other(self) -> None:
        script = """if True:
            import os, numpy as np, kiln
            w = np.ones((2048, 2048), np.float32)
            for threads in (1, 2):
                before = len(os.listdir("/proc/self/task"))
                kiln.pack(w, "q4_0", threads=threads)
                print(len(os.listdir("/proc/self/task")) - before)"""
        self.assertEqual(subprocess.check_output([sys.executable, "-Bc", script]), b"0\n1\n")

    def test_mistakes_raise_with_their_cause(self) -> None:
        with self.assertRaisesRegex(ValueError, "iq2_xs.*q4_0"):
            kiln.pack(W, "iq2_xs")
        with self.assertRaisesRegex(ValueError, "block_size is 64"):
            kiln.pack(W, "q4_0", block_size=64)
        with self.assertRaisesRegex(ValueError, "multiple of 32"):
            kiln.pack(W[:33], "q4_0")
        with self.assertRaisesRegex(ValueError, "18.*17|17.*18"):
            kiln.pack_blocks(bytes(17), "q4_0", n=1, k=32)
        with self.assertRaisesRegex(ValueError, "contiguous"):
            kiln.pack_blocks(np.zeros(36, np.uint8)[::2], "q4_0", n=1, k=32)


class FileTest(unittest.TestCase):
    def setUp(self) -> None:
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "my wéights.kiln"
        self.saved = every_type()
        kiln.save(self.path, self.saved)

    def test_loaded_weights_outlive_their_file(self) -> None:
        loaded = kiln.load(self.path, verify=True)
        self.assertEqual(list(loaded), list(self.saved))
        kiln.save(self.path, {})
        self.assertEqual(kiln.load(self.path), {})
        for name, packed in self.saved.items():
            assert_array_equal(kiln.matmul(A, loaded[name]), kiln.matmul(A, packed))

    def test_shares_are_the_columns_in_order(self) -> None:
        for shares in (2, 5):
            parts = [kiln.load(self.path, share=i, shares=shares) for i in range(shares)]
            for name, packed in self.saved.items():
                a = (A * 9).astype(np.int8) if packed.type == "int8" else A
                columns = [kiln.matmul(a, pickle.loads(pickle.dumps(part[name]))) for part in parts]
                assert_array_equal(np.hstack(columns), kiln.matmul(a, packed))

    def test_mistakes_raise_and_leave_the_file(self) -> None:
        before = self.path.read_bytes()
        with self.assertRaisesRegex(ValueError, "no name"):
            kiln.save(self.path, {"first": kiln.pack(W), "": kiln.pack(W)})
        with self.assertRaisesRegex(ValueError, "zero byte"):
            kiln.save(f"{self.path}\0.new", {})
        with self.assertRaisesRegex(ValueError, "share is 2, but must be an integer from 0 to 1"):
            kiln.load(self.path, share=2, shares=2)
        with self.assertRaises(FileNotFoundError):
            kiln.load(self.path.with_name("absent"))
        self.assertEqual([path.read_bytes() for path in self.path.parent.iterdir()], [before])

    def test_a_flipped_bit_is_refused_and_cannot_be_saved_again(self) -> None:
        damaged = bytearray(self.path.read_bytes())
        damaged[100] ^= 1
        self.path.write_bytes(damaged)
        for share, shares in ((0, 1), (0, 2), (1, 2)):
            with self.assertRaisesRegex(ValueError, 'damaged: "f32"'):
                kiln.load(self.path, share=share, shares=shares)
            unchecked = kiln.load(self.path, share=share, shares=shares, verify=False)
            with self.assertRaisesRegex(ValueError, 'damaged: "f32"'):
                kiln.save(self.path, unchecked)
            del unchecked["f32"]
            kiln.save(self.path.with_name("rest"), unchecked)
        self.assertEqual(self.path.read_bytes(), damaged)

    def test_a_read_only_file_is_refused(self) -> None:
        self.path.chmod(0o444)
        with self.assertRaisesRegex(PermissionError, "read-only"):
            kiln.save(self.path, {})

    def test_a_descriptor_is_written_where_it_stands(self) -> None:
        log = self.path.with_name("log")
        log.write_bytes(b"earlier")
        with log.open("ab") as file:
            kiln.save(f"/dev/fd/{file.fileno()}", self.saved)
        self.assertEqual(log.read_bytes(), b"earlier" + self.path.read_bytes())
