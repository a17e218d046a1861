"""Kiln against stock on random graphs. KILN_GRAPH_SEEDS=FIRST:END chooses them."""

import collections
import os
import unittest

import numpy as np
import onnx.printer
import onnxruntime
from harness import ProviderTest, captured_log, kiln_session, stock_session
from random_graph import RandomGraph, run_literally

SEEDS = range(*map(int, os.environ.get("KILN_GRAPH_SEEDS", "0:200").split(":")))


def distance(actual, expected):
    """As a share of the largest value, or of 1, which is the size of the graph's inputs."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    error = np.abs(actual.astype(np.float64) - expected).max(initial=0)
    return np.nan_to_num(error / np.abs(expected).max(initial=1), nan=np.inf)


class RandomGraphTest(ProviderTest):
    def check_graph(self, graph):
        """Gives the layers that Kiln took."""
        proto = graph.finish(*(output.name for output in graph.outputs))
        try:
            with captured_log():
                stocks = stock_session(proto).run(None, graph.feeds)
        except Exception:
            return []  # Its own optimisations break a few graphs.
        literal = run_literally(proto, graph.feeds)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = graph.pick(1, 2)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Without these, each tensor is an allocation of its own, whose bounds a sanitizer knows.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = graph.chance(0.3)
        session = kiln_session(proto, fast_math=graph.chance(0.3), options=options)
        for _ in range(2):  # The second run follows the first's pattern of memory.
            with captured_log():
                results = session.run(None, graph.feeds)
            for output, actual, *both in zip(graph.outputs, results, stocks, literal, strict=True):
                tolerance = 0.1 if output.is_coarse else 0.02 if graph.dtype == np.float16 else 1e-4
                if (error := min(distance(actual, expected) for expected in both)) > tolerance:
                    text = "\n".join([*map(onnx.printer.to_text, graph.nodes), *session.log])
                    self.fail(f"{output} is off by {error} in:\n{text}")
        return session.layers

    def test_each_agrees_with_stock(self):
        counts = collections.Counter()
        for seed in SEEDS:
            with self.subTest(seed=seed):
                graph = RandomGraph(seed)
                for layer in self.check_graph(graph) if graph.outputs else ():
                    counts.update(layer.split("+"))
        print("Nodes taken:", dict(counts.most_common()))
        self.assertGreater(counts.total(), len(SEEDS) // 2)


if __name__ == "__main__":
    unittest.main()
