import unittest

import torch
from torch.nn.functional import scaled_dot_product_attention

import kiln


class AttentionTest(unittest.TestCase):
    def test_each_float_type_agrees_with_pytorch(self):
        torch.manual_seed(0)
        mask = torch.rand(2, 1, 70, 70) > 0.3
        for dtype, tolerance in (
            (torch.float32, 3e-6),
            (torch.float16, 1e-3),
            (torch.bfloat16, 8e-3),
        ):
            q, k, v = (torch.randn(2, heads, 70, 48).to(dtype) for heads in (6, 2, 2))
            result = torch.as_tensor(kiln.attention(q, k, v, mask=mask))
            stock = scaled_dot_product_attention(
                q.double(), k.double(), v.double(), mask, enable_gqa=True
            )
            self.assertEqual(result.dtype, dtype)
            torch.testing.assert_close(result.double(), stock, atol=tolerance, rtol=0)
