"""kiln.onnxruntime.add_to, and the ways in which a program could lose Kiln."""

import concurrent.futures
import ctypes
import importlib
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import textwrap
import unittest
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from harness import Model, ProviderTest, captured_log, kiln_session, stock_session
from onnxruntime import InferenceSession, SessionOptions

import kiln.onnxruntime
from kiln.onnxruntime import PROVIDER, add_to

CPU = "CPUExecutionProvider"
LAYER = Model()
PROTO = LAYER.finish(LAYER.op("MatMul", LAYER.input((8, 64)), LAYER.random(64, 48)))
BYTES = PROTO.SerializeToString()


def with_kiln(**settings):
    options = SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    add_to(options, **settings)
    return options


def devices_of(provider):
    return [one for one in onnxruntime.get_ep_devices() if one.ep_name == provider]


class QuietTest(ProviderTest):
    def setUp(self):
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("error")

    def assert_warns_of_loss(self, reason):
        warnings.filterwarnings("ignore", "Specified 'providers'")  # ONNX Runtime's own.
        return self.assertWarnsRegex(RuntimeWarning, f"does not run on Kiln: .*{reason}")

    def assert_runs_on(self, provider, session):
        parts = session.get_provider_graph_assignment_info()
        self.assertEqual([part.ep_name for part in parts], [provider])
        (expected,) = stock_session(PROTO).run(None, LAYER.feeds)
        self.assert_close(session.run(None, LAYER.feeds)[0], expected)


class AddToTest(QuietTest):
    def test_it_may_be_called_again_on_the_same_options(self):
        with captured_log() as log:
            options = with_kiln()
            add_to(options)
            for _ in range(2):
                self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options))
        self.assertEqual(log, [])

    def test_the_last_fast_math_counts(self):
        options = with_kiln(fast_math=True)
        for fast_math in (False, True, np.False_):
            with captured_log():
                session = kiln_session(PROTO, options=options, fast_math=fast_math)
            self.assertEqual("fast_math" in session.log[-1], fast_math)

    def test_it_works_after_another_import(self):
        options = with_kiln()
        wrapper = InferenceSession._create_inference_session
        with mock.patch.dict(sys.modules), mock.patch.object(kiln, "onnxruntime"):
            del sys.modules["kiln.onnxruntime"]
            importlib.import_module("kiln.onnxruntime").add_to(options)
        self.assertIs(InferenceSession._create_inference_session, wrapper)
        self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options, [CPU]))

    def test_threads_may_share_options(self):
        def create(_):
            add_to(options)
            return InferenceSession(BYTES, options, [CPU])

        options = with_kiln()
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            for session in pool.map(create, range(8)):
                self.assert_runs_on(PROVIDER, session)

    def test_wrong_arguments_are_named(self):
        for wrong in (None, SessionOptions, onnxruntime.RunOptions(), stock_session(PROTO)):
            with self.assertRaisesRegex(TypeError, "session_options is .* onnxruntime.SessionOpt"):
                add_to(wrong)
        options = SessionOptions()
        for wrong in (None, 1, "0"):
            with self.assertRaisesRegex(TypeError, "fast_math is .* True or False"):
                add_to(options, fast_math=wrong)
        self.assertFalse(options.has_providers())

    def test_the_library_names_a_wrong_option(self):
        with_kiln()
        for settings, message in (
            ({"fast_math": "perhaps"}, 'fast_math is "perhaps"'),
            ({"fastmath": "1"}, 'no option "fastmath"'),
        ):
            options = SessionOptions()
            options.add_provider_for_devices(devices_of(PROVIDER), settings)
            with captured_log(), self.assertRaisesRegex(Exception, message):
                InferenceSession(BYTES, options, enable_fallback=False)


