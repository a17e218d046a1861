"""Describes a module in terms that conversion does not change, and compares such descriptions."""

import contextlib
import functools
import json
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from . import _transformers
from ._classes import Role, stock_class
from ._holder import Holder

# The attributes that change what a module computes without changing any tensor's shape. Others are
# not compared, since they may be counters, caches or paths.
_SETTING_NAME = re.compile(
    r"(.*_)?(heads?|head_(dim|size)|eps|epsilon|scaling|stride|dilation|padding|padding_mode|groups"
    r"|kernel_size|output_size|window|window_size|top_k|is_causal|batch_first|norm_first"
    r"|approximate|negative_slope|add_zero_attn|nonlinearity|ceil_mode|act(ivation)?(_fn)?)"
)
# PyTorch's `__constants__` and transformers' configurations declare settings, which are compared
# but for these: they concern training, generation or bookkeeping, or repeat a tensor's shape.
_IDLE_NAME = re.compile(
    r"_.*|.*(dropout|drop_path|_loss).*|.*(drop|momentum|token_ids?|_version)|(init|mask_).*"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|use_cache|chunk_size_.*"
    r"|dtype|architectures|auto_map|id2label|label2id|problem_type|task_specific_params"
    r"|tokenizer_class|tie_word_embeddings|gradient_checkpointing|quantization_config"
    r"|inplace|sparse|scale_grad_by_freq|padding_idx|(in|out)_(features|channels)"
)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
ATTENTION_SETTING = "attn_implementation"


@functools.cache
def _is_setting(kind: type, name: str) -> bool:
    if name in getattr(kind, "__constants__", ()):
        return "Dropout" not in kind.__name__ and _IDLE_NAME.fullmatch(name) is None
    return not name.startswith("_") and _SETTING_NAME.fullmatch(name) is not None


def _plain(value: Any) -> object:
    """As JSON would give it back, a function's name, or None if it is anything else."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(json.dumps(value))
    return None


def _configured(name: str, config: Any) -> Iterator[tuple[str, object]]:
    for key, value in vars(config).items():
        if key in config.sub_configs and hasattr(value, "sub_configs"):
            yield from _configured(f"{name}.{key}", value)
        elif _IDLE_NAME.fullmatch(key) is None:
            yield f"{name}.{key}", _plain(value)


def describe(module: Any) -> dict[str, Any]:
    shapes = {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            shapes[name] = None if nn.parameter.is_lazy(tensor) else [*tensor.shape]
    if isinstance(module, Holder):
        shapes |= {name: [*layer._weight_shape] for name, layer in module._packed_layers().items()}
    own, kind = vars(module), stock_class(module)
    names = own.keys() - _MODULE_INTERNALS
    settings = {name: _plain(own[name]) for name in names if _is_setting(kind, name)}
    if "config" in own and _transformers.is_model(module):
        settings.update(_configured("config", module.config))
    elif "config" in own and _transformers.uses_interface(module):
        settings[ATTENTION_SETTING] = _transformers.stock_config(module)._attn_implementation
    return {"class": kind.__name__, "shapes": shapes, "settings": settings}


_Replace = Callable[[str, Tensor], Tensor]


def _replaced(name: str, value: Any, replace: _Replace, outer: tuple[int, ...] = ()) -> Any:
    """Changes lists and dicts in place, and makes a tuple again. `outer` ends a cycle."""
    if isinstance(value, Tensor):
        return replace(name, value)
    if not isinstance(value, list | tuple | dict) or id(value) in outer:
        return value
    changes = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) not in (int, float, str):
            new = _replaced(f"{name}[{key!r}]", item, replace, (*outer, id(value)))
            if new is not item:
                changes[key] = new
    if changes and isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    for key, new in changes.items():
        value[key] = new  # type: ignore[index]
    return value


def replace_loose_tensors(module: nn.Module, replace: _Replace) -> None:
    """Those that plain attributes hold, themselves or in lists, tuples and dicts."""
    own = vars(module)
    added = module._kiln_attributes if isinstance(module, Role) else ()
    for name in sorted(own.keys() - _MODULE_INTERNALS):
        if type(own[name]) not in (int, bool) and name not in added:
            own[name] = _replaced(name, own[name], replace)


def loose_tensors(module: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}

    def note(name: str, tensor: Tensor) -> Tensor:
        found[name] = tensor
        return tensor

    replace_loose_tensors(module, note)
    return found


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
