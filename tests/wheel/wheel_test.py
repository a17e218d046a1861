"""The wheel in dist/, as users get it. `./dev test-wheel` builds it and runs this."""

import os
import platform
import re
import subprocess
import tempfile
import unittest
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPS = ROOT / ".deps"
(WHEEL,) = (ROOT / "dist").glob(f"kiln_gemm-*-manylinux*_{platform.machine()}.whl")
SYSTEM_LIBRARY = r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux[\w-]*)\.so\.\d"
ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "1"} | {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "LD_"))
}
PRODUCT = """
import kiln, numpy as np
w = kiln.pack(np.full((64, 48), 2, np.float32))
assert (kiln.matmul(np.ones((3, 64), np.float32), w) == 128).all()
"""


def run(*command, **environment):
    result = subprocess.run(
        command, env=ENVIRONMENT | environment, cwd="/", text=True, capture_output=True
    )
    if result.returncode != 0:
        raise AssertionError(f"{command} gave {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout


def scratch_folder(test_class):
    return Path(test_class.enterClassContext(tempfile.TemporaryDirectory()))


class ContentsTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = scratch_folder(cls)
        with zipfile.ZipFile(WHEEL) as archive:
            archive.extractall(cls.folder)
        cls.modules = sorted(cls.folder.rglob("*.so*"))
        cls.provider = cls.folder / "kiln/_kiln/libkiln_onnxruntime.so"
        (cls.program,) = cls.folder.glob("*.data/scripts/kiln")

    def test_auditwheel_accepts_it_for_glibc_2_17(self):
        verdict = " ".join(run(DEPS / "wheel/venv/bin/auditwheel", "show", WHEEL).split())
        self.assertIn('consistent with the following platform tag: "manylinux_2_17_', verdict)

    def test_it_has_every_file_of_the_package(self):
        source = ROOT / "ops/frontends/python"
        files = run("git", "-C", source, "ls-files", "kiln").splitlines()
        self.assertIn("kiln/py.typed", files)
        self.assertEqual([name for name in files if not (self.folder / name).exists()], [])

    def test_it_needs_only_the_systems_libraries(self):
        for binary in (*self.modules, self.program):
            dynamic = run("readelf", "--dynamic", binary)
            needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
            self.assertIn("libc.so.6", needed)
            self.assertEqual([one for one in needed if not re.fullmatch(SYSTEM_LIBRARY, one)], [])
            self.assertNotRegex(dynamic, "RPATH|RUNPATH")

    def test_the_modules_share_no_symbol_with_other_libraries(self):
        self.assertEqual(len(self.modules), 3)
        for module in self.modules:
            is_provider = module == self.provider
            exports = ["CreateEpFactories", "ReleaseEpFactory"] if is_provider else ["PyInit__kiln"]
            self.assertEqual(run("nm", "-Dj", "--defined-only", module).split(), exports)
            self.assertNotRegex(run("nm", "-Dj", "-u", module), r"(?im)absl|asmjit|cpuinfo|^_Z[^G]")


class Python311Test(unittest.TestCase):
    VERSION, SUFFIX = "3.11", r"\.cpython-311-.*\.so"

    @classmethod
    def setUpClass(cls):
        cls.venv = scratch_folder(cls)
        cls.python = cls.venv / "bin/python"
        run(DEPS / f"wheel/python{cls.VERSION}/bin/python", "-m", "venv", cls.venv)
        run(cls.python, "-m", "pip", "install", "--no-compile", WHEEL)

    def test_it_brings_only_numpy(self):
        installed = re.findall(r"(?m)^[\w-]+", run(self.python, "-m", "pip", "freeze"))
        self.assertEqual([name.replace("_", "-") for name in installed], ["kiln-gemm", "numpy"])

    def test_it_loads_no_dependency_from_outside(self):
        maps = run(self.python, "-c", PRODUCT + "print(open('/proc/self/maps').read())")
        self.assertRegex(maps, "/kiln/_kiln/__init__" + self.SUFFIX)
        self.assertNotRegex(maps, "libabsl|libasmjit|libcpuinfo")

    def test_a_module_left_by_the_distribution_named_kiln_is_ignored(self):
        query = "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'), end='')"
        (package,) = self.venv.glob(f"lib/python{self.VERSION}/site-packages/kiln")
        stale = package / f"_kiln{run(self.python, '-c', query)}"
        stale.write_text("not a library")
        self.addCleanup(stale.unlink)
        run(self.python, "-c", PRODUCT)

    def test_the_program_checks_itself(self):
        run(self.venv / "bin/kiln", "demo")

    def test_the_packages_tests_pass(self):
        run(self.python, "-m", "unittest", "discover", ROOT / "tests/python", "*_test.py")


class StableAbiTest(Python311Test):
    VERSION, SUFFIX = "3.12", r"\.abi3\.so"


class ProviderTest(unittest.TestCase):
    """The provider's own tests, in a clean environment. `./dev test` has run the newest release."""

    def test_the_extra_serves_with_the_oldest_onnx_runtime(self):
        venv = Path(self.enterContext(tempfile.TemporaryDirectory()))
        python = venv / "bin/python"
        run(DEPS / "wheel/python3.12/bin/python", "-m", "venv", venv)
        (venv / "oldest").write_text("onnxruntime==1.24.1")
        wanted = ("--constraint", venv / "oldest", f"{WHEEL}[onnxruntime]", "onnx==1.24.0")
        run(python, "-m", "pip", "install", "--no-compile", *wanted)
        tests = ("add_to_test", "session_test", "matmul_test")
        run(python, "-m", "unittest", *tests, PYTHONPATH=ROOT / "tests/onnxruntime/provider")


class NeighboursTest(unittest.TestCase):
    """Each has its own copies of Kiln's dependencies, and uses the shared libstdc++."""

    def python_with(self, environment):
        python = DEPS / environment / "bin/python"
        if not python.exists():
            self.skipTest(f"there is no {python}")
        folder = self.enterContext(tempfile.TemporaryDirectory())
        with zipfile.ZipFile(WHEEL) as archive:
            archive.extractall(folder)
        return lambda *arguments: run(python, *arguments, PYTHONPATH=folder)

    def check_both_orders(self, python, neighbour):
        for program in (PRODUCT + neighbour, neighbour + PRODUCT):
            python("-c", 2 * program)

    def test_pytorch(self):
        python = self.python_with("torch")
        product = "import torch\nassert (torch.ones(3, 64) @ torch.ones(64, 48) == 64).all()\n"
        self.check_both_orders(python, product)
        # This one needs a terminate handler in both C++ libraries.
        python(
            "-m", "unittest", "discover", "-k", "ShutdownTest", ROOT / "tests/torch", "*_test.py"
        )

    def test_onnx_runtime(self):
        product = """
import kiln.onnxruntime, numpy as np, onnx.parser, onnxruntime
model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    square (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, w) }''')
model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 8), np.float32), "w"))
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
kiln.onnxruntime.add_to(options)
session = onnxruntime.InferenceSession(model.SerializeToString(), options)
assert (session.run(None, {"x": np.ones((8, 8), np.float32)})[0] == 8).all()
"""
        self.check_both_orders(self.python_with("onnxruntime"), product)


if __name__ == "__main__":
    unittest.main()
