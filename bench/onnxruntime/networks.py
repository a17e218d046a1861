"""Well-known networks with random weights, in the nodes that their usual exporters write."""

from typing import Any

import numpy as np
import onnx
from builder import Model

MICROSOFT = "com.microsoft."


def conv(
    model: Model, x: str, inputs: int, outputs: int, size: int, stride: int = 1, group: int = 1
) -> str:
    """With its batch normalisation folded in. The weights keep values at about their size."""
    depth = inputs // group
    weights = model.random(outputs, depth, size, size, scale=(depth * size * size) ** -0.5)
    geometry: dict[str, Any] = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
    return str(model.op("Conv", x, weights, model.random(outputs, scale=0.1), **geometry))


def classifier(model: Model, x: str, channels: int) -> onnx.ModelProto:
    pooled = model.op("Flatten", model.op("GlobalAveragePool", x))
    weights = model.random(1000, channels, scale=channels**-0.5)
    return model.finish(model.op("Gemm", pooled, weights, model.random(1000), transB=1))


def resnet50() -> onnx.ModelProto:
    model = Model()
    x = model.op("Relu", conv(model, model.input((1, 3, 224, 224)), 3, 64, 7, stride=2))
    x = model.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = model.op("Relu", conv(model, x, channels, width, 1))
            y = model.op("Relu", conv(model, y, width, width, 3, stride))
            y = conv(model, y, width, 4 * width, 1)
            skip = conv(model, x, channels, 4 * width, 1, stride) if block == 0 else x
            x, channels = model.op("Relu", model.op("Add", y, skip)), 4 * width
    return classifier(model, x, channels)


def residual_blocks() -> onnx.ModelProto:
    """Eight blocks of 64 channels, as in a network that restores or enlarges pictures."""
    model = Model()
    x = conv(model, model.input((1, 3, 8, 8), ["batch", 3, "height", "width"]), 3, 64, 3)
    for _ in range(8):
        y = conv(model, model.op("Relu", conv(model, x, 64, 64, 3)), 64, 64, 3)
        x = model.op("Relu", model.op("Add", y, x))
    return model.finish(conv(model, x, 64, 3, 3))


def mobilenet_v2() -> onnx.ModelProto:
    model = Model()

    def relu6(x: str) -> str:
        return str(model.op("Clip", x, 0.0, 6.0))

    x, channels = relu6(conv(model, model.input((1, 3, 224, 224)), 3, 32, 3, stride=2)), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, blocks, first_stride in stages:
        for block in range(blocks):
            wide = channels if outputs == 16 else 6 * channels
            y = x if wide == channels else relu6(conv(model, x, channels, wide, 1))
            y = relu6(conv(model, y, wide, wide, 3, 1 if block else first_stride, group=wide))
            y = conv(model, y, wide, outputs, 1)
            x, channels = model.op("Add", x, y) if block else y, outputs
    return classifier(model, relu6(conv(model, x, channels, 1280, 1)), 1280)


WIDTH, FEED_FORWARD, HEADS, KV_HEADS, DEPTH = 2048, 8192, 32, 8, 64
DECODER_LAYERS, VOCABULARY, MOST_TOKENS = 4, 32_000, 1024


def decoder() -> onnx.ModelProto:
    """Layers of Llama-3.2-1B's shapes, as ONNX Runtime GenAI's builder writes them for a CPU. The
    inputs are the embeddings, the two lengths, and each layer's past keys and values."""
    model = Model()

    def linear(x: str, k: int, n: int) -> str:
        codes = model.rng.integers(0, 256, (n, k // 32, 16), np.uint8)
        scales = model.random(n * k // 32, scale=0.2 * k**-0.5)
        sizes = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return str(model.op(MICROSOFT + "MatMulNBits", x, codes, scales, **sizes))

    def add_and_normalize(x: str, skip: str) -> tuple[str, str]:
        op = MICROSOFT + "SkipSimplifiedLayerNormalization"
        normal, _, _, total = model.op(op, x, skip, ones, epsilon=1e-5, outputs=4)
        model.nodes[-1].output[1] = model.nodes[-1].output[2] = ""
        return normal, total

    stream = model.input((1, 1, WIDTH), ["batch", "tokens", WIDTH])
    lengths = model.input(np.zeros(1, np.int32), ["batch"]), model.input(np.zeros((), np.int32))
    angles = np.outer(np.arange(MOST_TOKENS), 5e5 ** (-np.arange(0, DEPTH, 2) / DEPTH))
    rotation = [model.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
    ones = model.constant(np.ones(WIDTH, np.float32))
    x = model.op("SimplifiedLayerNormalization", stream, ones, epsilon=1e-5, axis=-1)
    presents = []
    for _ in range(DECODER_LAYERS):
        cache: list[int | str] = ["batch", KV_HEADS, "past", DEPTH]
        past = [model.input((1, KV_HEADS, 0, DEPTH), cache) for _ in "kv"]
        qkv = linear(x, WIDTH, (HEADS + 2 * KV_HEADS) * DEPTH)
        inputs = [qkv, None, None, *past, *lengths, *rotation]
        heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1}
        y, *present = model.op(MICROSOFT + "GroupQueryAttention", *inputs, outputs=3, **heads)
        presents += present
        x, stream = add_and_normalize(stream, linear(y, WIDTH, WIDTH))
        gate = linear(x, WIDTH, FEED_FORWARD)
        gate = model.op("Mul", gate, model.op("Sigmoid", gate))
        y = model.op("Mul", gate, linear(x, WIDTH, FEED_FORWARD))
        x, stream = add_and_normalize(stream, linear(y, FEED_FORWARD, WIDTH))
    return model.finish(linear(x, WIDTH, VOCABULARY), *presents)
