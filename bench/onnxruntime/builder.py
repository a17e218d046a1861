"""Writes ONNX models a node at a time, for the benchmark and the tests."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray


class Model:
    """Values are known by their names. `feeds` has an array for each input."""

    def __init__(
        self, opset: int = 17, dtype: type[np.generic] = np.float32, seed: int = 0
    ) -> None:
        self.opset = opset
        self.dtype = dtype
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.feeds: dict[str, NDArray[Any]] = {}

    def random(self, *shape: int, scale: float = 1.0) -> NDArray[Any]:
        return np.asarray(scale * self.rng.standard_normal(shape), self.dtype)

    def input(
        self, value: NDArray[Any] | Sequence[int], shape: Sequence[int | str] | None = "fixed"
    ) -> str:
        """`value` is an array or the shape of a random one. `shape` is what the model declares:
        "fixed", "free" for unknown extents, None for an unknown rank, or a list."""
        value = value if isinstance(value, np.ndarray) else self.random(*value)
        name = f"input{len(self.inputs)}"
        if shape == "fixed":
            shape = value.shape
        elif shape == "free":
            shape = [f"{name}_{axis}" for axis in range(value.ndim)]
        element = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(onnx.helper.make_tensor_value_info(name, element, shape))
        self.feeds[name] = value
        return name

    def constant(self, value: ArrayLike) -> str:
        """Python's floats take the model's type, and its integers int64."""
        array = np.asarray(value)
        if array.dtype.kind == "f" and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(self.dtype)
        name = f"constant{len(self.initializers)}"
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def op(self, op: str, *inputs: ArrayLike | None, outputs: int = 1, **attributes: Any) -> Any:
        """An input that is neither a name nor None is a constant. `op` may start with a domain.
        Gives the output's name, or a list if there are several."""
        domain, _, op = op.rpartition(".")
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        name = f"{op}{len(self.nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        node = onnx.helper.make_node(op, names, results, name, domain=domain, **attributes)
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def finish(self, *outputs: str) -> onnx.ModelProto:
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = onnx.helper.make_graph(self.nodes, "test", self.inputs, results, self.initializers)
        versions = {"": self.opset, "com.microsoft": 1}
        opsets = [onnx.helper.make_opsetid(*each) for each in versions.items()]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
