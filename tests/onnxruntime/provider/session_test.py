"""What a session can do on stock ONNX Runtime, it can do on Kiln."""

import concurrent.futures
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import threading
import unittest

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from harness import Model, ProviderTest, captured_log, kiln_session, stock_session
from onnx import numpy_helper
from random_graph import RandomGraph

import kiln.onnxruntime


def network(seed=0):
    """It takes any number of images of any size. Kiln leaves its square root."""
    model = Model(seed=seed)
    x = model.input((2, 16, 12, 12), ["batch", 16, "height", "width"])
    for _ in range(2):
        filters, bias = model.random(16, 16, 3, 3, scale=0.1), model.random(16)
        x = model.op("Relu", model.op("Conv", x, filters, bias, pads=[1] * 4))
    x = model.op("Sqrt", model.op("ReduceMax", x, axes=[2, 3], keepdims=0))
    return model, model.finish(model.op("Gemm", x, model.random(16, 40), model.random(40)))


NETWORK_LAYERS = ["Conv+Relu", "Conv+Relu", "ReduceMax", "Gemm"]


def parsed(text, **weights):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def options_with(entries=None, **attributes):
    options = onnxruntime.SessionOptions()
    for name, value in ({"intra_op_num_threads": 2} | attributes).items():
        setattr(options, name, value)
    for key, value in ({"session.intra_op.allow_spinning": "0"} | (entries or {})).items():
        options.add_session_config_entry(key, value)
    return options


class SessionTest(ProviderTest):
    def setUp(self):
        self.model, self.proto = network()
        self.random = self.model.random
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_agrees(self, session, proto=None, feeds=None):
        feeds = feeds or self.model.feeds
        expected = stock_session(proto or self.proto).run(None, feeds)
        for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
            self.assert_close(actual, wanted)


class ShapesTest(SessionTest):
    def test_shapes_may_change_from_run_to_run(self):
        for fast_math in (False, True):
            session = kiln_session(self.proto, fast_math=fast_math)
            self.assertEqual(session.layers, NETWORK_LAYERS)
            for batch, height, width in ((1, 1, 1), (3, 40, 33), (0, 5, 5), (1, 2, 70), (1, 1, 1)):
                self.assert_agrees(session, feeds={"input0": self.random(batch, 16, height, width)})

    def test_the_rank_may_change_from_run_to_run(self):
        model = Model()
        y = model.op("MatMul", model.input((3, 64), None), model.random(64, 48))
        proto = model.finish(model.op("Add", y, model.random(48)))
        session = kiln_session(proto)
        self.assertEqual(session.layers, ["MatMul+Add"])
        for rows in ((), (5,), (2, 0), (2, 1, 3), (1, 2, 1, 2, 1, 2, 1, 2, 1)):
            self.assert_agrees(session, proto, {"input0": self.random(*rows, 64)})

    def test_a_wrong_shape_is_an_error_and_the_session_lives_on(self):
        def product(model):
            y = model.op("MatMul", model.input((3, 64), None), model.random(64, 48))
            return model.op("Add", y, model.input((3, 48), None))

        def gemm(model):
            a, c = model.input((3, 64), None), model.input((3, 48), None)
            return model.op("Gemm", a, model.random(64, 48), c)

        def convolution(model):
            y = model.op("Conv", model.input((2, 16, 6, 6), "free"), model.random(16, 16, 3, 3))
            return model.op("Add", y, model.input((2, 16, 4, 4), "free"))

        def convolution_of_any_rank(model):
            return model.op("Conv", model.input((2, 16, 6, 6), None), model.random(16, 16, 3, 3))

        for build, name, shapes in (
            (product, "input0", [(), (63,), (3, 65), (3, 0), (64, 3), (4, 64)]),
            (product, "input1", [(47,), (2, 48), (3, 49), (0, 48)]),
            (gemm, "input0", [(64,), (1, 3, 64), (3, 63)]),
            (gemm, "input1", [(3,), (4, 48)]),
            (convolution, "input0", [(2, 15, 6, 6), (2, 32, 6, 6), (2, 16, 1, 6), (3, 16, 6, 6)]),
            (convolution, "input1", [(2, 16, 4, 5), (2, 8, 4, 4)]),
            (convolution_of_any_rank, "input0", [(), (16,), (16, 6, 6), (2, 16, 6, 6, 6)]),
        ):
            model = Model()
            proto = model.finish(build(model))
            session = kiln_session(proto)
            self.assertEqual(len(session.layers), 1)
            for shape in shapes:
                with self.subTest(build.__name__, name=name, shape=shape):
                    with captured_log(), self.assertRaisesRegex(Exception, "Kiln: "):
                        session.run(None, model.feeds | {name: self.random(*shape)})
                    self.assert_agrees(session, proto, model.feeds)


