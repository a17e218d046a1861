import copy
import io
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import unittest
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close

import kiln
import kiln.torch

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def small_model() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 40), nn.Linear(40, 7))


class Named(nn.Linear):
    def name(self) -> str:
        return f"{self.in_features} to {self.out_features}"


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class ConvertTest(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())

    def assert_converts(self, model: nn.Module, x: torch.Tensor, **tolerance: Any) -> None:
        expected = model(x)
        self.assertFalse(kiln.torch.convert(model).left_alone)
        self.assertFalse([p for p in model.parameters() if p.dim() > 1])
        assert_close(model(x), expected, check_stride=expected.numel() > 0, **tolerance)

    def test_linear_layers(self) -> None:
        for x in (torch.randn(9), torch.randn(0, 9), torch.randn(2, 3, 9), torch.randn(9, 4).T):
            for layer in (nn.Linear(9, 20), nn.Linear(9, 20, bias=False)):
                self.assert_converts(layer, x)
        for dtype in (torch.bfloat16, torch.float16):
            self.assert_converts(
                small_model().to(dtype), torch.randn(2, 3, 6, 6, dtype=dtype), atol=0.01, rtol=0
            )

    def test_convolutions_keep_their_options_and_layouts(self) -> None:
        x = torch.randn(2, 4, 9, 11)
        for options in (
            {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
            {"padding": "same", "dilation": 2, "bias": False},
            {"padding": 1, "padding_mode": "reflect", "groups": 2},
            {"groups": 4},
        ):
            for given in (x, x[0], x.to(memory_format=torch.channels_last)):
                with self.subTest(options=options, strides=given.stride()):
                    self.assert_converts(nn.Conv2d(4, 4, (3, 2), **options), given)

    def test_convolutions_of_one_and_three_axes(self) -> None:
        for options in (
            {"stride": 2, "padding": 1},
            {"padding": "same", "dilation": 2, "bias": False},
            {"padding": 1, "padding_mode": "circular", "groups": 2},
            {"groups": 4},
        ):
            sound, video = torch.randn(2, 4, 19), torch.randn(2, 4, 5, 6, 7)
            with self.subTest(options=options):
                for x in (sound, sound[0], sound.mT.contiguous().mT):
                    self.assert_converts(nn.Conv1d(4, 4, 4, **options), x)
                for x in (video, video[0], video.to(memory_format=torch.channels_last_3d)):
                    self.assert_converts(nn.Conv3d(4, 4, (2, 3, 1), **options), x)

    def test_transposed_convolutions(self) -> None:
        kinds = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
        layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
        for axes, (kind, layout) in enumerate(zip(kinds, layouts, strict=True), 1):
            x = torch.randn(2, 4, *(5, 6, 3)[:axes])
            for options in (
                {"stride": 2, "padding": 1, "output_padding": 1},
                {"stride": (3, 1, 2)[:axes], "dilation": 2, "bias": False, "groups": 2},
                {"stride": 2, "groups": 4},
            ):
                with self.subTest(kind=kind, options=options):
                    for given in (x, x[0], x.to(memory_format=layout)):
                        self.assert_converts(kind(4, 4, (3, 2, 4)[:axes], **options), given)
            stock = kind(4, 6, 3, stride=2, groups=2)
            layer = copy.deepcopy(stock)
            kiln.torch.convert(layer)
            for extra in (0, 1):
                size = [extent + extra for extent in stock(x).shape[2:]]
                assert_close(layer(x, output_size=size), stock(x, output_size=size))
            assert_close(layer.state_dict(), stock.state_dict(), atol=0, rtol=0)
            assert_close(layer.double()(x.double(), size), stock.double()(x.double(), size))
            # PyTorch rounds each partial sum.
            assert_close(layer.half()(x.half()), stock.half()(x.half()), atol=0.01, rtol=0)

    def test_subclasses_are_taken_unless_they_change_forward(self) -> None:
        model = nn.Sequential(Named(6, 8), Doubling(8, 8))
        x, state = torch.randn(2, 6), copy.deepcopy(model.state_dict())
        expected = model(x)
        report = kiln.torch.convert(model)
        self.assertEqual((list(report.converted), list(report.left_alone)), (["0"], ["1"]))
        for each in (model, pickle.loads(pickle.dumps(model))):
            self.assertIsInstance(each[0], Named)
            self.assertIsInstance(each[0], kiln.torch.Linear)
            self.assertEqual(each[0].name(), "6 to 8")
            assert_close(each(x), expected)
            assert_close(each.state_dict(), state, atol=0, rtol=0)

    def test_a_convolution_follows_its_attributes_whenever_they_are_set(self) -> None:
        x = torch.randn(2, 4, 9, 9)
        for kind, padding, changes in (
            (nn.Conv2d, 1, {"dilation": (2, 2), "padding": (2, 3)}),
            (nn.Conv2d, 1, {"stride": 2, "padding": (0,)}),
            (nn.Conv2d, 1, {"padding_mode": "circular"}),
            (nn.Conv2d, 1, {"padding": "valid"}),
            (nn.Conv2d, "same", {"dilation": (2, 3)}),
            (nn.ConvTranspose2d, 1, {"stride": (2, 2), "padding": (0, 0), "output_padding": 1}),
        ):
            with self.subTest(kind.__name__, **changes), torch.no_grad():
                stock = nn.Sequential(kind(4, 4, (3, 2), padding=padding), nn.ReLU())
                before, after = copy.deepcopy(stock), copy.deepcopy(stock)
                kiln.torch.convert(after)
                after(x)
                for model in (stock, before, after):
                    for name, value in changes.items():
                        setattr(model[0], name, value)
                kiln.torch.convert(before)
                for model in (before, after):
                    assert_close(model(x), stock(x))
                    assert_close(model[0](x), stock[0](x))

    def test_a_layer_stays_an_instance_of_its_class(self) -> None:
        for layer in (nn.Linear(2, 2), nn.Conv1d(2, 2, 1), nn.ConvTranspose3d(2, 2, 1)):
            kind = type(layer)
            kiln.torch.convert(layer)
            for each in (layer, pickle.loads(pickle.dumps(layer))):
                self.assertIsInstance(each, kind)
                self.assertIsInstance(each, getattr(kiln.torch, kind.__name__))

    def test_activations_and_norms_take_any_number_of_axes(self) -> None:
        model, x = nn.Sequential(nn.RMSNorm(2, 1e-5), nn.SiLU()), torch.randn([2] * 8)
        with torch.no_grad():
            expected = model(x)
            self.assertEqual(len(kiln.torch.convert(model).also_taken), 2)
            assert_close(model(x), expected)

    def test_the_report_gives_kiln_s_share_of_the_multiplications(self) -> None:
        def model() -> nn.Module:
            return nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), Doubling(12, 1))

        judged = kiln.torch.convert(model())
        self.assertEqual((judged.share, judged.rest), (0.5, {"2": 0.5}))
        for inference in (False, True):
            with torch.inference_mode(inference):
                counted = kiln.torch.convert(model(), example=torch.randn(7, 2, 5))
            self.assertEqual((counted.share, counted.rest), (0.8, {"2": 0.2}))
        self.assertIn("Kiln does 80.0% of the multiplications", str(counted))
        self.assertIn("a forward of its own. That is 20.00%", str(counted))

    def test_a_tied_embedding_is_held_once(self) -> None:
        for weights in ("f32", "q4_0"):
            model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 40, bias=False))
            model[1].weight = model[0].weight
            ids, storage = torch.tensor([[39, 0]]), weakref.ref(model[0].weight.untyped_storage())
            report = kiln.torch.convert(model, weights)
            self.assertIsNone(storage())
            self.assertIs(model[0].packed, model[1].packed)
            self.assertEqual(
                (report.packed_bytes, report.unpacked_bytes), (model[1].packed.nbytes, 0)
            )
            self.assertTrue(torch.equal(model[0](ids), model.state_dict()["0.weight"][ids]))
            for wrong in (-1, 40, 2**32):
                with self.assertRaises(IndexError):
                    model(torch.tensor([wrong]))
            # Reading the table brings it back, but not for good.
            storage = weakref.ref(model[0].weight.untyped_storage())
            for _ in range(2):
                model(ids)
            self.assertIsNone(storage())
            model[0].weight = nn.Parameter(torch.ones(40, 32))
            self.assertEqual(model[0](ids).sum(), 64)

    def test_quantises_what_is_whole_blocks_and_frees_the_originals(self) -> None:
        model, x = small_model(), torch.randn(2, 3, 6, 6)
        expected = model(x)
        originals = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.dim() > 1]
        report = kiln.torch.convert(model, "Q8_0")
        self.assertEqual(report.converted, {"0": "f32", "2": "q8_0", "3": "f32"})
        self.assertEqual([original() for original in originals], [None] * 3)
        self.assertEqual(report.unpacked_bytes, 4 * (4 + 40 + 7))
        assert_close(model(x), expected, atol=0.01, rtol=0)
        self.assertFalse(kiln.torch.convert(model).converted)

    def test_lets_go_of_a_mapped_checkpoint(self) -> None:
        model, x = small_model(), torch.randn(2, 3, 6, 6)
        expected = model(x)
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "mapped-model.pt"
        torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, mmap=True), assign=True)
        self.assertIn(path.name, Path("/proc/self/maps").read_text())
        with torch.inference_mode():
            kiln.torch.convert(model)
        self.assertNotIn(path.name, Path("/proc/self/maps").read_text())
        assert_close(model(x), expected)

    def test_a_tied_head_gets_eight_bits_unless_told_otherwise(self) -> None:
        for head, expected in ((None, "q8_0"), ("q4_0", "q4_0")):
            model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 32), nn.Linear(32, 5))
            model[2].weight = model[0].weight
            report = kiln.torch.convert(model, "q4_0", head=head)
            self.assertEqual(report.converted, {"1": "q4_0", "2": expected})

    def test_no_head_has_fewer_than_eight_bits_by_default(self) -> None:
        class Model(nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.table = nn.Embedding(4, 256)
                for name in ("inner", "lm_head", "declared", "same_memory"):
                    self.add_module(name, nn.Linear(256, 4))
                self.same_memory.weight.data = self.table.weight.data
                self.classifier = nn.Linear(96, 4)  # Not whole blocks of 256.
                self.score = nn.Linear(40, 4)  # Nor of 32.

            def get_output_embeddings(self) -> nn.Module:
                return self.declared

        for weights, head, expected, ragged in (
            ("q4_0", None, "q8_0", "f32"),
            ("q4_k", None, "q8_0", "f32"),
            ("q6_k", None, "q8_0", "f32"),
            ("nbits4", None, "nbits8", "nbits8"),
            ("bf16", None, "bf16", "bf16"),
            ("q4_0", "f16", "f16", "f16"),
        ):
            report = kiln.torch.convert(Model(), weights, head=head)
            heads = dict.fromkeys(("lm_head", "declared", "same_memory", "classifier"), expected)
            self.assertEqual(report.converted, {"inner": weights, "score": ragged} | heads)

    def test_reports_what_it_leaves_alone(self) -> None:
        model = nn.ModuleDict(
            {
                "table": nn.Embedding(3, 4),
                "pairs": nn.Bilinear(2, 2, 3),
                "wide": nn.Linear(2, 2).double(),
                "absent": nn.Linear(2, 2, device="meta"),
                "normed": nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
            }
        )
        report = kiln.torch.convert(model)
        self.assertFalse(report.converted)
        self.assertLessEqual(set(model), set(report.left_alone))
        self.assertIn("Left pairs alone: Kiln has no Bilinear.", str(report))

    def test_ties_hooks_and_references_survive(self) -> None:
        table, first, second = nn.Embedding(5, 8), nn.Linear(8, 5), nn.Linear(8, 5)
        first.weight = second.weight = table.weight
        first.register_forward_hook(lambda module, x, y: -y)
        x = torch.randn(8)
        expected = first(x)
        report = kiln.torch.convert(nn.ModuleList([table, first, second, first]))
        assert_close(first(x), expected)
        self.assertIs(first.packed, second.packed)
        self.assertEqual(report.packed_bytes, first.packed.nbytes)

    def test_code_that_reads_a_weight_works_and_code_that_writes_one_fails(self) -> None:
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        x, weight = torch.randn(2, 3, 16), layer.linear1.weight.clone()
        expected = layer(x)
        self.assertEqual(
            list(kiln.torch.convert(layer).converted),
            ["self_attn", "self_attn.out_proj", "linear1", "linear2"],
        )
        assert_close(layer(x), expected)
        self.assertTrue(torch.equal(layer.linear1.weight, weight))
        for target in (layer.linear1.weight, layer.linear1.weight.data):
            with self.assertRaisesRegex(RuntimeError, "cannot be changed"):
                target.zero_()

    def test_saving_and_copying_lose_nothing(self) -> None:
        model, x = small_model(), torch.randn(2, 3, 6, 6)
        state = copy.deepcopy(model.state_dict())
        kiln.torch.convert(model)
        assert_close(model.state_dict(), state, atol=0, rtol=0)
        file = io.BytesIO()
        torch.save(model, file)
        self.assertNotIn(b"kiln._", file.getvalue(), "a private module is named")
        file.seek(0)
        for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
            self.assertTrue(torch.equal(twin(x), model(x)))

    def test_mistakes_raise_with_their_cause(self) -> None:
        layer = nn.Linear(32, 4)
        for name in ("model", "weights", "head"):
            for value in ("q3_0", "int8", "", 4, torch.float16):
                arguments: dict[str, Any] = {"model": layer, name: value}
                with self.assertRaisesRegex((TypeError, ValueError), f"^{name} is .* must be"):
                    kiln.torch.convert(**arguments)
        with self.assertRaisesRegex(TypeError, "call kiln.torch.convert"):
            kiln.torch.Linear(32, 4)
        self.assertIs(type(layer), nn.Linear)
        kiln.torch.convert(layer)
        with self.assertRaisesRegex(ValueError, "A needs 32 columns"):
            layer(torch.zeros(2, 31))
        with self.assertRaisesRegex(TypeError, "must be a torch.Tensor"):
            layer([0.0] * 32)
        with self.assertRaisesRegex(TypeError, "not torch.int8"):
            layer(torch.zeros(2, 32, dtype=torch.int8))
        with torch.enable_grad(), self.assertRaisesRegex(RuntimeError, "no backward pass"):
            layer(torch.zeros(32, requires_grad=True)).sum().backward()

    @unittest.skipUnless(hasattr(torch.jit, "trace"), "this PyTorch has no torch.jit.trace")
    def test_torchscript_is_refused(self) -> None:
        layer = nn.Linear(32, 4)
        kiln.torch.convert(layer)
        with self.assertRaisesRegex(RuntimeError, "cannot be traced"):
            torch.jit.trace(layer, torch.zeros(2, 32))
        with self.assertRaisesRegex(RuntimeError, "cannot be compiled by TorchScript"):
            torch.jit.script(nn.Sequential(layer))

    def test_runs_on_the_threads_of_pytorch_and_starts_none(self) -> None:
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(254, 256))
        x = torch.randn(2, 16, 64, 256)
        kiln.torch.convert(model)
        expected = model(x)
        torch.set_num_threads(5)
        torch.ones(1 << 20).exp()

        def run_times() -> dict[str, int]:
            tasks = Path("/proc/self/task").iterdir()
            return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

        before = run_times()
        self.assertTrue(torch.equal(model(x), expected))
        after = run_times()
        self.assertLessEqual(set(after), set(before))
        self.assertTrue(
            [task for task in after if task != str(os.getpid()) and after[task] > before[task]]
        )

    def test_functions_take_tensors(self) -> None:
        a, w = torch.randint(-8, 9, (2, 8, 8)).bfloat16()
        out = torch.empty(8, 8)
        self.assertIs(kiln.matmul(a, kiln.pack(w.T), out=out), out)
        self.assertTrue(torch.equal(out, a.float() @ w.T.float()))
        layer = nn.Linear(8, 8)
        y = kiln.matmul(out, layer.weight.T, bias=layer.bias, scale=torch.tensor(1.0))
        assert_close(torch.from_numpy(y), layer(out), atol=1e-4, rtol=0)


class ExamplesTest(unittest.TestCase):
    def test_convert(self) -> None:
        runpy.run_path(str(EXAMPLES / "torch_convert.py"))

    def test_two_processes_give_the_bits_of_one(self) -> None:
        command = [sys.executable, "-B", str(EXAMPLES / "torch_shard.py")]
        output = subprocess.check_output(command, text=True, timeout=300)
        self.assertEqual(output.count("N=2048"), 2)
