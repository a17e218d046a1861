"""Runs small models on stock ONNX Runtime with Kiln and without."""

import contextlib
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import kiln.onnxruntime

sys.path.append(str(Path(__file__).parents[3] / "bench/onnxruntime"))
from builder import Model as Model  # noqa: E402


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
        if layers is None:
            self.assertRegex("\n".join(session.log), r"runs (\d+) of \1 nodes, as 1 layer")
        else:
            self.assertCountEqual(session.layers, layers, "\n".join(session.log))
        expected = stock_session(proto).run(None, model.feeds)
        for actual, wanted in zip(session.run(None, model.feeds), expected, strict=True):
            self.assert_close(actual, wanted, tolerance)
        return session

    def check_whole(self, model, outputs, tolerance=None):
        """The same, where one layer takes every node."""
        return self.check(model, outputs, None, tolerance)
