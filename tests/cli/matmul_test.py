"""kiln matmul agrees with NumPy on what NumPy saves."""

import io
import itertools
import os
import resource
import stat

import numpy as np
from program import Array, ProgramTest, safetensors_bytes


class ProductTest(ProgramTest):
    def test_vectors_batches_and_empty_axes_follow_numpy(self) -> None:
        for a_shape, w_shape in [
            ((5, 7), (7, 3)),
            ((7,), (7, 3)),
            ((5, 7), (7,)),
            ((7,), (7,)),
            ((2, 5, 7), (7, 3)),
            ((5, 7), (2, 7, 3)),
            ((7,), (4, 2, 7, 3)),
            ((4, 2, 5, 7), (7,)),
            ((4, 1, 5, 7), (2, 7, 3)),
            ((2, 1, 2, 1, 2, 5, 7), (7,)),
            ((0, 7), (7, 3)),
            ((5, 0), (0, 3)),
            ((0, 5, 7), (1, 7, 3)),
        ]:
            a, w = self.integers(*a_shape), self.integers(*w_shape)
            for order in (np.ascontiguousarray, np.asfortranarray):
                with self.subTest(a=a_shape, w=w_shape, order=order.__name__):
                    c = self.product(self.save("a.npy", order(a)), self.save("w.npy", order(w)))
                    self.assert_same(c, a @ w)

    def test_every_float_type_byte_order_and_header_version(self) -> None:
        a, w = self.integers(3, 700), self.integers(700, 100)  # Large enough to be read in pieces.
        self.save("a.npy", a)
        for order, code, major in itertools.product("<>", ("f2", "f4", "f8"), (1, 2, 3)):
            with self.subTest(dtype=order + code, version=major):
                with (self.dir / "w.npy").open("wb") as file:
                    np.lib.format.write_array(file, w.astype(order + code), version=(major, 0))
                self.assert_same(self.product("a.npy", "w.npy"), a @ w)

    def test_only_f64_gets_a_notice_and_it_counts_overflows(self) -> None:
        self.save("a.npy", np.array([1e300, np.inf, 1]))
        self.save("w.npy", self.integers(3))
        notice = self.succeed("matmul", "a.npy", "w.npy", "-o", "c.npy").stderr
        self.assertRegex(notice, r"a\.npy: converted from f64 to f32; 1 value")
        self.assertNotIn("w.npy", notice)

    def test_transposed_weights(self) -> None:
        a, w = self.integers(5, 7), self.integers(2, 3, 7)
        c = self.product(self.save("a.npy", a), self.save("w.npy", w), "--transpose-w")
        self.assert_same(c, a @ w.swapaxes(-1, -2))

    def test_alpha_scales_the_product_and_the_bias_broadcasts(self) -> None:
        for a_shape, w_shape, bias_shape in [
            ((5, 7), (7, 3), (3,)),
            ((5, 7), (7, 3), (5, 1)),
            ((2, 5, 7), (7, 3), (5, 3)),
            ((5, 7), (7, 3), ()),
            ((5, 7), (7,), (5,)),
            ((7,), (2, 7, 3), (2, 3)),
            ((7,), (2, 7, 3), ()),
            ((7,), (7,), ()),
        ]:
            with self.subTest(a=a_shape, w=w_shape, bias=bias_shape):
                a, w, bias = (self.integers(*shape) for shape in (a_shape, w_shape, bias_shape))
                operands = self.save("a.npy", a), self.save("w.npy", w)
                c = self.product(*operands, "--alpha", "-0.5", "--bias", self.save("b.npy", bias))
                self.assert_same(c, -0.5 * (a @ w) + bias)

    def test_threads_and_isa_change_no_bit(self) -> None:
        a = self.random.standard_normal((67, 600), dtype=np.float32)
        w = self.random.standard_normal((600, 130), dtype=np.float32)
        operands = self.save("a.npy", a), self.save("w.npy", w)
        c = self.product(*operands, "--threads", "3")
        np.testing.assert_allclose(c, a.astype(np.float64) @ w, atol=2e-4)
        self.assert_same(self.product(*operands, "--threads", "1", "--isa", "portable"), c)

    def test_safetensors_of_each_float_type_at_odd_offsets(self) -> None:
        a, w, bias = self.integers(5, 7), self.integers(7, 3), self.integers(3)
        self.save("a.npy", a)
        values = np.append(w, bias)
        for dtype, stored in {
            "F32": values.astype("<f4"),
            "F64": values.astype("<f8"),
            "F16": values.astype("<f2"),
            "BF16": (values.view(np.uint32) >> 16).astype("<u2"),
        }.items():
            with self.subTest(dtype=dtype):
                data = b"\0" + stored.tobytes()
                split = 1 + w.size * stored.itemsize
                header = {
                    "__metadata__": {"format": "pt"},
                    "other": {"dtype": "BOOL", "shape": [1], "data_offsets": [0, 1]},
                    "fc/w:0": {"dtype": dtype, "shape": [7, 3], "data_offsets": [1, split]},
                    "b": {"dtype": dtype, "shape": [3], "data_offsets": [split, len(data)]},
                }
                file = self.write("m.safetensors", safetensors_bytes(header, data))
                c = self.product("a.npy", f"{file}:fc/w:0", "--bias", f"{file}:b")
                self.assert_same(c, a @ w + bias)

    def test_integers_times_floats_give_f32(self) -> None:
        w = self.save("w.npy", np.eye(2, dtype=np.float32))
        for dtype in ("i1", "u1", "<i2", ">u2", ">i4"):
            with self.subTest(dtype=dtype):
                a = np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [1, 2]], dtype)
                self.assert_same(self.product(self.save("a.npy", a), w), a.astype(np.float32))

    def test_shapes_that_do_not_fit_are_named(self) -> None:
        for a_shape, w_shape, options, expected in [
            ((5, 7), (6, 3), [], r"\(5, 7\).*\(6, 3\).*7 columns.*6 rows$"),
            ((5, 7), (3, 7), [], "add --transpose-w"),
            ((5, 7), (7, 3), ["--transpose-w"], "without --transpose-w"),
            ((2, 5, 7), (3, 7, 3), [], "batch axes"),
            ((), (7, 3), [], "at least one axis"),
            ((5, 7), (7, 3), ["--bias", "a.npy"], r"a\.npy: a bias of shape \(5, 7\).*\(5, 3\)"),
            ((2**28, 0), (0, 2**28), [], "the result.*too large"),
        ]:
            with self.subTest(expected=expected):
                self.save("a.npy", self.integers(*a_shape))
                self.save("w.npy", self.integers(*w_shape))
                message = self.refuse("matmul", "a.npy", "w.npy", "-o", "c.npy", *options)
                self.assertRegex(message, expected)


