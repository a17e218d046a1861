"""The models that are timed, and their inputs."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import networks
import numpy as np
import onnx
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass
class Workload:
    title: str
    file: Callable[[], Path]
    cases: Callable[[], dict[str, Feeds]]
    fast_math: bool = False
    # Whether outputs after the first go where the last inputs are, as a decoder's cache does.
    shares_cache: bool = False


def written(network: Callable[[], onnx.ModelProto]) -> Callable[[], Path]:
    def file() -> Path:
        path = ROOT / ".deps/onnx" / f"{network.__name__}.onnx"
        if not path.exists() or path.stat().st_mtime < Path(networks.__file__).stat().st_mtime:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".new")
            draft.write_bytes(network().SerializeToString())
            draft.replace(path)
        return path

    return file


def floats(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def images(*sizes: tuple[int, int]) -> Callable[[], dict[str, Feeds]]:
    return lambda: {f"{h}x{w}": {"input0": floats(1, 3, h, w)} for h, w in sizes}


def minilm() -> Path:
    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def sentences(batch: int, tokens: int) -> Feeds:
    """They fill from three quarters to all of their rows, and the rest is padding."""
    lengths = np.linspace(0.75 * tokens, tokens, batch)
    mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
    words = np.random.default_rng(0).integers(1000, 30_000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def decoder_step(past: int, tokens: int) -> Feeds:
    lengths = np.array([past + tokens - 1], np.int32), np.array(past + tokens, np.int32)
    shape = 1, networks.KV_HEADS, networks.MOST_TOKENS, networks.DEPTH
    cache = [floats(*shape) for _ in range(2 * networks.DECODER_LAYERS)]
    arrays = [floats(1, tokens, networks.WIDTH), *lengths, *cache]
    return {f"input{index}": array for index, array in enumerate(arrays)}


WORKLOADS = {
    "resnet50-fast": Workload(
        "ResNet-50, `fast_math`", written(networks.resnet50), images((224, 224)), fast_math=True
    ),
    "resnet50": Workload("ResNet-50", written(networks.resnet50), images((224, 224))),
    "residual": Workload(
        "Residual blocks of 3x3, `fast_math`",
        written(networks.residual_blocks),
        images((32, 32), (75, 100), (180, 240)),
        fast_math=True,
    ),
    "mobilenet": Workload("MobileNetV2", written(networks.mobilenet_v2), images((224, 224))),
    "minilm": Workload(
        "MiniLM",
        minilm,
        lambda: {f"{b}x{t}": sentences(b, t) for b, t in [(1, 32), (1, 128), (8, 32), (8, 128)]},
    ),
    "decoder": Workload(
        "4-bit decoder",
        written(networks.decoder),
        lambda: {"prefill": decoder_step(0, 256), "decoding": decoder_step(256, 1)},
        shares_cache=True,
    ),
}


def own_model(path: Path, extents: dict[str, int], fast_math: bool) -> Workload:
    """Floats are random and integers are ones. A free extent that is not given is 1."""

    def cases() -> dict[str, Feeds]:
        graph = onnx.load(path, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer}
        feeds = {}
        for value in (value for value in graph.input if value.name not in weights):
            tensor = value.type.tensor_type
            shape = [axis.dim_value or extents.get(axis.dim_param, 1) for axis in tensor.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            feeds[value.name] = (floats(*shape) if dtype.kind == "f" else np.ones(shape)).astype(
                dtype
            )
        return {"x".join(map(str, next(iter(feeds.values())).shape)): feeds}

    return Workload(path.name.replace("|", r"\|"), lambda: path, cases, fast_math)
