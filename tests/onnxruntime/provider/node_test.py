"""ONNX's own node tests, for every operator that the provider's source names.

A test's operands are all inputs, and Kiln takes a product only if its weights are constant, and an
activation or a pooling only next to a product. So each test runs in several forms.
"""

import collections
import pathlib
import unittest
import warnings

import numpy as np
import onnx
import onnxruntime
from harness import ProviderTest, captured_log, kiln_session, stock_session
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

# In one form or another, Kiln must take tests of each of these.
TAKEN = {
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "HardSwish"),
    *("Pad", "Resize", "Slice", "Upsample"),
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
    "RMSNormalization",
    *("Add", "Sub", "Mul", "Div", "Sum", "Min", "Max", "BatchNormalization"),
    *("Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "Tanh", "Gelu", "Swish"),
}
KILNS_TYPES = (np.float32, np.float16, np.int8, np.uint8)


def as_given(model, feeds):
    return True


def with_constants(model, feeds):
    """All inputs but the first become initializers."""
    for value in model.graph.input[1:]:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
    del model.graph.input[1:]
    return len(model.graph.initializer) > 0


def behind_a_product(model, feeds):
    """The first input is multiplied by the identity."""
    name, x = next(iter(feeds.items()))
    if x.dtype.kind != "f" or x.ndim == 0 or x.size == 0 or not np.isfinite(x).all():
        return False
    precede(model, feeds, "MatMul", np.eye(x.shape[-1], dtype=x.dtype))
    return True


def between_convolutions(model, feeds):
    """The first input and the first output pass through filters that change nothing."""
    x, y = next(iter(feeds.values())), model.graph.output[0]
    axes = y.type.tensor_type.shape.dim
    if x.dtype.kind != "f" or not 3 <= x.ndim <= 5 or x.size == 0 or not np.isfinite(x).all():
        return False

    def identity(channels):
        return np.eye(channels, dtype=x.dtype).reshape(channels, channels, *[1] * (x.ndim - 2))

    if len(axes) == x.ndim and axes[1].dim_value > 0:
        model.graph.initializer.append(numpy_helper.from_array(identity(axes[1].dim_value), "last"))
        model.graph.node.append(helper.make_node("Conv", [y.name, "last"], ["result"]))
        y.name = "result"
    precede(model, feeds, "Conv", identity(x.shape[1]))
    return True


def between_convolutions_with_constants(model, feeds):
    return with_constants(model, feeds) and between_convolutions(model, feeds)


def behind_a_product_with_constants(model, feeds):
    return with_constants(model, feeds) and behind_a_product(model, feeds)


def precede(model, feeds, op, weights):
    first = model.graph.input[0]
    model.graph.initializer.append(numpy_helper.from_array(weights, "identity"))
    model.graph.node.insert(0, helper.make_node(op, ["source", "identity"], [first.name]))
    feeds["source"] = feeds.pop(first.name)
    first.name = "source"


FORMS = (
    as_given,
    with_constants,
    behind_a_product,
    behind_a_product_with_constants,
    between_convolutions,
    between_convolutions_with_constants,
)


def loads(model):
    try:
        with captured_log():
            return stock_session(model)
    except Exception:
        return None


def newest_opset():
    """ONNX is often some operator sets ahead of ONNX Runtime."""
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        text = (
            f'<ir_version: 10, opset_import: ["": {version}]> g (float x) => (y) {{ y = Neg(x) }}'
        )
        if loads(onnx.parser.parse_model(text)):
            return version


def cases_by_operator():
    """Each case is its name, model, feeds and expected outputs. One that spells its operator out
    in other nodes is filed under that operator."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    newest, cases = newest_opset(), collections.defaultdict(list)
    operators = {case.name: case.model.graph.node[0].op_type for case in collected}
    for case in collected:
        inputs, outputs = case.data_sets[0]
        if not all(isinstance(one, np.ndarray | np.generic) for one in (*inputs, *outputs)):
            continue
        if not inputs or inputs[0].dtype not in KILNS_TYPES:
            continue
        case.model.ir_version = 10
        for opset in case.model.opset_import:
            opset.version = min(opset.version, newest)
        names = [value.name for value in case.model.graph.input]
        feeds = dict(zip(names, map(np.asarray, inputs), strict=True))
        operator = operators[case.name.partition("_expanded")[0]]
        cases[operator].append((case.name, case.model, feeds, outputs))
    return cases


def outputs_of(session, feeds):
    """None if it fails."""
    try:
        with captured_log():
            return session.run(None, feeds)
    except Exception:
        return None


class NodeTest(ProviderTest):
    def is_close(self, actual, expected):
        try:
            self.assert_close(actual, np.asarray(expected))
        except AssertionError:
            return False
        return True

    def check_form(self, model, feeds, expected, added):
        """Whether Kiln ran any node besides those that the form added."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        if added and len(model.graph.node) == added + 1:  # It would fold some into the product.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = kiln_session(model, options=options)
        except Exception:
            self.assertIsNone(loads(model), "it loads without Kiln")
            return False
        if sum(len(layer.split("+")) for layer in session.layers) <= added:
            return False
        results, stocks = outputs_of(session, feeds), outputs_of(loads(model), feeds)
        if results is None:
            self.assertIsNone(stocks, "it runs without Kiln")
            return False
        for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            # Stock misses a few expected values, and the nodes that Kiln leaves then do too.
            if not self.is_close(actual, wanted):
                self.assertIsNotNone(stocks, f"output {index} is not the expected one")
                self.assertFalse(self.is_close(stocks[index], wanted), "only stock is right")
                self.assert_close(actual, stocks[index])
        return True

    def check_case(self, name, original, inputs, expected):
        """Whether Kiln took it, in any form."""
        is_taken = False
        for form in FORMS:
            model, feeds = onnx.ModelProto(), dict(inputs)
            model.CopyFrom(original)
            if form(model, feeds):
                added = len(model.graph.node) - len(original.graph.node)
                with self.subTest(name, form=form.__name__):
                    is_taken |= self.check_form(model, feeds, expected, added)
        return is_taken

    def test_every_case_that_kiln_takes_gives_the_expected_outputs(self):
        folder = pathlib.Path(__file__).parents[3] / "ops/frontends/onnxruntime"
        source, counts = "".join(file.read_text() for file in folder.rglob("*.cc")), {}
        for operator, cases in sorted(cases_by_operator().items()):
            if f'"{operator}"' in source and (taken := sum(self.check_case(*c) for c in cases)):
                counts[operator] = f"{operator} {taken}/{len(cases)}"
        print("Cases taken:", ", ".join(counts.values()))
        self.assertEqual(TAKEN - counts.keys(), set())


if __name__ == "__main__":
    unittest.main()
