"""Drives ncnn for kiln_bench, since ncnn's package has only a Python interface.

In a network, ncnn's layers hand each other images with 4, 8 or 16 channels interleaved. So the
convolution is the second layer of a chain, after one that changes no value, and it alone is timed:
it reads and writes ncnn's own layout, and no conversion is counted.
"""

import array
import functools
import itertools
import operator
import os
import tempfile

# libxsmm sets this. The OpenMP library that comes with ncnn would then bind the main thread to one
# CPU as it loads, and every contender's threads would share that.
os.unsetenv("OMP_PROC_BIND")

import ncnn  # noqa: E402

VERSION = ncnn.__version__
FLOAT_TAG = bytes(4)  # Starts a layer's weights, and says that they are f32.
WINOGRAD_OPTIONS = {f"winograd{n}": f"use_winograd{n}_convolution" for n in (23, 43, 63)}
NOT_F32 = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")

# Or else Layer.forward takes an image for a list of images.
del ncnn.Mat.__getitem__


def succeed(code: int) -> None:
    if code != 0:
        raise RuntimeError(f"ncnn returned {code}")


class Chain:
    """`method` is "default", "direct" or a key of WINOGRAD_OPTIONS. Arrays have channels first."""

    def __init__(
        self,
        layer: str,
        shape: tuple[int, int, int],
        image: bytes,
        weights: bytes,
        method: str,
        threads: int,
        copies: int,
    ) -> None:
        self._pools = ncnn.UnlockedPoolAllocator(), ncnn.PoolAllocator()
        self._y = ncnn.Mat()
        channels = shape[0]
        text = (
            "7767517\n3 3\nInput image 0 1 image\n"
            f"ConvolutionDepthWise before 1 1 image x 0={channels} 1=1 6={channels} 7={channels}\n"
            f"{layer}\n"
        )
        ones = array.array("f", [1] * channels).tobytes()
        with tempfile.NamedTemporaryFile() as file:
            file.write(FLOAT_TAG + ones + FLOAT_TAG + weights)
            file.flush()
            self._nets = [self._load(text, file.name, method, threads) for _ in range(copies)]
        self._options = self._nets[0].opt
        self._options.blob_allocator, self._options.workspace_allocator = self._pools
        extractor = self._nets[0].create_extractor()
        pixels = memoryview(bytearray(image)).cast("f", shape)  # A Mat only borrows them.
        source = ncnn.Mat(pixels).clone()
        succeed(extractor.input("image", source))
        code, x = extractor.extract("x", 1)  # Type 1 keeps the layout.
        succeed(code)
        self._x = x.clone()
        # Each call of `run` takes the next copy, and runs no Python code.
        forward = (
            functools.partial(net.layers()[-1].forward, self._x, self._y, self._options)
            for net in self._nets
        )
        self.run = map(operator.call, itertools.cycle(forward)).__next__

    @staticmethod
    def _load(text: str, weights: str, method: str, threads: int) -> ncnn.Net:
        net = ncnn.Net()
        net.opt.num_threads = threads
        net.opt.use_vulkan_compute = False
        for name in NOT_F32:
            setattr(net.opt, f"use_{name}", False)
        net.opt.use_winograd_convolution = method != "direct"
        for name, option in WINOGRAD_OPTIONS.items():
            setattr(net.opt, option, method in (name, "default"))
        succeed(net.load_param_mem(text))
        succeed(net.load_model(weights))
        return net

    def output(self) -> bytes:
        """The last run's result, with channels first."""
        return memoryview(ncnn.convert_packing(self._y, 1, self._options)).tobytes()

    def __del__(self) -> None:
        """Gives the pools their memory back, before they go."""
        self._y.release()
