"""Every parameter of every public function, given what it does not take."""

import inspect
import re
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

import kiln

MATRIX = np.ones((32, 32), np.int8)
PACKED = kiln.pack(MATRIX)
BLOCKS = kiln.pack(MATRIX, "q4_0")
IMAGE = np.ones((1, 4, 4, 1), np.int8)

# No parameter takes any of these.
NEVER: list[Any] = [
    object(),
    1j,
    np.complex64(1),
    10**400,
    "\ud800",
    np.str_("\0"),
    {1: 2},
    [1.5, 1.5],
    np.ones((2, 2)),
    np.float16,
]

NUMBERS = {"scale", "bias", "a_zero_point", "w_zero_point", "seconds", "soft_cap"}
FLAGS = {"quantize_activations", "fast_math", "channels_first", "verify", "cold", "causal"}


def wrong_values(parameter: inspect.Parameter) -> list[Any]:
    values = [value for value in NEVER if not (parameter.name == "progress" and callable(value))]
    if parameter.default is not None:
        values += [None]
    if parameter.name not in FLAGS:
        values += [True, np.True_]
    if parameter.name not in NUMBERS:
        values += [1.5, 1.0, -1, 2**63]
    if parameter.name not in NUMBERS | {"n", "k"}:
        values += [10**12]
    if parameter.name in {"mask", "alibi_slopes", "sinks"}:  # These take lists and doubles.
        values = [one for one in values if not isinstance(one, (list, np.ndarray, np.bool_))]
    return values


class ArgumentsTest(unittest.TestCase):
    def setUp(self) -> None:
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "weights.kiln"
        self.valid: dict[str, dict[str, Any]] = {
            "matmul": {"a": MATRIX, "w": PACKED},
            "matmul_groups": {"groups": [(MATRIX, PACKED)]},
            "matmul_experts": {"a": MATRIX.astype("f4"), "experts": [BLOCKS], "ids": [[0]] * 32},
            "conv": {"a": IMAGE, "w": IMAGE},
            "plan_conv": {"w": IMAGE},
            "conv_transpose": {"a": IMAGE, "w": IMAGE},
            "plan_conv_transpose": {"w": IMAGE},
            "attention": dict.fromkeys("qkv", np.ones((1, 3, 32), np.float32)),
            "pack": {"w": MATRIX, "type": "nbits4"},
            "pack_blocks": {"data": bytes(18), "type": "q4_0", "n": 1, "k": 32},
            "pack_nbits": {"codes": bytes(16), "scales": np.ones(1, "f4"), "n": 1, "k": 32},
            "save": {"path": path, "weights": {"w": PACKED}},
            "load": {"path": path},
            "load_attachments": {"path": path},
            "unpack_columns": {"weights": BLOCKS, "columns": [1]},
            "export_blocks": {"weights": BLOCKS},
            "tune": {"problems": [(1, 16, 32, "f32")], "seconds": 0.01},
            "info": {},
            "record": {},
        }

    def call(self, function: str, /, **changes: Any) -> Any:
        return getattr(kiln, function)(**self.valid[function] | changes)

    def test_a_wrong_argument_is_named_with_what_it_must_be(self) -> None:
        functions = {name for name in kiln.__all__ if inspect.isfunction(getattr(kiln, name))}
        self.assertEqual(set(self.valid), functions)
        for function in self.valid:
            self.call(function)
            for name, parameter in inspect.signature(getattr(kiln, function)).parameters.items():
                for value in wrong_values(parameter):
                    with self.subTest(function, name=name, value=value):
                        with self.assertRaises((TypeError, ValueError)) as raised:
                            self.call(function, **{name: value})
                        message = str(raised.exception)
                        self.assertRegex(message, rf"(?s)^(In )?{name}\b.*(must|Convert|needs)")

    def test_a_wrong_entry_is_named(self) -> None:
        cases: list[tuple[str, dict[str, Any], type[Exception], str]] = [
            ("conv", {"stride": (1, 1.5)}, TypeError, "stride is 1.5, but must be an integer"),
            ("conv", {"dilation": (1, 0)}, ValueError, "dilation is 0, but must be an integer"),
            ("conv", {"padding": (0, (0, None))}, TypeError, "padding is None"),
            ("conv", {"padding": (0, (1, 2, 3))}, ValueError, "or (before, after)"),
            ("conv", {"stride": (1, 1, 1)}, ValueError, "3 entries, but a has 2 spatial axes"),
            ("matmul_groups", {"groups": [(MATRIX, MATRIX)]}, TypeError, "groups[0] must pair"),
            ("matmul_groups", {"groups": [(None, PACKED)]}, TypeError, "a of groups[0] must be"),
            ("matmul_groups", {"groups": [(IMAGE, PACKED)]}, ValueError, "must be a matrix"),
            ("save", {"weights": {"w": MATRIX}}, TypeError, "'w' must map"),
            ("save", {"weights": {"\ud800": PACKED}}, ValueError, "A name in weights"),
            ("tune", {"problems": [(1, 16, 32)]}, TypeError, "must be (M, N, K, type)"),
            ("tune", {"problems": [(1, 1.5, 32, "f32")]}, TypeError, "N of problems[0] is 1.5"),
            ("tune", {"problems": [(1, 1, 1, None)]}, TypeError, "type of problems[0] is None"),
        ]
        for function, changes, error, message in cases:
            with self.subTest(message), self.assertRaisesRegex(error, re.escape(message)):
                self.call(function, **changes)

    def test_numpy_s_scalars_and_vectors_serve_as_python_s_do(self) -> None:
        image = np.arange(36, dtype=np.float32).reshape(1, 1, 6, 6)
        plain: dict[str, Any] = {"stride": (2, 1), "padding": 1, "channels_first": True, "bias": 2}
        as_numpy: dict[str, Any] = {name: np.array(value)[()] for name, value in plain.items()}
        assert_array_equal(kiln.conv(image, image, **as_numpy), kiln.conv(image, image, **plain))

    def test_the_library_takes_the_largest_values_that_are_let_through(self) -> None:
        self.assertEqual(self.call("conv", stride=2**20, threads=4096).item(), 16)
        self.assertEqual(self.call("pack", block_size=256).shape, (32, 32))

    def test_every_weight_type_of_the_library_is_let_through(self) -> None:
        with self.assertRaises(ValueError) as raised:
            kiln._kiln.layer_problem(1, 1, 1, "?")
        names = str(raised.exception).partition("auto, ")[2].rstrip(".")
        with self.assertRaisesRegex(ValueError, f"one of {names}.$"):
            kiln.pack(MATRIX, "?")
