"""Fusing changes no result, whatever else looks at the modules."""

import copy
import pickle
import unittest
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import kiln.torch
from kiln import _kiln


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("nested", "stepwise", "function", "reused", "renamed"):
            self.add_module(name, nn.Linear(20, 20))
        self.act = nn.GELU()

    @torch.no_grad()
    def forward(self, x, twice=False):
        x = self.act(self.nested(x))
        for _ in range(1 + twice):
            x = self.stepwise(x)
            x = self.act(x)
        x = functional.silu(self.function(x))
        y = self.reused(x)
        x = self.act(y) + y
        y = self.renamed(x)
        x = self.act(y)
        return x * y


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5)


class HeadsFirstAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)

    def forward(self, x):
        return self.out(functional.scaled_dot_product_attention(x, x, x).view(-1, 8))


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.SiLU()
    )
    for tensor in model[1].state_dict().values():
        tensor += (torch.rand(tensor.shape) / 2).to(tensor.dtype)
    return model.eval()


class FusionTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())

    def test_attention_s_result_can_be_viewed_as_stock_s_can(self):
        model, x = HeadsFirstAttention(), torch.randn(2, 3, 5, 8)
        expected = model(x)
        self.assertEqual(kiln.torch.convert(model).also_taken, {"": "attention"})
        assert_close(model(x), expected)

    def test_only_values_that_nothing_else_sees_are_fused(self):
        stock, x = Block(), torch.randn(3, 20)
        model = copy.deepcopy(stock)
        fused = kiln.torch.convert(model).fused
        self.assertEqual(fused, {"nested": "gelu", "stepwise": "gelu", "function": "silu"})
        for each in (model, pickle.loads(pickle.dumps(model))):
            with mock.patch.object(_kiln, "torch_activate", wraps=_kiln.torch_activate) as alone:
                assert_close(each(x, twice=True), stock(x, twice=True))
            self.assertEqual(alone.call_count, 2)
        assert_close(model.nested(x), stock.nested(x))
        self.assertIs(type(type(model)()), Block)

    def test_hooks_see_the_values_between_and_change_no_bits(self):
        for model, layer, x in (
            (Block(), "nested", torch.randn(3, 20)),
            (convolutions(), "3", torch.randn(2, 3, 6, 7)),
        ):
            kiln.torch.convert(model)
            expected, seen = model(x), []
            with model.get_submodule(layer).register_forward_hook(
                lambda m, x, y, s=seen: s.append(y)
            ):
                self.assertTrue(torch.equal(model(x), expected))
            self.assertLess(seen[0].min(), -0.3, "the hook saw the activation's result")
            with nn.modules.module.register_module_forward_hook(lambda *_: None):
                self.assertTrue(torch.equal(model(x), expected))

    def test_a_module_that_is_replaced_later_is_the_one_that_runs(self):
        stock, x = Block(), torch.randn(3, 20)
        model = copy.deepcopy(stock)
        kiln.torch.convert(model)
        stock.act = model.act = nn.Softplus()
        assert_close(model(x), stock(x))

    def test_a_forward_whose_source_has_changed_is_left_alone(self):
        class Edited(Block):
            def forward(self, x):
                return self.act(self.nested(x))

        code = Edited.forward.__code__
        Edited.forward.__code__ = code.replace(co_names=("act", "reused"))
        self.assertEqual(kiln.torch.convert(Edited()).fused, {})

    def test_batch_normalisation_is_folded_only_under_fast_math_and_follows_writes(self):
        stock, x = convolutions(), torch.randn(2, 3, 6, 7)
        self.assertEqual(kiln.torch.convert(copy.deepcopy(stock)).fused, {"3": "silu"})
        model = copy.deepcopy(stock)
        fused = kiln.torch.convert(model, fast_math=True).fused
        self.assertEqual(fused, {"0": "batch normalisation and relu", "3": "silu"})
        with mock.patch.object(functional, "batch_norm", side_effect=AssertionError):
            model(x)
        for change in (
            lambda each: each[1].running_var.mul_(3),
            lambda each: each[1].weight.data.neg_(),
            lambda each: each[0].bias.data.add_(1),
            lambda each: each[3].bias.data.add_(1),
            lambda each: each.train(),
            lambda each: each.eval(),
        ):
            for each in (stock, model):
                change(each)
            assert_close(model(x), stock(x))
            assert_close(model.state_dict(), stock.state_dict())
        assert_close(model[0](x), stock[0](x))

    def test_activations_agree_with_stock_in_any_layout_and_size(self):
        base = torch.randn(3, 5, 9, 500) * 3
        layouts = (
            base,
            base.permute(0, 3, 1, 2),
            base[..., :7],
            base[0, 0, 0, 0],
            base[:0],
            base[:1].expand(2, -1, -1, -1),
        )
        for stock in (nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Sigmoid(), nn.Tanh()):
            model = copy.deepcopy(stock)
            self.assertEqual(kiln.torch.convert(model).also_taken, {"": "activation"})
            for x in (*layouts, base.bfloat16(), base.double()):
                assert_close(model(x), stock(x), check_stride=x.numel() > 0)
        in_place, x = nn.SiLU(inplace=True), base.clone()
        kiln.torch.convert(in_place)
        self.assertIs(in_place(x), x)
        assert_close(x, functional.silu(base))

    def test_rms_normalisation_agrees_with_stock(self):
        stock = nn.RMSNorm(1003, eps=1e-3)
        stock.weight.normal_()
        model = copy.deepcopy(stock)
        self.assertEqual(kiln.torch.convert(model).also_taken, {"": "RMS normalisation"})
        for x in (torch.randn(2, 70, 1003), torch.randn(1003, 3).T / 50, torch.zeros(0, 1003)):
            assert_close(model(x), stock(x))

    def test_a_module_s_own_call_of_attention_runs_on_kiln(self):
        model, x = OwnAttention(), torch.randn(2, 5, 16)
        expected = model(x)
        self.assertEqual(kiln.torch.convert(model, example=x).share, 1)
        assert_close(model(x), expected)
