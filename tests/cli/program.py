"""Runs the kiln program, named by KILN_PROGRAM, in a fresh directory for each test."""

import json
import os
import struct
import subprocess
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

PROGRAM = Path(os.environ.get("KILN_PROGRAM", Path(__file__).parents[2] / "build/kiln")).resolve()


def safetensors_bytes(header: object, data: bytes = b"") -> bytes:
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def checkpoint(tensors: dict[str, Array]) -> bytes:
    types = {"float32": "F32", "float16": "F16", "int64": "I64"}
    header, data = {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": types[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    return safetensors_bytes(header, data)


class ProgramTest(unittest.TestCase):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.dir = Path(directory.name)
        self.random = np.random.default_rng(1)

    def integers(self, *shape: int) -> Array:
        """Values that multiply and add exactly in every float type, so tests need no tolerance."""
        return self.random.integers(-8, 9, shape).astype(np.float32)

    def save(self, name: str, array: Array) -> str:
        np.save(self.dir / name, array)
        return name

    def write(self, name: str, content: bytes) -> str:
        (self.dir / name).write_bytes(content)
        return name

    def kiln(
        self, *arguments: str, wrapper: Sequence[str] = (), **options: Any
    ) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [*wrapper, str(PROGRAM), *arguments],
            cwd=self.dir,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )

    def succeed(self, *arguments: str, **options: Any) -> "subprocess.CompletedProcess[str]":
        result = self.kiln(*arguments, **options)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result

    def refuse(self, *arguments: str, **options: Any) -> str:
        """Expects a failure that is no crash and changes no file. Returns the message."""
        before = self._files()
        result = self.kiln(*arguments, **options)
        self.assertIn(result.returncode, (1, 2), result.stderr)
        self.assertEqual(self._files(), before)
        return result.stderr

    def info(
        self, *arguments: str, wrapper: Sequence[str] = (), **variables: str
    ) -> dict[str, str]:
        output = self.succeed("info", *arguments, wrapper=wrapper, env=os.environ | variables)
        return dict(line.split(": ", 1) for line in output.stdout.splitlines())

    def cases(self, *arguments: str) -> list[str]:
        return self.succeed("bench", "--list", *arguments).stdout.splitlines()

    def product(self, *arguments: str) -> Array:
        self.succeed("matmul", *arguments, "-o", "c.npy")
        result: Array = np.load(self.dir / "c.npy")
        return result

    def assert_same(self, actual: Array, expected: Array, dtype: type = np.float32) -> None:
        self.assertEqual((actual.dtype, actual.shape), (dtype, expected.shape))
        np.testing.assert_array_equal(actual, expected)

    def _files(self) -> dict[Path, tuple[int, int]]:
        return {p: (p.lstat().st_size, p.lstat().st_mtime_ns) for p in self.dir.rglob("*")}
