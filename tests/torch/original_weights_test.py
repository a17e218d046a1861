"""Writes that reach a weight's original memory, and not through the converted layer."""

import copy
import tempfile
import unittest
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import kiln.torch
from kiln import _kiln

IDS = torch.arange(8)


class OriginalWeightsTest(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def model(self, memory: str, tied: bool) -> nn.Module:
        model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
        if memory == "shared":
            model.share_memory()
        elif memory == "numpy":
            for parameter in model.parameters():
                parameter.data = torch.from_numpy(parameter.numpy().copy())
        elif memory == "mapped":
            path = self.folder / f"{len(list(self.folder.iterdir()))}.pt"
            torch.save(model.state_dict(), path)
            model.load_state_dict(torch.load(path, mmap=True), assign=True)
        if tied:
            model[1].weight = model[0].weight
        return model

    def assert_uses(self, model: nn.Module, weight: Any) -> None:
        assert_close(model(IDS), model[0](IDS) @ torch.as_tensor(weight).T + model[1].bias)

    def test_a_write_through_an_earlier_reference_takes_effect(self) -> None:
        references: dict[str, Callable[[Any], Any]] = {
            "parameter": lambda layer: layer.weight,
            "state": lambda layer: layer.state_dict()["weight"],
            "data": lambda layer: layer.weight.data,
            "array": lambda layer: layer.weight.detach().numpy(),
        }
        for memory in ("own", "shared", "numpy", "mapped"):
            for name, take in references.items():
                for tied in (False, True):
                    with self.subTest(memory=memory, reference=name, tied=tied):
                        model = self.model(memory, tied)
                        reference = take(model[1])
                        kiln.torch.convert(model)
                        for row in range(3):
                            self.assert_uses(model, reference)
                            reference[row] = row
                        expected = torch.as_tensor(reference).clone()
                        del reference
                        self.assert_uses(model, expected)

    def test_a_write_to_a_tied_table_takes_effect_in_any_memory(self) -> None:
        for memory in ("own", "shared", "numpy", "mapped", "shared later"):
            for export in (lambda t: t.data, lambda t: t.numpy(), np.from_dlpack):
                with self.subTest(memory=memory, export=export):
                    model = self.model(memory, tied=True)
                    kiln.torch.convert(model)
                    if memory == "shared later":
                        model.share_memory()
                    array = export(model[0].weight.detach())
                    for row in range(3):
                        model(IDS)
                        array[row] = row
                        self.assert_uses(model, model[0].weight)

    def test_an_optimizer_s_step_takes_effect(self) -> None:
        for layer, x in (
            (nn.Linear(32, 8), torch.randn(3, 32)),
            (nn.Conv2d(2, 3, 2), torch.randn(1, 2, 4, 4)),
        ):
            stock = copy.deepcopy(layer)
            optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (stock, layer)]
            with torch.enable_grad():
                (stock(x).sum() + layer(x).sum()).backward()
            kiln.torch.convert(layer)
            layer(x)
            for optimizer in optimizers:
                optimizer.step()
            assert_close(layer(x), stock(x))

    def test_a_tie_to_a_module_that_was_not_converted_survives_copying(self) -> None:
        model = self.model("own", tied=True)
        kiln.torch.convert(model[1])
        for each in (model, copy.deepcopy(model)):
            each[0].weight.data.mul_(2)
            self.assert_uses(each, each[0].weight)

    def test_assigned_weights_follow_their_source(self) -> None:
        model, state = self.model("own", tied=False), {"1.weight": torch.randn(8, 32)}
        kiln.torch.convert(model)
        model.load_state_dict(state, strict=False, assign=True)
        self.assert_uses(model, state["1.weight"].mul_(2))

    def test_an_original_is_freed_once_nothing_else_has_it(self) -> None:
        for memory in ("own", "shared", "numpy", "mapped"):
            model = self.model(memory, tied=False)
            held = [model[1].weight, model.state_dict()]
            storage = weakref.ref(model[1].weight.untyped_storage())
            kiln.torch.convert(model, "q8_0")
            held.clear()
            model(IDS)
            self.assertIsNone(storage(), memory)

    def test_calls_read_no_original_that_cannot_have_changed(self) -> None:
        for memory in ("own", "mapped"):
            for keeps_state in (False, True):
                model = self.model(memory, tied=True)
                _state = model.state_dict() if keeps_state else None
                kiln.torch.convert(model, "q4_0")
                with mock.patch.object(_kiln, "checksum", side_effect=AssertionError(memory)):
                    model(IDS)
                    model(IDS)

    def test_a_mapped_weight_keeps_what_was_written_to_it_before(self) -> None:
        for written in (False, True):
            layer, path = nn.Linear(256, 64, bias=False), self.folder / f"{written}.pt"
            torch.save(layer.state_dict(), path)
            state = torch.load(path, mmap=True)
            layer.load_state_dict(state, assign=True)
            if written:
                state["weight"][20] = 1
            expected = state["weight"].clone()
            kiln.torch.convert(layer)
            assert_close(state["weight"], expected)
            state["weight"].data[40] = expected[40] = 2
            assert_close(layer(torch.eye(256)), expected.T)

    def test_freeing_an_original_s_memory_raises(self) -> None:
        model = self.model("own", tied=False)
        weight = model[1].weight
        kiln.torch.convert(model)
        weight.untyped_storage().resize_(0)
        with self.assertRaisesRegex(RuntimeError, "was freed or moved"):
            model(IDS)

    def test_a_cast_does_not_quantise_a_held_weight_again(self) -> None:
        model = self.model("own", tied=False)
        weight = model[1].weight
        kiln.torch.convert(model, "q8_0")
        packed = model[1].packed
        self.assertEqual(model.bfloat16()(IDS).dtype, weight.dtype)
        self.assertIs(model[1].packed, packed)
