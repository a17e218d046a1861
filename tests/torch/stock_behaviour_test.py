"""A converted layer does what its stock twin does, or raises. It never differs in silence."""

import copy
import io
import itertools
import subprocess
import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import kiln
import kiln.torch


class Conv1D(nn.Module):  # type: ignore[misc]
    """Computes as transformers' does, and is recognised by the same name."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(k, n) / 8)
        self.bias = nn.Parameter(torch.randn(n))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.bias, x, self.weight)


def converted(stock: nn.Module, weights: str = "f32") -> nn.Module:
    model = copy.deepcopy(stock)
    kiln.torch.convert(model, weights)
    return model


def negated(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in memory that holds their negation."""
    return torch.complex(tensor, -tensor).conj().imag


def tied_model() -> nn.Module:
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8))
    model[1].weight = model[0].weight
    return model


class TwinsTest(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())

    def twins(self) -> Iterator[tuple[nn.Module, nn.Module, torch.Tensor]]:
        for stock, x in (
            (nn.Linear(32, 8), torch.randn(3, 32)),
            (Conv1D(8, 32), torch.randn(3, 32)),
            (nn.Conv1d(4, 8, 3), torch.randn(2, 4, 5)),
            (nn.Conv2d(4, 8, 3), torch.randn(2, 4, 5, 5)),
            (nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), torch.randn(2, 4, 5, 5)),
        ):
            yield stock, converted(stock), x


class TypesTest(TwinsTest):
    def test_autocast(self) -> None:
        for (stock, layer, x), dtype in itertools.product(
            self.twins(), (torch.bfloat16, torch.half)
        ):
            with self.subTest(layer=stock, dtype=dtype):
                with torch.autocast("cpu", dtype):
                    assert_close(layer(x), stock(x))
                    assert_close(layer(x.to(dtype)), stock(x.to(dtype)))
                    self.assertEqual(layer(x).dtype, dtype)
                assert_close(layer(x), stock(x))

    def test_casts(self) -> None:
        casts = (torch.double, torch.float, torch.half, torch.bfloat16, torch.double, torch.float)
        for stock, layer, x in self.twins():
            for dtype in casts:
                with self.subTest(layer=stock, dtype=dtype):
                    stock.to(dtype)
                    self.assertIs(layer.to(dtype), layer)
                    assert_close(layer.weight.clone(), stock.weight, atol=0, rtol=0)
                    assert_close(layer(x.to(dtype)), stock(x.to(dtype)))
            with self.assertRaisesRegex(RuntimeError, "on the CPU, not torch.float32 on meta"):
                layer.to("meta")
            assert_close(layer(x), stock(x))
            if x.dim() == 4:
                stock.to(memory_format=torch.channels_last)
                layer.to(memory_format=torch.channels_last)
                assert_close(layer(x), stock(x), check_stride=True)

    def test_quantised_weights_stay_as_they_are(self) -> None:
        layer, x = converted(nn.Linear(32, 8), "q4_0"), torch.randn(3, 32)
        packed = layer.packed
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        assert_close(layer.bfloat16()(x.bfloat16()), y, atol=0, rtol=0)
        self.assertEqual(layer.weight.dtype, torch.bfloat16)
        self.assertIs(layer.packed, packed)

    def test_a_tangent_raises(self) -> None:
        for stock, layer, x in self.twins():
            with self.assertRaisesRegex(RuntimeError, "forward-mode tangent"):
                torch.func.jvp(layer, (x,), (x,))
            with forward_ad.dual_level():
                assert_close(layer(x), stock(x))
                with self.assertRaisesRegex(RuntimeError, "forward-mode tangent"):
                    layer(forward_ad.make_dual(x, x))

    def test_layers_see_lazy_negation(self) -> None:
        for stock, _, x in self.twins():
            expected = stock(x)
            stock.weight = nn.Parameter(negated(stock.weight))
            stock.bias = nn.Parameter(negated(stock.bias))
            self.assertTrue(stock.weight.is_neg() and stock.bias.is_neg())
            kiln.torch.convert(stock)
            assert_close(stock(negated(x)), expected)

    def test_functions_see_lazy_negation(self) -> None:
        a, w, scale, bias = torch.randint(-8, 9, (4, 3, 3)).float()
        expected = a @ w * scale + bias
        for weights in (negated(w), kiln.pack(negated(w))):
            out = negated(bias)
            kiln.matmul(negated(a), weights, scale=negated(scale), bias=out, out=out)
            assert_close(out, expected)
        out = negated(bias)
        kiln.matmul_groups([(negated(a), kiln.pack(w))], out=[out])
        assert_close(out, a @ w)
        x, taps, out = negated(a[None]), negated(w.T[:, None]), negated(torch.ones(1, 3, 3))
        assert_close(kiln.conv(x, taps, out=out)[0], a @ w)
        assert_close(kiln.plan_conv(taps).run(x, out=out)[0], a @ w)