class WeightsTest(SessionTest):
    def test_external_data_serves(self):
        path = self.folder / "é model.onnx"
        onnx.save(network()[1], path, save_as_external_data=True, location="w", size_threshold=0)
        session = kiln_session(path)
        self.assertEqual(session.layers, NETWORK_LAYERS)
        self.assert_agrees(session)

    def test_an_initializer_that_a_run_may_override_is_not_packed(self):
        proto = parsed(
            """g (float[8, 64] x, float[64, 64] v, float[64] b) => (float[8, 64] y) {
                h = MatMul(x, v)  p = MatMul(h, w)  y = Mul(p, b) }""",
            v=self.random(64, 64),
            w=self.random(64, 64),
            b=self.random(64),
        )
        session = kiln_session(proto)
        self.assertIn("MatMul+Mul", session.layers)
        for overrides in ({}, {"v": self.random(64, 64)}, {"b": self.random(64)}, {}):
            self.assert_agrees(session, proto, {"x": self.random(8, 64)} | overrides)

    def test_weights_may_come_from_the_options(self):
        text = "g (float[8, 64] x) => (float[8, 64] y) { y = MatMul(x, w) }"
        w = self.random(64, 64)
        value = onnxruntime.OrtValue.ortvalue_from_numpy(w)
        shared, external = options_with(), options_with()
        shared.add_initializer("w", value)
        external.add_external_initializers(["w"], [value])
        onnx.save(parsed(text, w=0 * w), self.folder / "zero.onnx", save_as_external_data=True)
        left = kiln_session(parsed(text, w=0 * w), options=shared)
        self.assertIn('weights that AddInitializer gave, such as "w"', left.log[0])
        taken = kiln_session(self.folder / "zero.onnx", options=external)
        self.assertEqual((left.layers, taken.layers), ([], ["MatMul"]))
        for session in (left, taken):
            self.assert_agrees(session, parsed(text, w=w), {"x": self.random(8, 64)})

    def test_what_a_layer_reads_in_a_run_may_come_from_the_options(self):
        for body in (
            "p = MatMul(x, w) y = Add(p, b)",
            "y = Gemm(x, w, b)",
            "y = If(on) <"
            "then_branch = t () => (float[8, 64] u) { p = MatMul(x, w) u = Mul(p, b) },"
            "else_branch = e () => (float[8, 64] v) { v = Neg(x) }>",
        ):
            with self.subTest(body):
                text = f"g (float[8, 64] x, bool on) => (float[8, 64] y) {{ {body} }}"
                w, b = self.random(64, 64), self.random(64)
                options, value = options_with(), onnxruntime.OrtValue.ortvalue_from_numpy(b)
                options.add_initializer("b", value)
                session = kiln_session(parsed(text, w=w, b=0 * b), options=options)
                self.assertTrue(session.layers or "If" in body)
                feeds = {"x": self.random(8, 64), "on": np.array(True)}
                self.assert_agrees(session, parsed(text, w=w, b=b), feeds)

    def test_an_image_has_the_same_bits_in_any_batch_and_on_any_threads(self):
        x = self.random(3, 16, 40, 40)
        for fast_math in False, True:
            one, two = (kiln_session(self.proto, threads, fast_math) for threads in (1, 2))
            (y,) = one.run(None, {"input0": x})
            np.testing.assert_array_equal(two.run(None, {"input0": x})[0], y)
            np.testing.assert_array_equal(two.run(None, {"input0": x[2:]})[0], y[2:])

    def test_nodes_whose_results_nothing_reads_are_left(self):
        model = Model()
        x = model.op("Conv", model.input((1, 8, 4, 4)), model.random(8, 8, 1, 1))
        model.op("MaxPool", x, kernel_shape=[2, 2])
        model.op("Relu", model.op("MatMul", x, model.random(4, 4)))
        self.check(model, model.op("Conv", x, model.random(8, 8, 1, 1)), ["Conv", "Conv"])

    def test_layers_with_one_filter_keep_their_own_geometry_and_steps(self):
        model = Model()
        x, w = model.input((1, 8, 9, 9)), model.constant(model.random(8, 8, 3, 3))
        geometries = {}, {}, {"strides": [2, 1]}, {"dilations": [1, 2]}, {"pads": [0, 1, 1, 0]}
        outputs = [model.op("Conv", x, w, model.random(8), **each) for each in geometries]
        self.check(model, outputs, 5 * ["Conv"])

    def test_a_packed_weight_may_have_other_readers(self):
        proto = parsed(
            """g (float[8, 64] x, int64[3] i) => (float[8, 64] y, float[3, 64] z, float[64, 64] w) {
                h = MatMul(x, w)  y = Gemm<transB = 1>(h, w)  z = Gather(w, i) }""",
            w=self.random(64, 64),
        )
        session = kiln_session(proto)
        self.assertEqual(session.layers, ["MatMul", "Gemm"])
        self.assert_agrees(session, proto, {"x": self.random(8, 64), "i": np.array([5, 0, 63])})


