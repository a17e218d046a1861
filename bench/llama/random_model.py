"""Writes GGUF models of random weights, which have no tokenizer."""

import ctypes
import functools
import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from architecture import Shape, draft_of
from installation import LLAMA
from numpy.typing import NDArray

# A weight is made of runs of 256 values from a pool, so that a large model takes only seconds.
RUN = 256
POOL_RUNS = 1021
DEVIATION = 0.03


def type_named(name: str) -> Any:
    return gguf.GGMLQuantizationType[name.upper()]


def size_in_bytes(shape: tuple[int, ...], type_name: str) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type_named(type_name)]
    return int(math.prod(shape) // block_size * block_bytes)


@functools.cache
def pool_of(type_name: str) -> NDArray[np.uint8]:
    """Gaussian values as ggml itself quantises them, a run to each row."""
    values = np.random.default_rng(0).standard_normal((POOL_RUNS, RUN), np.float32) * DEVIATION
    importance = np.ones(RUN, np.float32)
    pool = np.empty((POOL_RUNS, size_in_bytes((RUN,), type_name)), np.uint8)
    quantize = ctypes.CDLL(str(LLAMA / "lib/libggml-base.so")).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    source, target, weights = (array.ctypes.data for array in (values, pool, importance))
    quantize(type_named(type_name), source, target, 0, POOL_RUNS, RUN, weights)
    return pool


def uniform_types(shape: Shape, type_name: str) -> dict[str, str]:
    """That type for every weight but the norms and routers, which llama.cpp keeps as f32."""
    return {
        name: "f32" if len(extents) == 1 or "ffn_gate_inp" in name else type_name
        for name, extents in shape.tensors().items()
    }


def types_of(shape: Shape, file_type: str) -> dict[str, str]:
    """The mix that llama-quantize would choose for a file type such as Q4_K_M.

    A type of ggml's that is no file type, such as MXFP4, is used throughout.
    """
    types = uniform_types(shape, "f16")
    with tempfile.NamedTemporaryFile(suffix=".gguf") as hollow:
        start_file(Path(hollow.name), shape, types).close()
        padded = sum(
            size_in_bytes(each, types[name]) + 32 for name, each in shape.tensors().items()
        )
        os.truncate(hollow.name, os.path.getsize(hollow.name) + 32 + padded)
        command = [str(LLAMA / "bin/llama-quantize"), "--dry-run", hollow.name, file_type]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return types | dict(re.findall(r"\] (\S+) +- .* MiB \((\w+)\)", result.stderr))
    if file_type.upper() in gguf.GGMLQuantizationType.__members__:
        return uniform_types(shape, file_type)
    raise SystemExit(f"llama-quantize cannot make {file_type}:\n{result.stderr[-500:]}")


def start_file(path: Path, shape: Shape, types: dict[str, str]) -> gguf.GGUFWriter:
    """Writes all but the weights' data."""
    writer = gguf.GGUFWriter(path, "llama")
    shape.describe(writer)
    writer.add_tokenizer_model("none")
    for name, extents in shape.tensors().items():
        size = size_in_bytes(extents, types[name])
        writer.add_tensor_info(name, extents, np.dtype(np.float32), size, type_named(types[name]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def write(path: Path, shape: Shape, types: dict[str, str]) -> None:
    random = np.random.default_rng(1)
    with draft_of(path) as draft:
        writer = start_file(draft, shape, types)
        for name, extents in shape.tensors().items():
            if len(extents) == 1:
                writer.write_tensor_data(np.ones(extents, np.float32))
                continue
            runs = random.integers(POOL_RUNS, size=math.ceil(math.prod(extents) / RUN))
            data = pool_of(types[name])[runs].ravel()
            writer.write_tensor_data(data[: size_in_bytes(extents, types[name])])
        writer.close()
