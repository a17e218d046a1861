import copy
import json
import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import kiln
import kiln.torch
from kiln import _kiln

IDS = torch.arange(12).view(2, 6)


class Model(nn.Module):
    def __init__(self, width=32, heads=4, activation=nn.GELU, bias=True):
        super().__init__()
        self.table, self.places = nn.Embedding(12, width), nn.Embedding(6, width)
        self.conv = nn.Sequential(
            nn.ConvTranspose1d(width, width, 1), nn.BatchNorm1d(width), activation()
        )
        self.recurrent = nn.LSTM(width, width, batch_first=True)
        self.block = nn.TransformerEncoderLayer(width, heads, 64, batch_first=True)
        self.head = nn.Linear(width, 12, bias=bias)
        self.head.weight, self.again = self.table.weight, self.conv
        self.register_buffer("order", torch.randperm(6), persistent=False)
        self.register_buffer("flags", torch.rand(3, 2).T > 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.gain, self.shifts = torch.rand(()), [torch.rand(width).bfloat16()]
        self.count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]

    def forward(self, ids):
        x = self.table(ids) * self.gain + self.places(self.order) + self.shifts[0] + self.count
        return self.head(self.block(self.recurrent(self.conv(x.mT).mT)[0]))


def blank(**options):
    with torch.device("meta"):
        return Model(**options)


class SavingTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())
        self.path = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve() / "model.kiln"
        self.model = Model().eval()
        self.model.count = 2
        kiln.torch.convert(self.model, "q4_0", fast_math=True)
        kiln.torch.save(self.model, self.path)

    def assert_same(self, loaded):
        self.assertTrue(torch.equal(loaded(IDS), self.model(IDS)))
        assert_close(loaded.state_dict(), self.model.state_dict(), atol=0, rtol=0)

    def assert_refused(self, model, message):
        def snapshot():
            tensors = [*model.parameters(), *model.buffers()]
            return [(type(m), m.training) for m in model.modules()], [*map(id, tensors)]

        before = snapshot()
        with self.assertRaisesRegex(ValueError, message):
            kiln.torch.load(model, self.path)
        self.assertEqual(snapshot(), before)

    def test_any_model_of_the_architecture_gets_the_saved_one_s_bits(self):
        converted = Model()
        kiln.torch.convert(converted, "q8_0")
        for model in (blank(), Model(), Model().half(), converted):
            self.assertIs(kiln.torch.load(model, self.path), model)
            self.assert_same(model)
            self.assertIs(model.table.packed, model.head.packed)
            self.assert_same(copy.deepcopy(model))

    def test_a_model_that_is_not_converted_comes_back_so(self):
        target, self.model = self.model, Model().eval()
        kiln.torch.save(self.model, self.path)
        loaded = kiln.torch.load(blank(), self.path)
        self.assert_same(loaded)
        self.assertIs(loaded.head.weight, loaded.table.weight)
        self.assertIs(type(kiln.torch.load(target, self.path).head), nn.Linear)
        assert_close(target(IDS), self.model(IDS))

    def test_the_default_device_and_inference_mode_change_nothing(self):
        self.addCleanup(torch.set_default_device, None)
        torch.set_default_device("meta")
        with torch.inference_mode():
            kiln.torch.save(self.model, self.path)
            loaded = kiln.torch.load(Model(), self.path)
        torch.set_default_device(None)
        self.assert_same(loaded)
        loaded.head.bias.add_(1)

    def test_weights_are_mapped_and_never_unpacked_or_packed_again(self):
        with (
            mock.patch.object(_kiln, "pack", side_effect=AssertionError),
            mock.patch.object(_kiln.PackedWeights, "unpack", side_effect=AssertionError),
        ):
            loaded = kiln.torch.load(blank(), self.path)
            loaded(IDS)
        lines = Path("/proc/self/maps").read_text().splitlines()
        ends = [line.split()[0].split("-") for line in lines if line.endswith(str(self.path))]
        for address in (
            loaded.places.weight.data_ptr(),
            _kiln.panels_of(loaded.head.packed).ctypes.data,
        ):
            self.assertTrue(any(int(a, 16) <= address < int(b, 16) for a, b in ends))

    def test_a_loaded_model_can_be_written_and_saved_over_its_own_file(self):
        loaded, contents = kiln.torch.load(blank(), self.path), self.path.read_bytes()
        for each in (loaded, self.model):
            each.head.bias.add_(1)
            each.table.weight[3] = 0
        self.assert_same(loaded)
        self.assertEqual(self.path.read_bytes(), contents)
        kiln.torch.save(loaded, self.path)
        self.assert_same(loaded)
        self.assert_same(kiln.torch.load(blank(), self.path))

    def test_another_architecture_is_refused_by_its_first_difference(self):
        longer, shorter = blank(), blank()
        longer.extra = nn.ReLU()
        del shorter.block
        for model, difference in (
            (blank(width=64), r"table.weight has the shape \[12, 32\] in the file, but \[12, 64\]"),
            (blank(activation=nn.ReLU), "conv.2 is a GELU in the file, but a ReLU here"),
            (blank(heads=8), "block.self_attn.head_dim is 8 in the file, but 4 here"),
            (Model(bias=False), "head.bias is in the file, but not in the model"),
            (longer, "extra is in the model, but not in the file"),
            (shorter, "block is in the file, but not in the model"),
        ):
            self.assert_refused(model, f"model.kiln is for another architecture: {difference}")

    def test_settings_are_compared_if_they_change_the_result(self):
        def encoder(**options):
            return nn.TransformerEncoderLayer(8, 2, 8, **options)

        for saved, other, difference in (
            (encoder(), encoder(activation="gelu"), "activation is 'relu' in the file, but 'gelu'"),
            (nn.Softmax(0), nn.Softmax(1), "dim is 0 in the file, but 1 here"),
            (nn.Upsample(4), nn.Upsample(4, mode="bilinear"), "mode is 'nearest'"),
            (nn.Upsample(None, (2.0, 2.0)), nn.Upsample(None, (2.0, 3.0)), "scale_factor is"),
        ):
            kiln.torch.save(saved, self.path)
            self.assert_refused(other, difference)
        kiln.torch.save(nn.Sequential(encoder(dropout=0), nn.ReLU(inplace=True)), self.path)
        kiln.torch.load(nn.Sequential(encoder(dropout=0.5), nn.ReLU()), self.path)

    def test_tensors_in_nested_containers_come_back(self):
        def build():
            model = nn.Identity()
            model.tables = (torch.rand(2), {"a": [torch.rand(3), 1]}, torch.rand(4).sort())
            model.cycle = []
            model.cycle.append(model.cycle)
            return model

        kiln.torch.save(saved := build(), self.path)
        with torch.device("meta"):
            loaded = kiln.torch.load(build(), self.path)
        assert_close(loaded.tables, saved.tables, atol=0, rtol=0)
        self.assertIs(type(loaded.tables[2]), type(saved.tables[2]))

    def test_damaged_newer_and_other_files_are_refused(self):
        contents = self.path.read_bytes()
        manifest = json.loads(
            _kiln.File(os.fsencode(self.path), True).attachment("kiln.torch").tobytes()
        )
        for offset in (64, len(contents) // 2):
            damaged = bytearray(contents)
            damaged[offset] ^= 1
            self.path.write_bytes(damaged)
            self.assert_refused(blank(), "is damaged")
        self.path.write_bytes(contents[:-1])
        self.assert_refused(blank(), "is truncated")
        for version, message in ((1, "is damaged"), (2, "needs a newer Kiln")):
            text = json.dumps(manifest | {"version": version}).encode()
            _kiln.save(os.fsencode(self.path), {b"kiln.torch": np.frombuffer(text, np.uint8)})
            self.assert_refused(blank(), message)
        kiln.save(self.path, {"w": self.model.head.packed})
        self.assert_refused(blank(), "holds only matrices")

    def test_a_save_that_fails_leaves_the_old_file(self):
        contents = self.path.read_bytes()
        for model, message in ((blank(), "on meta"), (self.model.double(), "float64")):
            with self.assertRaisesRegex(ValueError, message):
                kiln.torch.save(model, self.path)
        self.assertEqual(self.path.read_bytes(), contents)
