"""Counts the multiplications in a model's matrix products, convolutions and attention.

Each count is a pair: Kiln's multiplications, and PyTorch's by the name of the module that has them.
"""

import collections
import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ._holder import Holder

Counts = tuple[float, Mapping[str, float]]

# Matrices that are added or looked up, and not multiplied by.
_TABLE_NAME = re.compile(r"pos|token|bias|table|embedding")


def _used_share(module: Any, shape: torch.Size) -> float:
    """A token meets only some of the experts in a stack."""
    chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    return chosen / shape[0] if isinstance(chosen, int) and len(shape) == 3 else 1


def estimate(model: nn.Module) -> Counts:
    """For one token or pixel in every layer. Attention is left out, since it has no weights."""
    ours, rest = 0.0, collections.defaultdict[str, float](float)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            continue
        for layer in module._packed_layers().values() if isinstance(module, Holder) else ():
            ours += layer._weight_shape.numel() * _used_share(module, layer._weight_shape)
        for key, tensor in module.named_parameters(recurse=False):
            if (
                not nn.parameter.is_lazy(tensor)
                and tensor.dim() > 1
                and not _TABLE_NAME.search(key)
            ):
                owner = name.partition("parametrizations.")[0].rstrip(".")
                rest[owner] += tensor.numel() * _used_share(module, tensor.shape)
    return ours, rest


def _multiplications(name: str, args: Any, result: Any) -> int:
    y = result if isinstance(result, Tensor) else None
    match name:
        case "linear" | "experts" | "mm" | "bmm" | "mv" | "dot" if y is not None:
            return int(y.numel() * args[0].shape[-1])
        case "addmm" | "baddbmm" | "addmv" if y is not None:
            return int(y.numel() * args[1].shape[-1])
        case "_grouped_mm" | "grouped_mm_fallback" if y is not None:
            return int(y.numel() * args[0].shape[-1])
        case "conv" | "convolution" if y is not None:
            is_transposed = args[6] if name == "convolution" else args[7] is not None
            return int((args[0] if is_transposed else y).numel() * math.prod(args[1].shape[1:]))
        case "attention" | "_scaled_dot_product_flash_attention_for_cpu":
            q, k, v = args[:3]
            return int(math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1]))
        case "mkldnn_rnn_layer":
            return int(math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel()))
    return 0


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ours = 0
        self.rest: collections.Counter[str] = collections.Counter()
        self.modules = [""]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():  # In inference mode, linear and its like arrive whole.
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        count = _multiplications(func.overloadpacket.__name__, args, result)
        if func.namespace == "kiln":
            self.ours += count
        elif count:
            self.rest[self.modules[-1]] += count
        return result


def count(model: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Counts:
    """Runs the model once, in evaluation mode, so that it learns no statistics from the example."""
    counter = _Counter()

    def leave(*ignored: Any) -> None:
        counter.modules.pop()

    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            enter = module.register_forward_pre_hook(lambda *_, n=name: counter.modules.append(n))
            undo.callback(enter.remove)
            undo.callback(module.register_forward_hook(leave).remove)
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        with torch.no_grad(), counter:
            model(*args, **named)
    return counter.ours, counter.rest
