"""Decides which modules with matrices Kiln takes, and says why it leaves the others."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn

from ._classes import Role, is_conv1d
from ._conv import CONVOLUTIONS
from ._elementwise import package_and_name
from ._embedding import Embedding
from ._experts import DenseExperts, Experts, _Stack
from ._layer import Layer
from ._linear import Linear
from ._multihead import MultiheadAttention
from ._native import FLOATS

_FORWARDS = ("forward", "_conv_forward", "_output_padding")
_PRODUCTS = {"baddbmm", "bmm", "einsum", "matmul", "scaled_dot_product_attention"}


class Choice(NamedTuple):
    role: Any
    holder_role: Any  # That of the layers which hold the matrices.
    matrices: dict[str, bool]  # For each parameter's name, whether it is stored KxN.


def _role_and_base(kind: type) -> tuple[Any, Any]:
    roles: Any = (Linear, Embedding, *CONVOLUTIONS)
    by_base = {role._kiln_replaces: role for role in roles}
    for base in kind.__mro__:
        if is_conv1d(base) or base in by_base:
            return by_base.get(base, Linear), base
    return None, None


def _changes_forward(kind: type, base: type) -> bool:
    if package_and_name(kind) == ("transformers", "FalconLinear"):  # It adds its bias separately.
        return False
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in _FORWARDS)


def _layer_choice(module: nn.Module) -> Choice | str | None:
    kind = type(module)
    role, base = _role_and_base(kind)
    if role is None:
        return None
    if role is Embedding:  # It takes the place of the base's forward, which a subclass may call.
        if module.max_norm is not None:
            return "it renormalises the rows that it looks up"
    elif _changes_forward(kind, base):
        return f"{kind.__name__} is a subclass with a forward of its own"
    own_names = {*dir(role), *role._kiln_attributes} - {*dir(base), "weight"}
    used = {name for name in (*vars(kind), *vars(module), *module._modules) if name[:2] != "__"}
    if clash := own_names & used:
        return f"it has an attribute {min(clash)}, as Kiln's layers do"
    return Choice(role, role, {"weight": is_conv1d(base)})


def _composite_choice(module: nn.Module) -> Choice | None:
    pairs: Any = ((MultiheadAttention, Linear), (Experts, _Stack), (DenseExperts, _Stack))
    for role, holder_role in pairs:
        if matrices := role._matrices_of(module):
            return Choice(role, holder_role, matrices)
    return None


def choose(module: nn.Module) -> Choice | str | None:
    """What it becomes, or why it doesn't. None if it has nothing to convert."""
    if isinstance(module, Layer) or (isinstance(module, Role) and hasattr(module, "_kiln_parts")):
        return None
    choice = _layer_choice(module) or _composite_choice(module)
    if choice is None:
        has_matrices = any(p.dim() > 1 for p in module.parameters(recurse=False))
        is_parametrisation = isinstance(module, nn.utils.parametrize.ParametrizationList)
        return f"Kiln has no {type(module).__name__}" if has_matrices > is_parametrisation else None
    if isinstance(choice, str):
        return choice
    if "forward" in vars(module):
        return "its forward was replaced"
    weights = [module._parameters.get(name) for name in choice.matrices]
    bias = (
        module._parameters["bias"]
        if "bias" in module._parameters
        else getattr(module, "bias", None)
    )
    if any(type(p) is not nn.Parameter for p in (*weights, *([] if bias is None else [bias]))):
        return "its weight or bias is not a plain parameter"
    for weight in weights:
        if not weight.is_cpu or weight.dtype not in FLOATS or weight.layout != torch.strided:
            return f"its weight is {weight.dtype} on {weight.device}"
    return choice


def has_own_attention(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = getattr(code, "co_names", ())
    return "Attention" in type(module).__name__ and not _PRODUCTS.isdisjoint(names)
