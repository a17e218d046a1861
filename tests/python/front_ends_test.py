"""What Python shares with C++ and C: the options' names, and the operations of an engine."""

import inspect
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import kiln

OPS = Path(__file__).resolve().parents[2] / "ops"
RANDOM = np.random.default_rng(3)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def fields(header, struct):
    """Each field's name, with its default as the header spells it."""
    text = re.sub(r"//.*", "", (OPS / header).read_text())
    body = re.search(rf"struct {struct} \{{(.*?)\n\}}", text, re.DOTALL)[1]
    body = re.sub(r"\(\*(\w+)\)\(.*\)", r"\1", body)  # Pointers to functions.
    return dict(re.findall(r"(\w+)(?:\[\d\])?(?: = ([^;]*))?;", body))


# How C and Python spell the options of C++ that release 0.1.0 named otherwise.
C_NAMES = {
    "order": {"channels_first"},
    "epilogue": {"epilogue", "epilogue_count"},
    "quantization": {"a_zero_point", "w_zero_point"},
}
PYTHON_NAMES = C_NAMES | {
    "strides": {"stride"},
    "dilations": {"dilation"},
    "pad_before": {"padding"},
    "pad_after": {"padding"},
    "epilogue": {"scale", "bias", "activation"},
}
# The header, its structs, those of C, and the functions of Python.
OPERATIONS = [
    (
        "attention/attention.h",
        ["AttentionInputs", "AttentionOptions"],
        ["kiln_attention_inputs", "kiln_attention_options"],
        [kiln.attention],
    ),
    ("conv/conv.h", ["ConvOptions"], ["kiln_conv_options"], [kiln.conv, kiln.plan_conv]),
    (
        "conv/conv_transpose.h",
        ["ConvTransposeOptions"],
        ["kiln_conv_options"],
        [kiln.conv_transpose, kiln.plan_conv_transpose],
    ),
    ("matmul/expert_matmul.h", ["ExpertOptions"], ["kiln_expert_options"], [kiln.matmul_experts]),
    (
        "weights/weight_file.h",
        ["WeightFileOptions"],
        ["kiln_file_options"],
        [kiln.load, kiln.load_attachments],
    ),
    ("tuning/tuner.h", ["TuneOptions"], ["kiln_tune_options"], [kiln.tune]),
]


