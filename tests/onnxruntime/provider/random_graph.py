"""Draws random graphs of the operators that Kiln takes, and of others that may lie between them.

A step adds a few nodes on an earlier value, with little regard for what is valid. Stock ONNX
Runtime then runs the graph, which gives the new value's shape, or else has the step taken back.
"""

import dataclasses
import math

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from harness import Model


@dataclasses.dataclass
class Value:
    name: str
    shape: tuple[int, ...]
    is_coarse: bool = False  # It follows a quantisation, which may round the other way.


def run_literally(proto, feeds):
    """On stock, with no node fused or moved."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, enable_fallback=False
    )
    return session.run(None, feeds)


class RandomGraph(Model):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.opset = self.pick(13, 17, 21, 23)
        self.dtype = np.float16 if self.chance(0.1) else np.float32
        self.declared = self.pick("fixed", "fixed", "free", "free", None)
        self.weights = {}
        self.is_coarse = False

        batch, channels = self.pick(1, 1, 1, 2, 2, 3, 0), self.width()
        extents = [self.pick(1, 2, 5, 8, 13) for _ in range(self.pick(0, 1, 2, 2, 2, 3))]
        if self.chance(0.55):
            shape, steps = (batch, channels, *(extents or [17])), IMAGE_STEPS
        else:
            shape, steps = (batch, *extents[:2], channels), ROW_STEPS
        self.values = [Value(self.input(shape, self.declared), shape)]
        for _ in range(self.pick(3, 8, 16)):
            self.try_step(self.pick(*steps))

        read = {name for node in self.nodes for name in node.input}
        self.outputs = [x for x in self.values[1:] if x.name not in read or self.chance(0.1)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def width(self):
        return self.pick(1, 3, 8, 16, 16, 24, 32, 32, 33, 64)

    def weight(self, *shape, depth):
        if shape not in self.weights or self.chance(0.5):
            self.weights[shape] = self.constant(self.random(*shape, scale=max(depth, 1) ** -0.5))
        return self.weights[shape]

    def use(self, value):
        self.is_coarse |= value.is_coarse
        return value.name

    def operand(self, shape):
        """An earlier value, a constant or an input, which broadcasts with the shape."""
        alike = [x for x in self.values if x.shape == shape]
        if alike and self.chance(0.4):
            return self.use(self.pick(*alike))
        if self.chance(0.7):
            shape = [
                n if self.chance(0.5) else 1 for n in shape[self.rng.integers(len(shape) + 1) :]
            ]
        if self.chance(0.1):
            shape = [*self.pick([], [2]), *(2 if n == 1 else n for n in shape)]
        if self.chance(0.6):
            return self.constant(self.random(*shape))
        return self.input(shape, self.declared)

    def try_step(self, step):
        x = self.values[-1] if self.chance(0.75) else self.pick(*self.values)
        lists = (self.nodes, self.inputs, self.initializers)
        lengths, weights, feeds = list(map(len, lists)), dict(self.weights), dict(self.feeds)
        self.is_coarse = x.is_coarse
        name = step(self, x.name, x.shape) if x.shape else self.op("Unsqueeze", x.name, [0])
        try:
            (y,) = run_literally(self.finish(name), self.feeds) if name else ()
            if y.size <= 40_000 and (np.abs(y) < 100).all():
                self.values.append(Value(name, y.shape, self.is_coarse))
                return
        except Exception:
            pass
        for one, length in zip(lists, lengths, strict=True):
            del one[length:]
        self.weights, self.feeds = weights, feeds


def activation(g, x, _):
    if g.chance(0.15):
        return g.op("Clip", x, g.pick(None, 0.0, -1.0), g.pick(None, 0.5, 6.0))
    plain = ("Relu", "Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish")
    others = ("Gelu", "com.microsoft.QuickGelu", "com.microsoft.FastGelu", "Abs", "Neg", "Identity")
    return g.op(g.pick(*plain, *others), x)


def spelt_activation(g, x, _):
    if g.chance(0.5):
        inner = g.op(g.pick("Sigmoid", "Sigmoid", "HardSigmoid", "Tanh"), x)
        y = g.op("Mul", x, inner)
    else:
        inner = g.op("Erf", g.op("Div", x, g.pick(math.sqrt(2), math.sqrt(2), 1.4)))
        y = g.op("Mul", g.op("Mul", x, g.op("Add", inner, 1.0)), 0.5)
    return g.op("Add", y, inner) if g.chance(0.2) else y


def arithmetic(g, x, shape):
    op = g.pick("Add", "Add", "Add", "Sum", "Sub", "Mul", "Mul", "Min", "Max", "PRelu", "Div")
    if op == "Div":
        return g.op(op, x, 1 + np.abs(g.random(*g.pick((), shape[-1:]))))
    return g.op(op, *[x, g.operand(shape)][:: g.pick(1, -1)])


def batch_normalization(g, x, shape):
    scale, bias, mean, deviation = (g.random(*shape[1:2]) for _ in range(4))
    return g.op("BatchNormalization", x, scale, bias, mean, 1 + deviation**2)


def rearrangement(g, x, shape):
    axis = int(g.rng.integers(len(shape)))
    match g.rng.integers(8):
        case 0:
            return g.op("Transpose", x, perm=g.rng.permutation(len(shape)).tolist())
        case 1:
            return g.op("Reshape", x, g.pick([-1, shape[-1]], [1, *shape], [0, -1], [0, 0, -1]))
        case 2:
            return g.op("Slice", x, [g.pick(0, 1)], [g.pick(-1, 4)], [axis])
        case 3:
            return g.op("Split", x, [1, shape[axis] - 1], axis=axis, outputs=2)[g.pick(0, 1)]
        case 4:
            return g.op("Expand", g.op("ReduceMax", x), g.op("Shape", x))
        case 5:
            return g.op("Pad", x, [g.pick(0, 0, 1) for _ in 2 * shape])
        case 6:
            return g.op("Softmax", x, axis=axis)
    if shape[-1] < 8:  # Normalising a few values would magnify their errors.
        return None
    return g.op("LayerNormalization", g.op("Add", x, g.random(shape[-1])), g.random(shape[-1]))


def concatenation(g, x, shape):
    axis = g.pick(1, 1, 1, 0, len(shape) - 1)

    def rest(extents):
        return len(extents), extents[:axis], extents[axis + 1 :]

    alike = [one for one in g.values if rest(one.shape) == rest(shape)]
    return g.op("Concat", x, *(g.use(g.pick(*alike)) for _ in range(g.pick(1, 2))), axis=axis)


def branch(g, x, shape):
    """Its bodies read a value and a weight from outside."""
    w = g.weight(shape[-1], shape[-1], depth=shape[-1])
    bodies = {}
    for body, op in (("then_branch", "Add"), ("else_branch", "Mul")):
        name = f"{body}{len(g.nodes)}"
        text = (
            f"{name} () => ({name}) {{ {name}_p = MatMul({x}, {w}) {name} = {op}({name}_p, {x}) }}"
        )
        bodies[body] = onnx.parser.parse_graph(text)
    return g.op("If", g.input(np.array(g.chance(0.5))), **bodies)


def product(g, x, shape):
    k, n = shape[-1], g.pick(g.width(), shape[-1])
    if len(shape) != 2 or g.chance(0.4):
        return g.op("MatMul", x, g.weight(k, n, depth=k))
    transposes_a, transposes_b = g.chance(0.2), g.chance(0.5)
    m, k = shape[::-1] if transposes_a else shape
    w = g.weight(*((n, k) if transposes_b else (k, n)), depth=k)
    scales = {"alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, 0.0, -2.0)}
    c = g.operand((m, n)) if g.chance(0.7) else None
    return g.op("Gemm", x, w, c, transA=int(transposes_a), transB=int(transposes_b), **scales)


def nbits_product(g, x, shape):
    k, n, block, level = shape[-1], g.width(), g.pick(16, 32, 64), g.pick(0, 0, 4)
    blocks = -(-k // block)
    g.is_coarse |= level == 4
    codes = g.rng.integers(256, size=(n, blocks, block // 2), dtype=np.uint8)
    zeros = g.rng.integers(256, size=(n, -(-blocks // 2)), dtype=np.uint8)
    inputs = (x, codes, g.random(n, blocks, scale=0.02), g.pick(None, zeros))
    return g.op(
        "com.microsoft.MatMulNBits", *inputs, K=k, N=n, block_size=block, accuracy_level=level
    )


def attention(g, x, shape):
    if len(shape) != 3:
        shape = (shape[0], math.prod(shape[1:-1]), shape[-1])
        x = g.op("Reshape", x, list(shape))
    batch, tokens, width = shape
    heads, size = g.pick(1, 2, 4), g.pick(8, 16)
    q, k, v = (g.op("MatMul", x, g.weight(width, heads * size, depth=width)) for _ in range(3))
    if g.chance(0.2):
        return g.op("com.microsoft.MultiHeadAttention", q, k, v, num_heads=heads)
    if g.chance(0.2):
        causal = g.pick(0, 1)
        return g.op("Attention", q, k, v, q_num_heads=heads, kv_num_heads=heads, is_causal=causal)

    def split(y, order):
        y = g.op("Reshape", y, g.pick([0, 0, heads, size], [batch, -1, heads, size]))
        return g.op("Transpose", y, perm=order)

    scores = g.op("MatMul", split(q, [0, 2, 1, 3]), split(k, [0, 2, 3, 1]))
    scores = g.op("Mul", scores, size**-0.5) if g.chance(0.5) else g.op("Div", scores, 4.0)
    if g.chance(0.6):
        scores = g.op("Add", scores, g.operand((batch, heads, tokens, tokens)))
    weights = g.op("Softmax", scores, axis=g.pick(-1, -1, -1, 3, 2))
    y = g.op("Transpose", g.op("MatMul", weights, split(v, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    y = g.op("Reshape", y, [0, 0, heads * size])
    return g.op("Add", y, g.op("ReduceMax", weights, keepdims=0)) if g.chance(0.15) else y


def window(g, shape, dilates=True):
    axes = max(len(shape) - 2, 1)
    size = g.pick(1, 3, 3, None)
    taps = [size or g.pick(1, 2, 3, 5) for _ in range(axes)]
    attributes = {"kernel_shape": taps, "strides": [g.pick(1, 1, 1, 2) for _ in taps]}
    if g.chance(0.15):
        return attributes | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and g.chance(0.15):
        attributes["dilations"] = [g.pick(1, 2) for _ in taps]
    return attributes | {"pads": [n // 2 if size else g.pick(0, n - 1) for n in 2 * taps]}


def filter_shape(g, shape, attributes):
    channels = shape[1 % len(shape)]
    groups = attributes["group"] = g.pick(1, 1, 1, max(channels, 1), math.gcd(channels, 4))
    outputs = g.pick(channels, g.width() if groups == 1 else 2 * groups)
    return outputs, channels // groups, *attributes["kernel_shape"]


def convolution(g, x, shape):
    attributes = window(g, shape)
    extents = filter_shape(g, shape, attributes)
    w = g.weight(*extents, depth=math.prod(extents[1:]))
    return g.op("Conv", x, w, g.pick(None, g.random(extents[0])), **attributes)


def transposed_convolution(g, x, shape):
    attributes = window(g, shape)
    outputs, depth, *taps = filter_shape(g, shape, attributes)
    groups = attributes["group"]
    w = g.weight(depth * groups, outputs // groups, *taps, depth=depth * math.prod(taps))
    return g.op("ConvTranspose", x, w, g.pick(None, g.random(outputs)), **attributes)


def pooling(g, x, shape):
    match g.rng.integers(6):
        case 0 | 1:
            return g.op("MaxPool", x, ceil_mode=g.pick(0, 1), **window(g, shape, dilates=False))
        case 2:
            modes = {"ceil_mode": g.pick(0, 1), "count_include_pad": g.pick(0, 1)}
            return g.op("AveragePool", x, **modes, **window(g, shape, dilates=False))
        case 3:
            return g.op(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        case 4:
            axes = list(range(2, len(shape))) or [0]
            if g.opset < 18:
                return g.op("ReduceMean", x, axes=axes, keepdims=g.pick(0, 1))
            return g.op("ReduceMean", x, axes, keepdims=g.pick(0, 1))
    scales = np.float32([1, 1, 2, 2, 2][: len(shape)])
    return g.op("Resize", x, None, scales, mode=g.pick("nearest", "linear"))


def excitation(g, x, shape):
    channels = shape[1 % len(shape)]
    w = g.weight(channels, channels, *[1] * (len(shape) - 2), depth=channels)
    return g.op("Mul", x, g.op("Sigmoid", g.op("Conv", g.op("GlobalAveragePool", x), w)))


def quantized(g, x):
    g.is_coarse = True
    scale, zero = 1 / 24, g.pick(np.uint8(128), np.uint8(120), np.int8(0), np.int8(-5))
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)


def codes(g, *shape):
    """Of 7 bits, since stock's products of more saturate on some CPUs."""
    return g.rng.integers(-63, 64, shape, dtype=np.int8)