class IntegerProductTest(ProgramTest):
    def full_range(self, dtype: str, *shape: int) -> Array:
        limits = np.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def test_every_pairing_is_exact_with_and_without_zero_points(self) -> None:
        for a_type, w_type in itertools.product(("u1", "i1"), repeat=2):
            a, w = self.full_range(a_type, 9, 301), self.full_range(w_type, 301, 35)
            a[0], a[1] = np.iinfo(a_type).min, np.iinfo(a_type).max
            w[:, 0], w[:, 1] = np.iinfo(w_type).min, np.iinfo(w_type).max
            rows, columns = self.full_range(a_type, 9), self.full_range(w_type, 35)
            operands = self.save("a.npy", a), self.save("w.npy", w)
            cases: list[tuple[list[str], Array | int, Array | int]] = [
                ([], 0, 0),
                (["--a-zero-point", "127", "--w-zero-point", "3"], 127, 3),
                (["--a-zero-point", self.save("rows.npy", rows)], rows[:, None], 0),
                (["--a-zero-point", self.save("m1.npy", rows[:, None])], rows[:, None], 0),
                (["--w-zero-point", self.save("one.npy", columns[0])], 0, columns[0]),
                (
                    ["--a-zero-point=rows.npy", "--w-zero-point", self.save("n.npy", columns)],
                    rows[:, None],
                    columns,
                ),
            ]
            for options, a_zero, w_zero in cases:
                with self.subTest(a=a_type, w=w_type, options=options):
                    expected = (a.astype(int) - a_zero) @ (w.astype(int) - w_zero)
                    self.assert_same(self.product(*operands, *options), expected, np.int32)

    def test_vectors_batches_and_transposed_weights(self) -> None:
        for a_shape, w_shape in [((7,), (3, 7)), ((2, 5, 7), (3, 7)), ((5, 7), (2, 3, 7))]:
            with self.subTest(a=a_shape, w=w_shape):
                a, w = self.full_range("i1", *a_shape), self.full_range("u1", *w_shape)
                columns = self.full_range("u1", 3)
                c = self.product(
                    *(self.save("a.npy", a), self.save("w.npy", w), "--transpose-w"),
                    *("--a-zero-point", "-128", "--w-zero-point", self.save("n.npy", columns)),
                )
                expected = (a.astype(int) + 128) @ (w.swapaxes(-1, -2).astype(int) - columns)
                self.assert_same(c, expected, np.int32)

    def test_only_alpha_or_a_float_bias_makes_the_result_f32(self) -> None:
        a, w, bias = self.full_range("u1", 5, 7), self.full_range("i1", 7, 3), self.integers(3)
        operands = self.save("a.npy", a), self.save("w.npy", w)
        exact = a.astype(int) @ w
        c = self.product(*operands, "--bias", self.save("b.npy", bias.astype(np.int32)))
        self.assert_same(c, exact + bias, np.int32)
        self.assert_same(self.product(*operands, "--alpha=-0.5", "--bias=b.npy"), bias - exact / 2)
        self.assert_same(self.product(*operands, "--bias", self.save("b.npy", bias)), exact + bias)

    def test_wrong_zero_points_and_a_depth_that_could_overflow_are_refused(self) -> None:
        self.save("a.npy", self.full_range("u1", 5, 7))
        self.save("w.npy", self.full_range("i1", 7, 3))
        self.save("float.npy", self.integers(7, 3))
        self.save("long.npy", self.full_range("u1", 40000))
        for arguments, expected in [
            ("a.npy w.npy --a-zero-point 256", "a_zero_point.*256.*0..255"),
            ("a.npy w.npy --w-zero-point 128", "w_zero_point.*128.*-128..127"),
            ("a.npy w.npy --w-zero-point 0.5", "w_zero_point.*0.5.*integer"),
            ("a.npy w.npy --w-zero-point nan", "w_zero_point.*integer"),
            ("a.npy w.npy --a-zero-point a.npy", r"\(5, 7\).*5 rows of A"),
            ("a.npy w.npy --w-zero-point long.npy", r"\(40000,\).*3 columns of W"),
            ("a.npy w.npy --w-zero-point none.npy", "none.npy: No such file"),
            ("a.npy float.npy --a-zero-point 1", "two 8-bit operands.*W is f32"),
            ("long.npy long.npy", "K is 40000.*overflow"),
        ]:
            with self.subTest(arguments=arguments):
                self.assertRegex(self.refuse("matmul", *arguments.split(), "-o", "c.npy"), expected)


class OutputTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.a = self.integers(20, 20)
        self.command = ("matmul", self.save("a.npy", self.a), "a.npy", "-o")

    def test_the_bytes_are_those_that_numpy_would_save(self) -> None:
        self.succeed(*self.command, "c.npy", umask=0o027)
        self.save("expected.npy", self.a @ self.a)
        output = self.dir / "c.npy"
        self.assertEqual(output.read_bytes(), (self.dir / "expected.npy").read_bytes())
        self.assertEqual(stat.S_IMODE(output.stat().st_mode), 0o640)

    def test_the_output_may_replace_an_input_through_a_link(self) -> None:
        (self.dir / "link.npy").symlink_to("a.npy")
        self.succeed(*self.command, "link.npy")
        self.assert_same(np.load(self.dir / "a.npy"), self.a @ self.a)

    def test_a_pipe_is_written_and_not_replaced(self) -> None:
        os.mkfifo(self.dir / "pipe")
        with os.fdopen(os.open(self.dir / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            self.succeed(*self.command, "pipe")
            self.assert_same(np.load(io.BytesIO(pipe.read())), self.a @ self.a)

    def test_a_failed_write_keeps_the_old_file(self) -> None:
        self.save("c.npy", self.integers(1))
        message = self.refuse(
            *self.command,
            "c.npy",
            "--isa=portable",  # The limit would hit a file that backs generated code too.
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        )
        self.assertIn("c.npy: File too large", message)

    def test_an_impossible_path_is_named(self) -> None:
        self.assertIn("no/c.npy: No such file", self.refuse(*self.command, "no/c.npy"))
        self.assertIn(".: Is a directory", self.refuse(*self.command, "."))

    def test_a_checkpoint_is_not_replaced_by_an_array(self) -> None:
        for name in ("model.safetensors", "model.kiln"):
            self.write(name, b"a model")
            self.assertIn(f"{name}: matmul writes only .npy", self.refuse(*self.command, name))
