"""Describes a module in terms that conversion does not change, and compares such descriptions."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ._classes import Role, stock_class
from ._holder import Holder

# The attributes that change what a module computes without changing any tensor's shape. Others are
# not compared, since they may be counters, caches or paths.
_SETTING_NAME = re.compile(
    r"(.*_)?(heads?|head_(dim|size)|eps|epsilon|scaling|stride|dilation|padding|padding_mode|groups"
    r"|kernel_size|output_size|window|window_size|top_k|is_causal|batch_first|norm_first"
    r"|approximate|negative_slope|add_zero_attn|nonlinearity|ceil_mode)"
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@functools.cache
def _is_setting(name: str) -> bool:
    return not name.startswith("_") and _SETTING_NAME.fullmatch(name) is not None


def _plain(value: object) -> object:
    """As JSON would give it back, or None if it is more than numbers and text."""
    if type(value) in (tuple, list) and all(type(each) is int for each in value):  # type: ignore
        return [*value]  # type: ignore
    return value if type(value) in (bool, int, float, str) else None


def describe(module: Any) -> dict[str, Any]:
    shapes = {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            shapes[name] = None if nn.parameter.is_lazy(tensor) else [*tensor.shape]
    if isinstance(module, Holder):
        shapes |= {name: [*layer._weight_shape] for name, layer in module._packed_layers().items()}
    own = vars(module)
    settings = {
        name: _plain(own[name]) for name in own.keys() - _MODULE_INTERNALS if _is_setting(name)
    }
    return {"class": stock_class(module).__name__, "shapes": shapes, "settings": settings}


def loose_tensors(module: nn.Module) -> Iterator[tuple[str, Any, Any, Tensor]]:
    """Those that a plain attribute holds, itself or in a list or dict: a name, the container, the
    key in it and the tensor."""
    own = vars(module)
    added = module._kiln_attributes if isinstance(module, Role) else ()
    for name in sorted(own.keys() - _MODULE_INTERNALS):
        value = own[name]
        if type(value) in (list, dict) and name not in added:
            for key, item in value.items() if type(value) is dict else enumerate(value):
                if isinstance(item, Tensor):
                    yield f"{name}[{key!r}]", value, key, item
        elif type(value) not in (int, bool) and isinstance(value, Tensor) and name not in added:
            yield name, own, name, value


def difference(name: str, stored: dict[str, Any], module: nn.Module) -> str | None:
    """The first way in which a module differs from a description in a file."""
    own = describe(module)
    if own["class"] != stored["class"]:
        return (
            f"{name or 'the whole'} is a {stored['class']} in the file, but a {own['class']} here"
        )
    prefix = f"{name}." if name else ""
    for key in {**stored["shapes"], **own["shapes"]}:
        if key not in own["shapes"]:
            return f"{prefix}{key} is in the file, but not in the model"
        if key not in stored["shapes"]:
            return f"{prefix}{key} is in the model, but not in the file"
        if own["shapes"][key] != (shape := stored["shapes"][key]):
            return f"{prefix}{key} has the shape {shape} in the file, but {own['shapes'][key]} here"
    for key in sorted(stored["settings"].keys() & own["settings"].keys()):
        if own["settings"][key] != (value := stored["settings"][key]):
            return f"{prefix}{key} is {value!r} in the file, but {own['settings'][key]!r} here"
    return None
