"""Runs seeded cases through ONNX Runtime and gguf, then a command that checks Kiln against them.

Each case is a text file in the temporary folder that KILN_CASES names. Its first line is the
operator. Every other is an input, an attribute or the output y: name, type, rank, extents, values.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

Array = NDArray[Any]
Case = tuple[str, dict[str, Array], dict[str, Any]]  # Operator, inputs in order, attributes.

TYPE_NAMES = {"uint8": "u8", "int8": "i8", "int32": "i32", "int64": "i32"}
TYPE_NAMES |= {"float16": "f16", "float32": "f32"}
# The pairings that ONNX Runtime has kernels for.
PAIRINGS = [("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")]
PRODUCTS = [(1, 70, 33), (29, 19, 3), (40, 50, 300)]
CONVOLUTIONS: list[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = [
    ((2, 5, 30), (7, 5, 4), {"strides": [2], "dilations": [3], "pads": [4, 1]}),
    ((1, 35, 8, 9), (18, 35, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((2, 16, 6, 5), (24, 16, 1, 1), {}),
    ((1, 6, 9, 8), (9, 2, 2, 3), {"strides": [2, 1], "pads": [0, 2, 1, 0], "group": 3}),
    ((1, 19, 7, 7), (19, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 19}),
    ((1, 4, 5, 6, 4), (6, 4, 2, 3, 2), {"dilations": [2, 1, 1], "pads": [1, 0, 1, 0, 2, 1]}),
]
random = np.random.default_rng(1)


def integers(dtype: str, shape: tuple[int, ...]) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max + 1, shape), dtype)


def weights(dtype: str, shape: tuple[int, ...]) -> Array:
    # Without VNNI, ONNX Runtime adds two products with signed weights in 16 saturating bits. So
    # that its answer is the same on every CPU, those weights keep to 7 bits.
    values = integers(dtype, shape)
    return values >> 1 if dtype == "int8" else values


def scales(shape: tuple[int, ...], size: float, ties: bool) -> Array:
    """Near `size`. Powers of two make many results fall on ties."""
    exponents = np.log2(size) + random.uniform(-1, 1, shape)
    return np.asarray(2 ** (np.round(exponents) if ties else exponents), np.float32)


def quantized(a: Array, w: Array, channels: tuple[int, ...], depth: int) -> dict[str, Array]:
    ties = bool(random.integers(2))
    return {
        "a": a,
        "a_scale": scales((), 0.02, ties),
        "a_zero": integers(a.dtype.name, ()),
        "w": w,
        "w_scale": scales(channels, 0.01, ties),
        "w_zero": np.asarray(w.mean() + random.uniform(-9, 9, channels), w.dtype),
        "y_scale": scales((), 0.04 * depth**0.5, ties),
        "y_zero": integers(a.dtype.name, ()),
    }


def integer_cases() -> Iterator[Case]:
    for (a_type, w_type), per_channel in itertools.product(PAIRINGS, (False, True)):
        for m, n, k in PRODUCTS:
            a, w = integers(a_type, (2, m, k)), weights(w_type, (k, n))
            inputs = quantized(a, w, (n,) if per_channel else (), k)
            yield "QLinearMatMul", inputs, {}
            yield "MatMulInteger", {x: inputs[x] for x in ("a", "w", "a_zero", "w_zero")}, {}
        for image, kernel, attributes in CONVOLUTIONS:
            a, w = integers(a_type, image), weights(w_type, kernel)
            inputs = quantized(a, w, kernel[:1] if per_channel else (), w[0].size)
            # QLinearConv takes only one zero point for all of a filter.
            inputs["w_zero"] = np.full_like(inputs["w_zero"], inputs["w_zero"].flat[0])
            inputs["bias"] = integers("int32", kernel[:1]) >> 18
            yield "QLinearConv", inputs, attributes


def nbits_cases() -> Iterator[Case]:
    n, k = 19, 600
    for bits, block, zeros in itertools.product((2, 4, 8), (16, 32, 64, 128, 256, 512), range(3)):
        if bits == 8 and zeros == 2:
            continue  # ONNX Runtime has no kernel for float zero points of 8 bits.
        if bits == 2 and block == 512:
            continue  # It refuses these.
        blocks = -(-k // block)
        dtype = np.float16 if block == 64 else np.float32
        inputs = {
            "a": random.normal(size=(3, k)).astype(dtype),
            "codes": integers("uint8", (n, blocks, block * bits // 8)),
            "scales": scales((n, blocks), 0.01, ties=False).astype(dtype),
        }
        if zeros == 1:
            inputs["zeros"] = integers("uint8", (n, -(-blocks * bits // 8)))
        if zeros == 2:
            inputs["zeros"] = random.uniform(0, 2**bits - 1, (n, blocks)).astype(dtype)
        yield "MatMulNBits", inputs, {"N": n, "K": k, "bits": bits, "block_size": block}


def gguf_cases() -> Iterator[tuple[str, dict[str, Array]]]:
    source = (random.normal(size=(19, 512)) * 10 ** random.uniform(-7, 3, (19, 1))).astype("f4")
    source[0, :32] = 0
    source[1] = np.round(source[1] / abs(source[1]).max() * 16)  # Ties, and equal extremes.
    # Every block type that gguf can decode, so that a new row of Kiln's table finds its case.
    for kind, (depth, size) in gguf.GGML_QUANT_SIZES.items():
        facts = {"id_weights_bytes": np.array([kind.value, depth, size])}
        if kind.name in ("Q4_0", "Q8_0"):
            blocks = gguf.quantize(source, kind)
            y = gguf.dequantize(blocks, kind)
            yield kind.name, facts | {"source": source, "blocks": blocks, "y": y}
        if depth == 1:
            continue
        # Any bytes will do. Scales that are not finite must give values that are not.
        blocks = integers("uint8", (19, 512 // depth * size))
        try:
            with np.errstate(all="ignore"):
                y = gguf.dequantize(blocks, kind)
        except NotImplementedError:
            continue
        yield kind.name, facts | {"blocks": blocks, "y": y}


def evaluate(operator: str, inputs: dict[str, Array], attributes: dict[str, Any]) -> Array:
    domain = "com.microsoft" if operator == "MatMulNBits" else ""
    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["y"], domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=8, opset_imports=opsets)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return np.asarray(runner.run(None, inputs)[0])


def line(name: str, value: Any) -> str:
    x = np.atleast_1d(value)
    return " ".join(
        map(str, [name, TYPE_NAMES[x.dtype.name], x.ndim, *x.shape, *x.ravel().tolist()])
    )


def main() -> int:
    onnxruntime.disable_telemetry_events()
    evaluated = [
        (operator, inputs | attributes | {"y": evaluate(operator, inputs, attributes)})
        for operator, inputs, attributes in itertools.chain(integer_cases(), nbits_cases())
    ]
    with tempfile.TemporaryDirectory() as folder:
        for index, (operator, tensors) in enumerate(itertools.chain(evaluated, gguf_cases())):
            lines = [operator, *itertools.starmap(line, tensors.items())]
            Path(folder, f"{index}-{operator}").write_text("\n".join(lines))
        return subprocess.call(sys.argv[1:], env=os.environ | {"KILN_CASES": folder})


if __name__ == "__main__":
    sys.exit(main())
