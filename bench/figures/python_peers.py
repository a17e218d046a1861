"""Races Kiln's Python package with the peers that only Python reaches: FBGEMM and tract.

Prints a Markdown table. It uses one thread, since tract's package has no more.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import onnx
import torch
import tract
from numpy.typing import NDArray
from tables import markdown

import kiln

SHAPES = [(128, 768, 768), (128, 3072, 768), (128, 768, 3072), (384, 1536, 384)]
ROUNDS = 11
TURN_SECONDS = 0.01

Array = NDArray[Any]


@dataclass
class Contender:
    call: Callable[[], Any]
    read: Callable[[Any], Array] = np.asarray  # Makes sums of what the call returns.
    tolerance: float = 0


def with_kiln(a: Array, w: Array) -> Contender:
    packed = kiln.pack(w)
    out = kiln.matmul(a, packed)
    return Contender(lambda: kiln.matmul(a, packed, out=out, threads=1))


def with_tract(a: Array, w: Array) -> Contender:
    port = onnx.helper.make_tensor_value_info
    f32 = onnx.TensorProto.FLOAT
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["a", "w"], ["c"])],
        "layer",
        [port("a", f32, a.shape)],
        [port("c", f32, (a.shape[0], w.shape[1]))],
        [onnx.numpy_helper.from_array(w, "w")],
    )
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(onnx.helper.make_model(graph), file.name)
        state = tract.onnx().load(file.name).into_model().into_runnable().spawn_state()
    inputs = [tract.Tensor.from_numpy(a)]
    return Contender(lambda: state.run(inputs), lambda outputs: outputs[0].to_numpy())


def with_fbgemm(a: Array, w: Array) -> Contender:
    """PyTorch's quantised linear layer, which rounds its sums to u8."""
    step = float(np.abs(exact(a, w)).max()) / 120
    x = torch.quantize_per_tensor(torch.from_numpy(a).float(), 1.0, 0, torch.quint8)
    weights = torch.quantize_per_tensor(torch.from_numpy(w.T.copy()).float(), 1.0, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(weights, None)
    linear = torch.ops.quantized.linear
    return Contender(lambda: linear(x, packed, step, 128), lambda y: y.dequantize().numpy(), step)


def exact(a: Array, w: Array) -> Array:
    return a.astype(np.float64) @ w.astype(np.float64)


def is_right(contender: Contender, a: Array, w: Array) -> bool:
    error = np.abs(contender.read(contender.call()) - exact(a, w)).max()
    return bool(error <= (1e-2 if a.dtype == np.float32 else contender.tolerance))


def seconds_per_call(contender: Contender) -> float:
    contender.call()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS or calls == 0:
        contender.call()
        calls += 1
    return elapsed / calls


def race(enter: Callable[[Array, Array], Contender], a: Array, w: Array) -> str:
    ours, theirs = with_kiln(a, w), enter(a, w)
    # With seven bits of each activation, no sum of a pair saturates.
    mild = a & 127 if a.dtype == np.uint8 else a
    if not is_right(ours, a, w) or not is_right(enter(mild, w), mild, w):
        raise SystemExit(f"A wrong result in the race {enter.__name__}, {a.shape} x {w.shape}.")
    rounds = []
    for turn in range(ROUNDS):
        order = 1 if turn % 2 else -1
        rounds.append([seconds_per_call(one) for one in [ours, theirs][::order]][::order])
    rate = 2e-9 * a.shape[0] * w.size / median(peer for _, peer in rounds)
    ratio = median(peer / own for own, peer in rounds)
    largest = np.full_like(a, 255), np.full_like(w, 127)
    saturates = a.dtype == np.uint8 and not is_right(enter(*largest), *largest)
    return f"{ratio:.2f}x ({rate:.0f}){', saturates' if saturates else ''}"


def main() -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    warnings.filterwarnings("ignore", category=UserWarning)  # Of deprecated quantised tensors.
    torch.set_num_threads(1)
    torch.backends.quantized.engine = "fbgemm"
    random = np.random.default_rng(0)
    rows = []
    for m, n, k in SHAPES:
        floats = random.standard_normal((m, k), np.float32)
        weights = random.standard_normal((k, n), np.float32)
        codes = random.integers(0, 256, (m, k), np.uint8)
        bell = np.rint(weights * 127 / np.abs(weights).max(axis=0)).astype(np.int8)
        races = [(with_tract, floats, weights), (with_fbgemm, codes, bell)]
        rows.append([f"`{m}x{n}x{k}`", *(race(*each) for each in races)])
    tract_name, fbgemm_name = f"tract {tract.version()}", f"FBGEMM of PyTorch {torch.__version__}"
    header = ["Case", f"f32, {tract_name}", f"int8, {fbgemm_name}"]
    print(markdown(header, rows), end="")


if __name__ == "__main__":
    main()