class WritesTest(TwinsTest):
    def test_a_write_to_the_weight_raises(self) -> None:
        writes: list[Callable[[Any, Any], object]] = [
            lambda layer, new: setattr(layer.weight, "data", new),
            lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
            lambda layer, new: setattr(layer, "weight", None),
            lambda layer, new: layer.weight.__setitem__(0, 0),
            lambda layer, new: layer.weight.__setitem__(new > 0, 0),
            lambda layer, new: layer.weight[:4].add_(1),
            lambda layer, new: layer.weight.transpose(0, 1)[1:].mul_(2),
            lambda layer, new: layer.weight.flatten().float().contiguous().zero_(),
            lambda layer, new: layer.weight.view(torch.int32).zero_(),
            lambda layer, new: layer.weight.chunk(2)[1].data.zero_(),
            lambda layer, new: next(iter(layer.weight)).zero_(),
            lambda layer, new: layer.weight.data.copy_(new),
            lambda layer, new: layer.weight.detach().copy_(new),
            lambda layer, new: torch.add(new, 1, out=layer.weight),
            lambda layer, new: torch._foreach_mul_([new, layer.weight], 2),
            lambda layer, new: nn.init.zeros_(layer.weight),
            lambda layer, new: nn.init.kaiming_uniform_(layer.weight),
            lambda layer, new: layer.weight.apply_(abs),
            lambda layer, new: new.set_(layer.weight).zero_(),
            lambda layer, new: layer.weight.untyped_storage().fill_(0),
            lambda layer, new: torch.from_dlpack(layer.weight[0]).zero_(),
            lambda layer, new: layer.weight.detach().numpy().__setitem__(0, 0),
            lambda layer, new: layer.weight[0].numpy()[1:].__imul__(2),
            lambda layer, new: layer.weight.numpy().fill(0),
            lambda layer, new: layer.weight.numpy().sort(),
            lambda layer, new: layer.weight.numpy().put(0, 1),
            lambda layer, new: layer.weight.numpy().setflags(write=True),
            lambda layer, new: np.copyto(layer.weight.numpy(), new.numpy()),
            lambda layer, new: np.putmask(layer.weight.numpy(), new.numpy() > 0, 0),
            lambda layer, new: kiln.matmul(torch.eye(2), torch.eye(2), out=layer.weight),
        ]
        for stock, layer, x in self.twins():
            for (index, write), inference in itertools.product(enumerate(writes), (False, True)):
                with (
                    self.subTest(layer=stock, write=index, inference=inference),
                    torch.inference_mode(inference),
                    self.assertRaisesRegex(RuntimeError, "cannot be changed"),
                ):
                    write(layer, torch.ones(stock.weight.shape))
            assert_close(layer(x), stock(x))

    def test_views_can_be_read_and_copies_written(self) -> None:
        stock = nn.Linear(32, 8)
        weight, expected = converted(stock).weight, stock.weight.detach()
        with torch.inference_mode():
            assert_close(weight.T[3:5] + 0, expected.T[3:5])
        assert_close(weight.clone().mul_(2), expected * 2)
        assert_close(copy.deepcopy(weight[1]).neg_(), -expected[1])
        self.assertEqual(weight[2].tolist(), expected[2].tolist())
        self.assertEqual(weight[2, 3].item(), expected[2, 3].item())
        array = weight.T.numpy().copy()
        array += 1
        np.testing.assert_array_equal(array, expected.T.numpy() + 1)
        assert_close(torch.from_numpy(kiln.matmul(weight, weight.T)), expected @ expected.T)

    def test_compiled_code_can_read_a_weight(self) -> None:
        stock, x = nn.Linear(32, 8), torch.randn(3, 32)
        layer = converted(stock)

        def run(x: torch.Tensor) -> torch.Tensor:
            return layer(x.to(layer.weight.dtype)) + x @ layer.weight.T

        assert_close(torch.compile(run, backend="eager")(x), stock(x) + x @ stock.weight.T)

        for stock, layer, x in self.twins():
            assert_close(torch.compile(layer, backend="eager")(x), stock(x))

    def test_a_write_to_the_bias_takes_effect(self) -> None:
        for stock, layer, x in self.twins():
            for each in (stock, layer):
                each.bias.data[:2] = 5
            assert_close(layer(x), stock(x))
        stock, x = nn.Conv2d(2, 3, 1, bias=False), torch.randn(1, 2, 2, 2)
        layer = converted(stock)
        for bias in (nn.Parameter(torch.randn(3)), None):
            stock.bias = layer.bias = bias
            assert_close(layer(x), stock(x))

    def test_a_write_to_a_tied_embedding_takes_effect(self) -> None:
        writes: list[Callable[[Any], object]] = [
            lambda model: model[0].weight.mul_(2),
            lambda model: model[0].weight.data[3].zero_(),
            lambda model: model[0].weight.detach().numpy().__imul__(3),
            lambda model: setattr(model[0].weight, "data", model[0].weight.flip(0)),
            lambda model: model.load_state_dict({"0.weight": torch.eye(8, 32)}, strict=False),
            lambda model: model.load_state_dict({"1.weight": torch.ones(8, 32)}, strict=False),
            lambda model: setattr(model[1], "weight", model[0].weight),
            lambda model: model.double(),
            lambda model: model.bfloat16(),
        ]
        ids = torch.arange(8)
        for inference, copied in itertools.product((False, True), repeat=2):
            with torch.inference_mode(inference), torch.no_grad():
                stock = tied_model()
                model = copy.deepcopy(converted(stock)) if copied else converted(stock)
                packed = model[1].packed
                model(ids)
                self.assertIs(model[1].packed, packed, "reading the table had it packed again")
                for index, write in enumerate(writes):
                    with self.subTest(write=index, inference=inference, copied=copied):
                        write(stock)
                        write(model)
                        assert_close(model(ids), stock(ids), atol=1e-3, rtol=1e-5)

    def test_a_tie_survives_saving_and_compiling(self) -> None:
        model, ids, file = converted(tied_model(), "q4_0"), torch.arange(8), io.BytesIO()
        torch.save(model, file)
        self.assertNotIn(b"kiln._", file.getvalue(), "a private module is named")
        file.seek(0)
        loaded = torch.load(file, weights_only=False)
        self.assertTrue(torch.equal(torch.compile(loaded, backend="eager")(ids), model(ids)))
        loaded[0].weight.data.zero_()
        self.assertEqual(loaded[1].weight.abs().sum(), 0)