class ProviderListTest(QuietTest):
    def test_a_list_that_means_the_cpu_keeps_kiln(self):
        for arguments in (
            {"providers": None},
            {"providers": []},
            {"providers": [CPU]},
            {"providers": (CPU,)},
            {"providers": [(CPU, {})]},
            {"providers": [CPU], "provider_options": [{}]},
            {"providers": [PROVIDER, CPU]},
            {"providers": onnxruntime.get_available_providers()},
        ):
            with self.subTest(arguments):
                self.assert_runs_on(PROVIDER, InferenceSession(BYTES, with_kiln(), **arguments))

    def test_a_provider_that_is_not_available_is_reported_and_kiln_stays(self):
        with self.assertWarnsRegex(UserWarning, "CUDAExecutionProvider' is not in available"):
            session = InferenceSession(BYTES, with_kiln(), ["CUDAExecutionProvider", CPU])
        self.assert_runs_on(PROVIDER, session)

    def test_set_providers_keeps_kiln(self):
        session = InferenceSession(BYTES, with_kiln())
        for providers in ([CPU], session.get_providers(), None):
            session.set_providers(providers)
            self.assert_runs_on(PROVIDER, session)

    def test_a_sessions_own_options_keep_kiln(self):
        options = InferenceSession(BYTES, with_kiln()).get_session_options()
        self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options))

    def test_other_sessions_are_left_alone(self):
        with_kiln()
        for options in (None, SessionOptions()):
            for providers in (None, [CPU]):
                self.assertEqual(InferenceSession(BYTES, options, providers).get_providers(), [CPU])

    def test_another_provider_wins_with_a_warning(self):
        # This build has no accelerator, so its one other provider stands in for one.
        with (
            mock.patch.object(kiln.onnxruntime, "_AZURE", None),
            self.assert_warns_of_loss("names Azure") as caught,
        ):
            session = InferenceSession(BYTES, with_kiln(), ["AzureExecutionProvider", CPU])
        self.assertEqual(caught.filename, __file__)
        self.assert_runs_on(CPU, session)

    def test_a_fall_back_after_an_error_warns(self):
        session = InferenceSession(BYTES, with_kiln())
        error = onnxruntime.capi.onnxruntime_pybind11_state.EPFail("a fault")
        session._sess = mock.Mock(wraps=session._sess, **{"run.side_effect": error})
        with (
            mock.patch("builtins.print"),
            self.assert_warns_of_loss("after an error"),
        ):
            session.run(None, LAYER.feeds)
        self.assert_runs_on(CPU, session)

    def test_the_cpu_may_be_added_to_the_options_too(self):
        options = with_kiln()
        for _ in range(2):
            options.add_provider_for_devices(devices_of(CPU), {})
            self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options))

        options = SessionOptions()
        options.add_provider_for_devices(devices_of(CPU), {})
        add_to(options)
        with self.assert_warns_of_loss(f"{CPU} first"):
            InferenceSession(BYTES, options)

    def test_the_cpu_may_be_forbidden(self):
        options = with_kiln()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options))

    def test_a_malformed_list_is_refused(self):
        with self.assertRaisesRegex(ValueError, "'providers' values must be"):
            InferenceSession(BYTES, with_kiln(), [3], enable_fallback=False)


class SavingTest(QuietTest):
    def test_the_optimised_model_is_saved_and_the_session_has_kiln(self):
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        for name in ("model.onnx", "model.ort"):
            with self.subTest(name):
                options = with_kiln()
                options.log_severity_level = 3
                options.optimized_model_filepath = path = str(folder / name)
                self.assert_runs_on(PROVIDER, InferenceSession(BYTES, options, [CPU]))
                self.assertEqual(options.optimized_model_filepath, path)
                session = kiln_session(path)
                self.assertEqual(session.layers, ["MatMul"])
                (expected,) = stock_session(path).run(None, LAYER.feeds)
                self.assert_close(session.run(None, LAYER.feeds)[0], expected)
        self.assertEqual(onnx.load(folder / "model.onnx").graph.node[0].op_type, "MatMul")

    def test_the_model_compiler_leaves_the_nodes_as_they_are(self):
        with captured_log():
            compiled = onnxruntime.ModelCompiler(with_kiln(), BYTES).compile_to_bytes()
        self.assert_runs_on(PROVIDER, InferenceSession(compiled, with_kiln()))


