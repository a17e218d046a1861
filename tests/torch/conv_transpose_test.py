"""kiln.conv_transpose against PyTorch's."""

import random
import unittest

import numpy as np
import torch
from numpy.testing import assert_array_equal

import kiln


class ConvTransposeTest(unittest.TestCase):
    def test_random_layers_give_pytorch_s_results(self) -> None:
        draw, values = random.Random(0), np.random.default_rng(0)
        for _ in range(150):
            axes, groups = range(draw.randint(1, 3)), draw.choice([1, 1, 2, 5])
            channels, outputs = groups * draw.choice([1, 3, 20]), draw.choice([1, 4, 17])
            stride, dilation = ([draw.randint(1, 3) for _ in axes] for _ in range(2))
            options = {
                "stride": stride,
                "dilation": dilation,
                "padding": [draw.randint(0, 1) for _ in axes],
                "output_padding": [draw.randrange(max(stride[i], dilation[i])) for i in axes],
                "groups": groups,
            }
            # Small integers multiply and add exactly, so no tolerance is needed.
            x, w, bias = (
                values.integers(-8, 9, shape).astype(np.float32)
                for shape in (
                    (draw.randint(1, 2), channels, *(draw.randint(3, 6) for _ in axes)),
                    (channels, outputs, *(draw.randint(1, 4) for _ in axes)),
                    groups * outputs,
                )
            )
            with self.subTest(x=x.shape, w=w.shape, **options):
                stock = getattr(torch.nn.functional, f"conv_transpose{len(axes)}d")
                expected = stock(
                    *(torch.from_numpy(a).double() for a in (x, w, bias)), **options
                ).numpy()
                plan = kiln.plan_conv_transpose(w, bias=bias, channels_first=True, **options)
                assert_array_equal(plan.run(x), expected)
                assert_array_equal(plan.unpack(), w)
                x, w, expected = (np.moveaxis(a, 1, -1).copy() for a in (x, w, expected))
                assert_array_equal(kiln.conv_transpose(x, w, bias=bias, **options), expected)
