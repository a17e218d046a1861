"""Python's exit, with calls running on daemon threads and calls made during it."""

import subprocess
import sys
import tempfile
import unittest

SETUP = """
import atexit, sys, threading, time
import numpy as np, kiln

a = np.ones((128, 128), np.float32)
image = a.reshape(2, 16, 16, 32)
taps = np.ones((8, 3, 3, 32), np.float32)
packed, plan = kiln.pack(a), kiln.plan_conv(taps)
path = sys.argv[1] + "/weights.kiln"
kiln.save(path, {"w": packed})

class SlowExport:
    def __dlpack__(self, **options):
        time.sleep(0.001)
        return a.__dlpack__(**options)

def record():
    with kiln.record():
        kiln.matmul(a, a)
"""

DAEMONS = """
def loop(call, started):
    while True:
        started.set()
        call()

for call in [{calls}]:
    started = threading.Event()
    threading.Thread(target=loop, args=(call, started), daemon=True).start()
    started.wait()
time.sleep(0.05)

class Slow:
    # Gives every daemon the time to ask for the GIL, and then uses a new context.
    def __del__(self):
        time.sleep(0.1)
        print(sys.is_finalizing(), kiln.matmul(a, a, threads=3)[0, 0])

sys.modules["slow"] = Slow()  # The daemons keep this module's names alive.
"""

CALLS = {
    "products": [
        "kiln.matmul(a, a)",
        "kiln.matmul(a + 1, kiln.pack(a), threads=1)",
        "kiln.matmul_groups([(a, packed)] * 2)",
    ],
    "convolutions": ["kiln.conv(image, taps)", "kiln.plan_conv(taps)", "plan.run(image)"],
    "weights": [
        "kiln.pack(a, 'q4_0')",
        "kiln.pack_blocks(bytes(18 * 64), 'q4_0', n=64, k=32)",
        "packed.unpack()",
        "kiln.load(path)",
        "kiln.save(path + '2', {'w': packed})",
    ],
    "tuning": ["kiln.tune([(8, 64, 64, 'f32')], seconds=5)", "record()"],
    "a callback": ["kiln.tune([(8, 64, 64, 'f32')], progress=lambda done: time.sleep(0.01))"],
    "an array's own code": ["kiln.matmul(SlowExport(), a)"],
}


class ShutdownTest(unittest.TestCase):
    def output_of(self, program: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-B", "-c", SETUP + program, folder]
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=120, check=False
            )
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return result.stdout

    def test_daemon_threads_may_be_inside_any_call(self) -> None:
        for name, calls in CALLS.items():
            with self.subTest(name):
                program = DAEMONS.format(calls=", ".join(f"lambda: {call}" for call in calls))
                self.assertEqual(self.output_of(program), "True 128.0\n")

    def test_calls_work_from_atexit_and_from_finalisers(self) -> None:
        program = """
def work():
    kiln.save(path, {"w": kiln.pack(a, "f16")})
    tuned = kiln.tune([(1, 16, 32, "f32")], seconds=0.01, progress=lambda done: None)
    y = kiln.matmul(a, kiln.load(path)["w"], threads=2)
    print(y[0, 0], packed.unpack()[0, 0], plan.run(image).item(0), len(tuned))

class Finalised:
    def __del__(self):
        work()

atexit.register(work)
finalised = Finalised()
"""
        self.assertEqual(self.output_of(program), "128.0 1.0 288.0 1\n" * 2)