class FrontEndsTest(unittest.TestCase):
    def test_each_option_of_cpp_is_in_c_and_in_python_with_its_name_and_default(self):
        for header, structs, c_structs, functions in OPERATIONS:
            in_c = {name for one in c_structs for name in fields("frontends/c/kiln_c.h", one)}
            options = [item for one in structs for item in fields(header, one).items()]
            self.assertTrue(options)
            for name, default in options:
                with self.subTest(header, name=name):
                    self.assertLessEqual(C_NAMES.get(name, {name}), in_c)
                    for function in functions:
                        parameters = inspect.signature(function).parameters
                        self.assertLessEqual(PYTHON_NAMES.get(name, {name}), set(parameters))
                        if re.fullmatch(r"true|false|\d+", default):
                            value = int({"true": 1, "false": 0}.get(default, default))
                            self.assertIn(parameters[name].default, (value, None))

    def test_each_activation_of_cpp_is_in_c_and_in_python(self):
        methods = re.findall(
            r"KILN_API Epilogue& (\w+)\(\);", (OPS / "epilogue/epilogue.h").read_text()
        )
        self.assertIn("GeluTanh", methods)
        for method in methods:
            name = re.sub(r"(?<=.)([A-Z])", r"_\1", method).lower()
            self.assertRegex((OPS / "frontends/c/kiln_c.h").read_text(), rf"KILN_{name.upper()}\b")
            kiln.matmul(normal(1, 1), normal(1, 1), activation=name)

    def test_experts_give_each_route_the_bits_of_matmul(self):
        ids = np.array([[2, 0], [-1, 2], [1, 1]])
        for kind, options in [
            ("q4_0", {}),
            ("q4_0", {"quantize_activations": False}),
            ("f16", {"threads": 1}),
        ]:
            experts = [kiln.pack(normal(64, 20), kind) for _ in range(3)]
            for a in normal(3, 64), normal(3, 2, 64), normal(3, 2, 64)[:, :1]:
                y = kiln.matmul_experts(a, experts, ids, **options)
                rows = np.broadcast_to(a.reshape(3, -1, 64), (3, 2, 64))
                for route, chosen in np.ndenumerate(ids):
                    wanted = kiln.matmul(rows[route], experts[chosen], **options)
                    assert_array_equal(y[route], wanted * (chosen >= 0))
        for a, wrong, message in [
            (normal(3, 64), ids + 1, "there are 3 experts"),
            (normal(3, 64), ids + 2**32, "fit 32 bits"),
            (normal(3, 64), ids[0], r"ids must be \[tokens, slots\]"),
            (normal(2, 3, 64), ids, "the 3 tokens of ids"),
            (normal(3, 4, 64)[:, :2], ids, "evenly spaced"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                kiln.matmul_experts(a, experts, wrong)

    def test_key_rows_choose_the_keys_of_a_shared_cache(self):
        q, k, v = normal(2, 3, 8), normal(2, 10, 8), normal(2, 10, 8)
        rows = [7, 2, 9]
        wanted = kiln.attention(q, k[:, rows], v[:, rows])
        assert_array_equal(kiln.attention(q, k, v, key_rows=[7, -1, 2, 9]), wanted)
        with self.assertRaisesRegex(ValueError, "key_rows holds 10"):
            kiln.attention(q, k, v, key_rows=[10])

    def test_columns_and_blocks_come_back_out(self):
        packed = kiln.pack(normal(64, 20), "q5_1")
        assert_array_equal(kiln.unpack_columns(packed, [19, 3, 3]), packed.unpack().T[[19, 3, 3]])
        self.assertEqual(kiln.unpack_columns(packed, []).shape, (0, 64))
        with self.assertRaisesRegex(ValueError, "no column 20"):
            kiln.unpack_columns(packed, [20])
        blocks = kiln.export_blocks(packed)
        self.assertEqual(blocks.shape, (20, 2 * 24))
        assert_array_equal(kiln.pack_blocks(blocks, "q5_1", n=20, k=64).unpack(), packed.unpack())
        with self.assertRaises(ValueError):
            kiln.export_blocks(kiln.pack(normal(64, 20)))

    def test_attachments_are_saved_checked_and_mapped(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "layer.kiln"
        weights, steps = {"w": kiln.pack(normal(4, 4))}, np.arange(6).reshape(2, 3).T
        kiln.save(path, weights, attachments={"steps": steps, "nöte": b"unique", "none": b""})
        self.assertEqual(list(kiln.load(path)), ["w"])
        loaded = kiln.load_attachments(path)
        self.assertEqual(
            {name: data.tobytes() for name, data in loaded.items()},
            {"steps": steps.tobytes(), "nöte": b"unique", "none": b""},
        )
        with self.assertRaisesRegex(ValueError, "must not be a name in weights"):
            kiln.save(path, weights, attachments={"w": b""})
        damaged = path.with_name("damaged.kiln")
        damaged.write_bytes(path.read_bytes().replace(b"unique", b"Unique"))
        with self.assertRaisesRegex(ValueError, "checksum"):
            kiln.load_attachments(damaged)
        self.assertEqual(kiln.load_attachments(damaged, verify=False)["nöte"].tobytes(), b"Unique")

    def test_verbose_logs_each_operation_once(self):
        calls = {
            "Winograd": "conv(ones(1, 28, 28, 32), ones(32, 3, 3, 32), fast_math=True)",
            "Sliding": "conv(ones(1, 9, 9, 32), ones(32, 3, 3, 1), groups=32)",
            "Transposed": "conv_transpose(ones(1, 9, 9, 32), ones(32, 2, 2, 32), stride=2)",
            "Transposed.*sliding": "conv_transpose(ones(1, 9, 9, 8), ones(8, 2, 2, 1), groups=8)",
            "Attention": "attention(ones(2, 4, 8), ones(2, 4, 8), ones(2, 4, 8))",
        }
        script = "import kiln, numpy\nones = lambda *shape: numpy.ones(shape, 'f4')\n"
        script += "".join(f"kiln.{call}\n" * 2 for call in calls.values())
        lines = subprocess.run(
            [sys.executable, "-c", script],
            env={**os.environ, "KILN_VERBOSE": "1"},
            capture_output=True,
            text=True,
            check=True,
        ).stderr.splitlines()
        self.assertEqual(len(lines), len(calls), lines)
        for line, pattern in zip(lines, calls, strict=True):
            self.assertRegex(line, pattern)
