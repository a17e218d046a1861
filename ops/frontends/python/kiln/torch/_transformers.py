"""Plugs Kiln into transformers' attention interface, and keeps tie_weights working."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._attention import attend
from ._classes import Role
from ._holder import Holder

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# What the attention below understands, of the arguments that a model's eager function may have.
_KNOWN_ARGUMENTS = {
    *("module", "query", "key", "value", "attention_mask", "dropout", "scaling", "kwargs"),
    *("softcap", "position_bias"),
}


class _AttentionConfig:
    """The model's configuration as one attention module sees it: naming Kiln's implementation.

    The configuration itself stays as it is. Other models may share it, and it decides the form of
    the masks. If it is given another implementation, that one runs.
    """

    __module__ = "kiln.torch"

    def __init__(self, config: Any, replaced: str) -> None:
        vars(self).update(_config=config, _replaced=replaced)
        importlib.import_module("transformers").AttentionInterface.register("kiln", _attention)

    @property
    def _attn_implementation(self) -> Any:
        chosen = self._config._attn_implementation
        return "kiln" if chosen == self._replaced else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle must not find the configuration's methods.
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> Any:
        return _AttentionConfig, (self._config, self._replaced)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> Any:
    config = module.config
    is_eager = config._replaced == "eager"
    wants_weights = is_eager and options.get("output_attentions", config.output_attentions)
    if not dropout and not wants_weights and options.get("head_mask") is None:
        is_causal = False
        if not is_eager and attention_mask is None and query.shape[2] > 1:
            given = options.get("is_causal")
            is_causal = bool(getattr(module, "is_causal", True) if given is None else given)
        mask, bias = attention_mask, options.get("position_bias")
        if bias is not None and mask is not None and mask.dtype is torch.bool:
            mask = torch.where(mask, bias, -torch.inf)
        elif bias is not None:
            mask = bias if mask is None else bias + mask
        cap, sinks = options.get("softcap"), options.get("s_aux")
        y = attend(query, key, value, mask, scaling, is_causal, cap, sinks)
        if y is not None:
            return y, None
    if scaling is not None:
        options["scaling"] = scaling
    names = _forward_of(module).__globals__
    stock = names["eager_attention_forward"] if is_eager else names[_INTERFACE]["sdpa"]
    return stock(module, query, key, value, attention_mask, dropout=dropout, **options)


def _forward_of(module: torch.nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def uses_interface(module: torch.nn.Module) -> bool:
    code = getattr(_forward_of(module), "__code__", None)
    return code is not None and _INTERFACE in code.co_names and "config" in vars(module)


def reason_to_leave_attention(module: Any, owner: Any) -> str | None:
    """For a module that uses the interface. `owner` is the innermost model that contains it."""
    forward, chosen = _forward_of(module), module.config._attn_implementation
    if chosen not in ("sdpa", "eager"):
        return f"its attention implementation is {chosen}"
    if "sdpa" in forward.__code__.co_consts:
        return "it has code of its own for each attention implementation"
    if chosen == "sdpa":
        return None
    # A model that can run on a fused kernel says all that matters in the call's arguments.
    flags = ("_supports_sdpa", "_supports_flash_attn")
    eager = forward.__globals__.get("eager_attention_forward")
    if (
        not any(getattr(owner, flag, False) for flag in flags)
        or eager is None
        or not set(inspect.signature(eager).parameters) <= _KNOWN_ARGUMENTS
    ):
        return "its eager attention may compute something else"
    if "output_attentions" in inspect.signature(forward).parameters:
        return "its eager attention may have to return its weights"
    return None


def replaced_attention(module: torch.nn.Module) -> str | None:
    """The implementation in whose place it runs Kiln's, if it does."""
    config = vars(module).get("config")
    is_on = isinstance(config, _AttentionConfig) and config._attn_implementation == "kiln"
    return str(module.config._replaced) if is_on else None


def stock_config(module: Any) -> Any:
    return module.config._config if isinstance(module.config, _AttentionConfig) else module.config


def set_attention(module: Any, on_kiln: bool) -> None:
    config = stock_config(module)
    vars(module)["config"] = (
        _AttentionConfig(config, config._attn_implementation) if on_kiln else config
    )


def is_model(module: torch.nn.Module) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    return models is not None and isinstance(module, models.PreTrainedModel)


class _WithPackedNames:
    """A model whose named_parameters lists the packed weights too."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_parameters(self, **options: Any) -> Iterator[tuple[str, Tensor]]:
        yield from self._model.named_parameters(**options)
        for prefix, module in self._model.named_modules(remove_duplicate=False):
            for name in module._packed_layers() if isinstance(module, Holder) else ():
                yield f"{prefix}.{name}".lstrip("."), getattr(module, name)


class TiedByPattern(Role, role="tied_by_pattern"):
    """A model that finds its ties by matching its parameters' names, as BERT's masked LM does."""

    @staticmethod
    def _is_needed_by(model: Any) -> bool:
        expand = getattr(type(model), "get_expanded_tied_weights_keys", None)
        if expand is None:
            return False
        with contextlib.suppress(ValueError):
            return bool(expand(model) != expand(_WithPackedNames(model)))
        return True

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> Any:
        expand = self._kiln_stock.get_expanded_tied_weights_keys
        return expand(_WithPackedNames(self), all_submodels)
