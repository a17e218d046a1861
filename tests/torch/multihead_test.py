import copy
import itertools
import unittest

import torch
from torch import nn
from torch.testing import assert_close

import kiln.torch


def pair(stock):
    for parameter in stock.parameters():
        parameter.data.normal_(std=0.3)
    model = copy.deepcopy(stock.eval())
    return stock, model, kiln.torch.convert(model)


class MultiheadAttentionTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(torch.no_grad())

    def test_every_option_agrees_with_stock(self):
        padding = torch.arange(6) >= torch.tensor([[6], [4]])
        calls = (
            {},
            {"need_weights": False, "key_padding_mask": padding},
            {"attn_mask": torch.ones(6, 6).triu(1).bool(), "is_causal": True},
            {"attn_mask": torch.randn(6, 6, 6), "key_padding_mask": padding * -1e9},
            {"average_attn_weights": False},
        )
        layers = (
            {},
            {"batch_first": True, "bias": False},
            {"kdim": 5, "vdim": 7},
            {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
        )
        for options, call, is_self in itertools.product(layers, calls, (False, True)):
            with self.subTest(options=options, call=list(call), is_self=is_self):
                stock, model, report = pair(nn.MultiheadAttention(24, 3, **options))
                self.assertEqual((report.left_alone, report.share), ({}, 1))
                rows = (2, 6) if stock.batch_first else (6, 2)
                q, k, v = (torch.randn(*rows, width) for width in (24, stock.kdim, stock.vdim))
                if is_self and stock.kdim == 24:
                    k = v = q
                assert_close(model(q, k, v, **call), stock(q, k, v, **call), atol=3e-5, rtol=0)
                assert_close(model(q[0], k[0], v[0]), stock(q[0], k[0], v[0]), atol=3e-5, rtol=0)
                self.assertEqual(list(model.state_dict()), list(stock.state_dict()))
                assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)

    def test_a_transformer_runs_wholly_on_kiln_and_follows_casts(self):
        stock, model, _ = pair(nn.Transformer(32, 4, 1, 1, 48, batch_first=True))
        given = (
            torch.randn(2, 7, 32),
            torch.randn(2, 5, 32),
            None,
            torch.ones(5, 5).triu(1).bool(),
        )
        self.assertEqual(kiln.torch.convert(model, example=given).share, 1)
        assert_close(model(*given), stock(*given))
        wide = (given[0].double(), given[1].double())
        assert_close(model.double()(*wide), stock.double()(*wide))

    def test_mistakes_raise(self):
        _, model, _ = pair(nn.MultiheadAttention(8, 2))
        x = torch.randn(3, 2, 8)
        with self.assertRaisesRegex(RuntimeError, r"attn_mask has the shape \[1, 3\]"):
            model(x, x, x, attn_mask=torch.zeros(1, 3))
        with self.assertRaisesRegex(RuntimeError, "cannot be changed"):
            model.in_proj_weight = nn.Parameter(torch.ones(24, 8))
