"""Runs ONNX's own node tests of ConvTranspose. It needs the package onnx."""

import unittest
from typing import Any

import numpy as np
from numpy.testing import assert_allclose
from onnx import helper
from onnx.backend.test.case import node
from onnx.backend.test.case.node import convtranspose  # noqa: F401 (Importing it lists its cases.)

import kiln


def conv_transpose_node(attributes: dict[str, Any], x: Any, w: Any, bias: Any = None) -> Any:
    axes = x.ndim - 2
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    pads = attributes.get("pads", [0] * 2 * axes)
    extra = attributes.get("output_padding", [0] * axes)
    upper = attributes.get("auto_pad") == b"SAME_UPPER"
    same = attributes.get("auto_pad", b"").startswith(b"SAME")
    wanted = attributes.get("output_shape", np.multiply(x.shape[2:], strides) if same else [])
    for i, size in enumerate(wanted):
        whole = (x.shape[2 + i] - 1) * strides[i] + (w.shape[2 + i] - 1) * dilations[i] + 1
        extra[i] = max(extra[i], size - whole)
        total = whole + extra[i] - size
        pads[i] = total // 2 if upper else total - total // 2
        pads[axes + i] = total - pads[i]
    return kiln.conv_transpose(
        x,
        w,
        bias=bias,
        stride=strides,
        dilation=dilations,
        padding=list(zip(pads[:axes], pads[axes:], strict=True)),
        output_padding=extra,
        groups=attributes.get("group", 1),
        channels_first=True,
    )


class NodeTest(unittest.TestCase):
    def test_every_case_of_conv_transpose(self) -> None:
        cases = [case for case in node._NodeTestCases if "convtranspose" in case.name]
        self.assertGreaterEqual(len(cases), 10)
        for case in cases:
            attributes = {
                one.name: helper.get_attribute_value(one)
                for one in case.model.graph.node[0].attribute
            }
            for inputs, (expected,) in case.data_sets:
                with self.subTest(case.name):
                    assert_allclose(
                        conv_transpose_node(attributes, *inputs), expected, rtol=1e-6, strict=True
                    )


if __name__ == "__main__":
    unittest.main()