def dequantized_weight(g, shape, axis):
    scale = np.abs(g.random(*g.pick((), shape[axis : axis + 1]), scale=0.001)) + 0.001
    zero = np.zeros(scale.shape, np.int8)
    return g.op("DequantizeLinear", codes(g, *shape), np.asarray(scale), zero, axis=axis)


def quantized_convolution(g, x, shape):
    attributes = window(g, shape)
    w = dequantized_weight(g, filter_shape(g, shape, attributes), 0)
    y = g.op("Conv", quantized(g, x), w, **attributes)
    return quantized(g, g.op("Relu", y) if g.chance(0.3) else y) if g.chance(0.8) else y


def quantized_product(g, x, shape):
    extents = (shape[-1], g.width())
    if g.chance(0.5):
        y = g.op("MatMul", quantized(g, x), dequantized_weight(g, extents, 1))
        return quantized(g, y) if g.chance(0.7) else y
    g.is_coarse = True
    a, scale, zero = g.op("DynamicQuantizeLinear", x, outputs=3)
    y = g.op("MatMulInteger", a, codes(g, *extents), zero, np.int8(g.pick(0, 3)))
    return g.op("Mul", g.op("Cast", y, to=onnx.TensorProto.FLOAT), g.op("Mul", scale, 0.004))


ANY_STEPS = (
    *(3 * [activation] + 4 * [arithmetic] + 2 * [rearrangement]),
    *(spelt_activation, batch_normalization, concatenation, product),
)
IMAGE_STEPS = (
    *(7 * [convolution] + 3 * [pooling]),
    *(*ANY_STEPS, transposed_convolution, excitation, quantized_convolution),
)
ROW_STEPS = (
    *(5 * [product] + 2 * [attention]),
    *ANY_STEPS,
    nbits_product,
    quantized_product,
    branch,
)