class FreshProcessTest(unittest.TestCase):
    def run_python(self, program, **environment):
        return subprocess.run(
            [sys.executable, "-B", "-c", textwrap.dedent(program)],
            env=os.environ | environment,
            cwd=pathlib.Path(__file__).parent,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def assert_passes(self, program):
        result = self.run_python("from add_to_test import *\n" + textwrap.dedent(program))
        self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_an_old_onnx_runtime_is_told_the_version_needed(self):
        result = self.run_python("""
            import onnxruntime
            onnxruntime.__version__ = "1.9.0"
            import kiln.onnxruntime""")
        self.assertIn("needs ONNX Runtime 1.24 or later, but this is 1.9.0", result.stderr)

    def test_a_build_without_the_headers_says_how_to_get_them(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        ignore = shutil.ignore_patterns("libkiln_onnxruntime.so")
        shutil.copytree(kiln.__path__[0], f"{folder}/kiln", symlinks=True, ignore=ignore)
        result = self.run_python("import kiln; kiln.onnxruntime", PYTHONPATH=folder)
        self.assertRegex(result.stderr, "ImportError: .*headers.*onnxruntime-cpp.*dev onnxruntime")

    def test_threads_may_race_to_be_first(self):
        self.assert_passes("""
            sys.setswitchinterval(1e-6)
            with concurrent.futures.ThreadPoolExecutor(8) as pool:
                for options in pool.map(lambda _: with_kiln(), range(8)):
                    assert PROVIDER in InferenceSession(BYTES, options, [CPU]).get_providers()""")

    def test_the_library_may_be_unregistered_and_added_again(self):
        self.assert_passes("""
            for _ in range(3):
                kiln_session(PROTO).run(None, LAYER.feeds)
                onnxruntime.unregister_execution_provider_library(PROVIDER)""")

    def test_global_thread_pools_serve(self):
        self.assert_passes("""
            onnxruntime.set_global_thread_pool_sizes(2, 1)
            options = SessionOptions()
            options.use_per_session_threads = False
            model = Model()
            y = model.op("MatMul", model.input((64, 256)), model.random(256, 256))
            session = kiln_session(model.finish(y), options=options)
            assert session.layers == ["MatMul"]
            expected = model.feeds["input0"] @ onnx.numpy_helper.to_array(model.initializers[0])
            ProviderTest().assert_close(session.run(None, model.feeds)[0], expected)""")

    def test_a_process_may_exit_with_live_sessions(self):
        self.assert_passes("""
            kept, leaked = kiln_session(PROTO), kiln_session(PROTO)
            kept.cycle = kept
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
            for session in kept, leaked:
                session.run(None, LAYER.feeds)""")

    def test_a_forked_child_runs_old_sessions_and_new_ones(self):
        self.assert_passes("""
            model = Model()
            y = model.op("MatMul", model.input((64, 256), "free"), model.random(256, 256))
            sessions = [kiln_session(model.finish(y), threads) for threads in (1, 2)]
            (expected,) = sessions[0].run(None, model.feeds)
            warnings.simplefilter("ignore")  # Of forking beside threads.
            if os.fork() == 0:
                for session in *sessions, kiln_session(model.finish(y)):
                    for rows in (64, 3):
                        (actual,) = session.run(None, {"input0": model.feeds["input0"][:rows]})
                        assert (actual == expected[:rows]).all()
                os._exit(0)
            assert os.wait()[1] == 0""")


class NativeHostTest(unittest.TestCase):
    LIBRARY = str(kiln.onnxruntime._LIBRARY)

    def test_the_cpp_example_runs_on_kiln(self):
        if not (example := os.environ.get("KILN_ONNXRUNTIME_EXAMPLE")):
            self.skipTest("the C++ example is not built")
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(PROTO, file.name)
            output = subprocess.check_output([example, self.LIBRARY, file.name], text=True)
        self.assertEqual(output, f"MatMul runs on {PROVIDER}\nThe results agree.\n")

    def test_the_library_tells_an_old_host_the_version_needed(self):
        """The host is a stand-in for 1.23, with the one function that every version has first."""
        pointer, text, function = ctypes.c_void_p, ctypes.c_char_p, ctypes.CFUNCTYPE
        messages, version = [], ctypes.create_string_buffer(b"1.23.2")
        create_status = function(pointer, ctypes.c_int, text)(lambda _, m: messages.append(m) or 8)
        api = ctypes.cast(create_status, pointer)
        functions = (
            function(pointer, ctypes.c_uint32)(lambda n: ctypes.addressof(api) if n < 24 else None),
            function(pointer)(lambda: ctypes.addressof(version)),
        )
        base = (pointer * 2)(*(ctypes.cast(one, pointer) for one in functions))
        status = ctypes.CDLL(self.LIBRARY).CreateEpFactories(b"", base, None, None, None, None)
        self.assertEqual(status, 8)
        self.assertEqual(messages, [b"Kiln needs ONNX Runtime 1.24 or later, but this is 1.23.2"])


if __name__ == "__main__":
    unittest.main()
