"""Builds small models, and runs them on stock ONNX Runtime with Kiln and without."""

import contextlib
import os
import re
import tempfile
import unittest

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import kiln.onnxruntime


class Model:
    """A graph that is written a node at a time. Values are known by their names."""

    def __init__(self, opset=17, dtype=np.float32, seed=0):
        self.opset = opset
        self.dtype = dtype
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []
        self.feeds = {}

    def random(self, *shape, scale=1.0):
        return np.asarray(scale * self.rng.standard_normal(shape), self.dtype)

    def input(self, value, shape="fixed"):
        """`value` is an array or the shape of a random one. `shape` is what the model declares:
        "fixed", "free" for unknown extents, None for an unknown rank, or a list."""
        value = value if isinstance(value, np.ndarray) else self.random(*value)
        name = f"input{len(self.inputs)}"
        if shape == "fixed":
            shape = value.shape
        elif shape == "free":
            shape = [f"{name}_{axis}" for axis in range(value.ndim)]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        self.feeds[name] = value
        return name

    def constant(self, value):
        """Python's floats take the model's type, and its integers int64."""
        if not isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value)
            value = value.astype(self.dtype) if value.dtype.kind == "f" else value
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op, *inputs, outputs=1, **attributes):
        """An input that is neither a name nor None is a constant. `op` may start with a domain."""
        domain, _, op = op.rpartition(".")
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        name = f"{op}{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def finish(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@contextlib.contextmanager
def captured_log():
    """Gives a list, which afterwards holds the lines that ONNX Runtime logged meanwhile."""
    lines = []
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            lines += file.read().decode(errors="replace").replace("\x1b[m", "").splitlines()


def _options(threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def stock_session(model, threads=1):
    options = _options(threads)
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(_source(model), options)


def kiln_session(model, threads=2, fast_math=False, options=None):
    """The session gains `log`, and `layers`: each that Kiln took, such as "Conv+Relu"."""
    options = options or _options(threads)
    options.log_severity_level = 1
    kiln.onnxruntime.add_to(options, fast_math=fast_math)
    with captured_log() as log:
        session = onnxruntime.InferenceSession(_source(model), options, enable_fallback=False)
    session.log = [line[line.index("] Kiln ") + 2 :] for line in log if "] Kiln " in line]
    session.layers = re.findall(r"^Kiln takes (\S+)", "\n".join(session.log), re.MULTILINE)
    return session


class ProviderTest(unittest.TestCase):
    def assert_close(self, actual, expected, tolerance=None):
        """The tolerance is a share of the largest value. Integers must be equal by default."""
        self.assertEqual((actual.shape, actual.dtype), (expected.shape, expected.dtype))
        if tolerance is None:
            tolerance = {np.float32: 1e-5, np.float16: 4e-3}.get(expected.dtype.type, 0)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)

    def check(self, model, outputs, layers, tolerance=None, **options):
        """Kiln takes exactly these layers, and the outputs are stock's. Gives the session."""
        proto = model.finish(*([outputs] if isinstance(outputs, str) else outputs))
        session = kiln_session(proto, **options)
        self.assertCountEqual(session.layers, layers, "\n".join(session.log))
        expected = stock_session(proto).run(None, model.feeds)
        for actual, wanted in zip(session.run(None, model.feeds), expected, strict=True):
            self.assert_close(actual, wanted, tolerance)
        return session