class LoadingTest(TwinsTest):
    def test_weight_and_bias_are_both_taken(self) -> None:
        for strict, assign in itertools.product((False, True), repeat=2):
            for stock, layer, x in self.twins():
                new = {name: torch.randn_like(value) for name, value in stock.state_dict().items()}
                stock.load_state_dict(new)
                self.assertEqual(tuple(layer.load_state_dict(new, strict, assign)), ([], []))
                assert_close(layer(x), stock(x))
                self.assertEqual([name for name, _ in layer.named_parameters()], ["bias"])
                self.assertEqual(layer.load_state_dict({}, False).missing_keys, ["bias", "weight"])
                assert_close(layer(x), stock(x))

    def test_a_fault_in_either_changes_neither(self) -> None:
        layer, x = converted(nn.Linear(32, 8), "q8_0"), torch.randn(3, 32)
        expected = layer(x)
        for fault, cause in (
            ({"weight": torch.ones(8, 33)}, "size mismatch for weight"),
            ({"bias": torch.ones(9)}, "size mismatch for bias"),
            ({"weight": torch.full((8, 32), torch.nan)}, "weight can't be packed: .* is nan"),
        ):
            for assign in (False, True):
                state = {"weight": torch.ones(8, 32), "bias": torch.ones(8)} | fault
                with self.assertRaisesRegex(RuntimeError, cause):
                    layer.load_state_dict(state, assign=assign)
                self.assertTrue(torch.equal(layer(x), expected))

    def test_a_quantised_model_keeps_its_type_and_its_own_state_changes_nothing(self) -> None:
        model, ids = converted(tied_model(), "nbits4"), torch.arange(8)
        expected, state = model(ids), copy.deepcopy(model.state_dict())
        other = tied_model()
        model.load_state_dict(other.state_dict())
        self.assertTrue(torch.equal(model(ids), converted(other, "nbits4")(ids)))
        model.load_state_dict(state)
        self.assertTrue(torch.equal(model(ids), expected))

    def test_tied_layers_stay_tied(self) -> None:
        stock = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        stock[1].weight = stock[0].weight
        model, x, state = converted(stock), torch.randn(8), {"0.weight": torch.randn(8, 8)}
        for each in (stock, model):
            each.load_state_dict(state, strict=False)
        assert_close(model(x), stock(x))
        self.assertIs(model[0].packed, model[1].packed)


class ShutdownTest(unittest.TestCase):
    def test_daemon_threads_may_be_inside_layers_and_finalisers_may_call_them(self) -> None:
        program = """
import sys, threading, time, torch, kiln.torch
linear, conv = torch.nn.Linear(256, 256), torch.nn.Conv2d(8, 8, 3)
kiln.torch.convert(torch.nn.ModuleList([linear, conv]))
x = torch.ones(2, 8, 4, 256)
def loop(call):
    while True:
        call(x)
for call in (linear, conv, lambda x: kiln.matmul(x, x.mT)) * 2:
    threading.Thread(target=loop, args=(call,), daemon=True).start()
time.sleep(0.2)
class Slow:
    def __del__(self):
        time.sleep(0.2)
        print(sys.is_finalizing(), len(linear(x)), len(conv(x)))
sys.modules["slow"] = Slow()
"""
        command = [sys.executable, "-B", "-c", program]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual((result.returncode, result.stdout), (0, "True 2 2\n"), result.stderr)