class ControlFlowTest(SessionTest):
    def assert_layers(self, session, outside, inside):
        takes_subgraphs = not "1.24.0" <= onnxruntime.__version__ < "1.24.4"
        self.assertCountEqual(session.layers, outside + inside * takes_subgraphs)

    def test_branches_use_weights_from_outside(self):
        proto = parsed(
            """g (bool c, float[8, 64] x) => (float[8, 64] y) {
                h = MatMul(x, w)
                y = If(c) <
                    then_branch = a () => (float[8, 64] t) { p = MatMul(h, w)  t = Relu(p) },
                    else_branch = b () => (float[8, 64] e) { q = MatMul(x, v)  e = Mul(q, h) }>
            }""",
            v=self.random(64, 64),
            w=self.random(64, 64),
        )
        session = kiln_session(proto)
        self.assert_layers(session, ["MatMul"], ["MatMul+Relu", "MatMul+Mul"])
        for condition in (True, False):
            self.assert_agrees(session, proto, {"c": np.array(condition), "x": self.random(8, 64)})

    def test_branches_may_give_one_name_to_different_weights(self):
        proto = parsed("""g (bool c, float[8, 64] x) => (float[8, 64] y) {
            y = If(c) <then_branch = a () => (float[8, 64] t) { t = MatMul(x, w) },
                       else_branch = b () => (float[8, 64] t) { t = MatMul(x, w) }> }""")
        for branch in proto.graph.node[0].attribute:
            branch.g.initializer.append(numpy_helper.from_array(self.random(64, 64), "w"))
        session = kiln_session(proto)
        self.assert_layers(session, [], ["MatMul", "MatMul"])
        for condition in (True, False):
            self.assert_agrees(session, proto, {"c": np.array(condition), "x": self.random(8, 64)})

    def test_a_loop_carries_images_and_reads_one_from_outside(self):
        proto = parsed(
            """g (int64 n, float[1, 16, 7, 9] x) => (y, all) {
                h = Conv<pads = [1, 1, 1, 1]>(x, w)
                y, all = Loop(n, "", x) <body = step (int64 i, bool go, float[1, 16, 7, 9] s)
                        => (bool on, float[1, 16, 7, 9] next, float[1, 16, 7, 9] each) {
                    on = Identity(go)
                    each = Conv<pads = [1, 1, 1, 1]>(s, w)
                    p = Conv<pads = [1, 1, 1, 1]>(each, w)
                    next = Add(p, h) }> }""",
            w=self.random(16, 16, 3, 3, scale=0.08),
        )
        session = kiln_session(proto)
        self.assert_layers(session, ["Conv"], ["Conv", "Conv+Add"])
        for count in (3, 0, 1):
            self.assert_agrees(
                session, proto, {"n": np.array(count), "x": self.random(1, 16, 7, 9)}
            )

    def test_a_models_own_function_is_taken(self):
        proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "mine": 1]>
            g (float[8, 64] x) => (float[8, 64] y) { h = mine.Layer(x, w)  y = mine.Layer(h, w) }
            <domain: "mine", opset_import: ["": 17]>
            Layer (a, b) => (c) { p = MatMul(a, b)  c = Relu(p) }""")
        proto.graph.initializer.append(numpy_helper.from_array(self.random(64, 64), "w"))
        session = kiln_session(proto)
        self.assertEqual(session.layers, ["MatMul+Relu"] * 2)
        self.assert_agrees(session, proto, {"x": self.random(8, 64)})


class OptionsTest(SessionTest):
    def test_each_of_a_sessions_options_serves(self):
        levels = onnxruntime.GraphOptimizationLevel
        for attributes in (
            {"graph_optimization_level": levels.ORT_DISABLE_ALL},
            {"graph_optimization_level": levels.ORT_ENABLE_BASIC},
            {"graph_optimization_level": levels.ORT_ENABLE_EXTENDED},
            {"execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL, "inter_op_num_threads": 2},
            {"execution_order": onnxruntime.ExecutionOrder.PRIORITY_BASED},
            {"enable_cpu_mem_arena": False},
            {"enable_mem_pattern": False, "enable_mem_reuse": False},
            {"use_deterministic_compute": True},
            {"intra_op_num_threads": 5},
            {"entries": {"session.disable_prepacking": "1"}},
            {"entries": {"session.use_env_allocators": "1"}},
            {"entries": {"session.use_device_allocator_for_initializers": "1"}},
            {"entries": {"session.dynamic_block_base": "4"}},
        ):
            with self.subTest(attributes):
                session = kiln_session(self.proto, options=options_with(**attributes))
                self.assertEqual(session.layers, NETWORK_LAYERS)
                for _ in range(2):  # The second run follows the first's pattern of memory.
                    self.assert_agrees(session)

    def test_options_that_forbid_or_save_compiled_nodes_do_not_fail(self):
        saved = self.folder / "context.onnx"
        for entries in (
            {"session.disable_model_compile": "1"},
            {"ep.context_enable": "1", "ep.context_file_path": str(saved)},
        ):
            with self.subTest(entries):
                session = kiln_session(self.proto, options=options_with(entries))
                self.assertRegex("\n".join(session.log), f"Kiln stands aside.*{[*entries][0]}")
                self.assert_agrees(session)

    def test_a_model_that_stock_has_optimised_runs(self):
        for name in ("model.onnx", "model.ort"):
            for level in onnxruntime.GraphOptimizationLevel.__members__.values():
                with self.subTest(name, level=level):
                    path = str(self.folder / name)
                    options = options_with(
                        optimized_model_filepath=path,
                        graph_optimization_level=level,
                        log_severity_level=3,
                    )
                    onnxruntime.InferenceSession(self.proto.SerializeToString(), options)
                    session = kiln_session(path)
                    self.assertIn("Gemm", session.layers)
                    self.assert_agrees(session)

    def test_the_profile_has_kilns_layers(self):
        options = options_with(enable_profiling=True, profile_file_prefix=f"{self.folder}/profile")
        session = kiln_session(self.proto, options=options)
        self.assert_agrees(session)
        with captured_log():
            events = json.loads(pathlib.Path(session.end_profiling()).read_text())
        providers = [event["args"].get("provider") for event in events]
        self.assertEqual(providers.count(kiln.onnxruntime.PROVIDER), len(NETWORK_LAYERS))

    def test_results_go_straight_to_bound_memory(self):
        session = kiln_session(self.proto)
        (expected,) = session.run(None, self.model.feeds)
        guarded = np.full(expected.size + 2, np.nan, np.float32)
        binding = session.io_binding()
        binding.bind_cpu_input("input0", self.model.feeds["input0"])
        name, address = session.get_outputs()[0].name, guarded[1:].ctypes.data
        binding.bind_output(name, "cpu", 0, np.float32, expected.shape, address)
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(guarded, [np.nan, *expected.flat, np.nan])

    def test_the_log_says_what_was_taken_but_only_at_the_info_level(self):
        proto = parsed(
            """g (float[8, 64] x, double[8, 8] d) => (float[8, 64] y, double[8, 8] e) {
                h = MatMul(x, w)  y = Relu(h)  [square] e = MatMul(d, d) }""",
            w=self.random(64, 64),
        )
        self.assertRegex(
            "\n".join(kiln_session(proto).log),
            r'Kiln takes MatMul\+Relu -> "y"\nKiln leaves MatMul "square": .+\n.* 2 of 3 nodes',
        )
        proto.graph.node[2].CopyFrom(onnx.helper.make_node("Mish", ["d"], ["e"]))  # It is inlined.
        proto.opset_import[0].version = 18
        self.assertEqual(len(kiln_session(proto).log), 2)

        options = options_with()
        kiln.onnxruntime.add_to(options)
        with captured_log() as log:
            session = onnxruntime.InferenceSession(self.proto.SerializeToString(), options)
            self.assert_agrees(session)
        self.assertEqual(log, [])


class ConcurrencyTest(SessionTest):
    def race(self, threads):
        """Each caller meets the shapes in another order, so first calls race too."""
        protos = [network(seed)[1] for seed in range(2)]
        images = [self.random(1 + size % 3, 16, size, 40 - size) for size in range(3, 36, 4)]
        jobs = [(which, {"input0": image}) for image in images for which in range(2)]
        alone = [kiln_session(proto, threads=1, fast_math=True) for proto in protos]
        shared = [kiln_session(proto, threads, fast_math=True) for proto in protos]
        start = threading.Barrier(4)

        def run(seed):
            order = np.random.default_rng(seed).permutation(len(jobs))
            start.wait()
            return {i: shared[jobs[i][0]].run(None, jobs[i][1])[0] for i in order}

        with concurrent.futures.ThreadPoolExecutor(start.parties) as pool:
            results = list(pool.map(run, range(start.parties)))
        for i, (which, feeds) in enumerate(jobs):
            (expected,) = alone[which].run(None, feeds)
            for result in results:
                np.testing.assert_array_equal(result[i], expected)

    def test_runs_may_overlap_on_their_callers_threads(self):
        self.race(threads=1)

    def test_first_runs_of_every_kind_of_layer_may_overlap(self):
        if onnxruntime.__version__.startswith("1.24."):
            self.skipTest("stock ONNX Runtime 1.24 divides by zero on one of the random graphs")

        def run(_):
            start.wait()
            return [session.run(None, graph.feeds) for _ in range(3)]

        start = threading.Barrier(3)
        with concurrent.futures.ThreadPoolExecutor(start.parties) as pool:
            for graph in filter(lambda graph: graph.outputs, map(RandomGraph, range(30))):
                proto = graph.finish(*(output.name for output in graph.outputs))
                expected = kiln_session(proto, threads=1, fast_math=True).run(None, graph.feeds)
                session = kiln_session(proto, threads=1, fast_math=True)
                for results in pool.map(run, range(start.parties)):
                    np.testing.assert_equal(results, 3 * [expected])

    def test_runs_may_overlap_on_one_pool(self):
        self.race(threads=3)

    def test_a_run_may_start_on_the_pool(self):
        session, done = kiln_session(self.proto, threads=3), concurrent.futures.Future()
        feeds = {"input0": self.random(2, 16, 40, 40)}
        names = [session.get_outputs()[0].name]
        session.run_async(
            names, feeds, lambda results, *_: done.set_result(results[0].copy()), None
        )
        np.testing.assert_array_equal(done.result(timeout=60), session.run(None, feeds)[0])

    def test_a_session_outlives_another_of_the_same_model(self):
        first, second = kiln_session(self.proto), kiln_session(self.proto)
        self.assert_agrees(first)
        del first
        self.assert_agrees(second)


# Prints the resident MiB that a session adds, and what remains of them once it is gone.
MEASURE_MEMORY = """
import ctypes, os, re, sys
from session_test import *

def resident(trims=True):
    if trims:
        ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

model, proto = network()
kiln_session(proto).run(None, model.feeds)
before = resident()
session = kiln_session(sys.argv[1])
assert re.search(r"runs (\\d+) of \\1 nodes", session.log[-1]), session.log
session.run(None, {"input0": np.ones(session.get_inputs()[0].shape, np.float32)})
print(resident(trims=False) - before)
del session
print(resident() - before)
"""


class ResourcesTest(SessionTest):
    def test_the_work_is_done_by_the_sessions_threads_and_no_others(self):
        def nanoseconds():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

        model = Model()
        proto = model.finish(model.op("MatMul", model.input((512, 1024)), model.random(1024, 1024)))
        for threads in (1, 2):
            others = nanoseconds()
            session = kiln_session(proto, threads)
            self.assertEqual(session.layers, ["MatMul"])
            session.run(None, model.feeds)
            pool = nanoseconds().keys() - others.keys()
            self.assertEqual(len(pool), threads - 1)
            caller = str(threading.get_native_id())
            for worker in pool if len(os.sched_getaffinity(0)) > 1 else ():
                # On a busy machine, the worker may miss the provider's first counts.
                for _ in range(60):
                    before = nanoseconds()
                    for _ in range(20):
                        session.run(None, model.feeds)
                    after = nanoseconds()
                    if after[worker] - before[worker] > 0.05 * (after[caller] - before[caller]):
                        break
                else:
                    self.fail("the session's worker never took its share")

    def test_each_weight_is_held_once(self):
        """There are eight weights of 4 MiB."""
        for op, image, shape, uses in (
            ("MatMul", (1, 1024), (1024, 1024), 2),
            ("Conv", (1, 1024, 2, 2), (1024, 1024, 1, 1), 2),
        ):
            model = Model()
            x = model.input(image)
            for weight in uses * [model.constant(model.random(*shape)) for _ in range(8)]:
                x = model.op("Tanh", model.op(op, x, weight))
            for is_external in (False, True):
                with self.subTest(op, is_external=is_external):
                    path = self.folder / f"{op}{is_external}.onnx"
                    onnx.save(model.finish(x), path, save_as_external_data=is_external)
                    output = subprocess.check_output(
                        [sys.executable, "-B", "-c", MEASURE_MEMORY, path],
                        cwd=pathlib.Path(__file__).parent,
                    )
                    held, left = map(float, output.split())
                    self.assertAlmostEqual(held, 32, delta=8)
                    self.assertLess(left, 4)


if __name__ == "__main__":
    unittest.main()
