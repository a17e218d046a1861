"""Runs a layer, its batch normalisation and its activation as one native call.

It is the parent's code that changes, so each module still does its own part if it is called
alone. Each call looks at the modules again, and runs them one by one if a hook or a change stands
in the way. Only folding a normalisation changes any bits, and that needs fast_math.
"""

import functools
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._attention import scaled_dot_product_attention
from ._classes import Role, assume, has_hooks
from ._conv import Convolution
from ._elementwise import ACTIVATION_FUNCTIONS, Activation, activate, package_and_name
from ._linear import Linear
from ._native import is_dynamo_compiling, is_plain_call, kiln_takes
from ._rewriting import ATTENTION, ROTARY, STAND_INS, Chain, chains_in, rewritten, undecorated
from ._rotary import apply_rotary

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class _Norm(NamedTuple):
    tensors: tuple[Any, ...]  # Mean, variance, and a weight and a bias that may be None.
    epsilon: float

    def scale_and_shift(self, layer_bias: Tensor | None) -> tuple[Tensor, Tensor]:
        mean, variance, weight, bias, before = (
            default if tensor is None else tensor.detach().double()
            for tensor, default in zip((*self.tensors, layer_bias), (0, 1, 1, 0, 0), strict=True)
        )
        scale = weight / torch.sqrt(variance + self.epsilon)
        return scale.float(), (bias + (before - mean) * scale).float()


def _is_timm_norm_and_activation(module: Any) -> bool:
    return package_and_name(type(module)) == ("timm", "BatchNormAct2d")


def _norm_of(module: Any, conv: Convolution) -> _Norm | None:
    """If it is a batch normalisation by fixed statistics, of the channels that `conv` makes."""
    package, name = package_and_name(type(module))
    if type(module) in _BATCH_NORMS or _is_timm_norm_and_activation(module):
        if module.training or module.running_mean is None:
            return None
        epsilon = module.eps
    elif name.endswith("FrozenBatchNorm2d") and package in ("timm", "torchvision", "transformers"):
        epsilon = getattr(module, "eps", 1e-5)
    else:
        return None
    tensors = (module.running_mean, module.running_var, module.weight, module.bias)
    fits = tensors[0].shape == (conv.out_channels,)
    return _Norm(tensors, epsilon) if fits else None


def _activation_of(step: Any) -> str | None:
    if not isinstance(step, nn.Module):
        return ACTIVATION_FUNCTIONS.get(step) if isinstance(step, Hashable) else None
    if isinstance(step, Activation):
        return step._function()
    return "relu" if type(step) is nn.ReLU else None


def _is_idle(step: Any) -> bool:
    return type(step) is nn.Identity or (type(step) in _DROPOUTS and not step.training)


def _match(layer: Any, steps: Sequence[Any]) -> tuple[int, _Norm | None, str | None]:
    """How many of the steps after a layer it can take in, and what they come to."""
    taken, norm = 0, None
    for index, step in enumerate(steps):
        if isinstance(step, nn.Module) and has_hooks(step):
            break
        if activation := _activation_of(step):
            return index + 1, norm, activation
        if _is_idle(step):
            continue
        if norm is not None or not isinstance(layer, Convolution) or not layer._fast_math:
            break
        if (norm := _norm_of(step, layer)) is None:
            break
        if _is_timm_norm_and_activation(step):
            count, _, activation = _match(None, (step.drop, step.act))
            if count or (_is_idle(step.drop) and _is_idle(step.act)):
                return index + 1, norm, activation
            return 0, None, None
        taken = index + 1
    return taken, norm, None


def _run_fused(x: Any, layer: Any, steps: Sequence[Any]) -> tuple[Any, int] | None:
    """The result, and how many of the steps it has had."""
    if not isinstance(layer, (Linear, Convolution)) or has_hooks(layer):
        return None
    taken, norm, activation = _match(layer, steps)
    # In a narrower type, the value is rounded between the steps.
    if not taken or not is_plain_call(x) or x.dtype is not torch.float32:
        return None
    if layer._weight_dtype is torch.float64:
        return None
    if isinstance(layer, Linear):
        return layer._run_plain(x, activation), taken
    if x.dim() != len(layer._weight_shape):
        return None
    return layer._run_fused(x, norm, activation), taken


def run_chain(x: Any, *steps: Any) -> Any:
    done = 0
    while done < len(steps):
        step = steps[done]
        done += 1
        if not is_dynamo_compiling() and (fused := _run_fused(x, step, steps[done:])):
            x = fused[0]
            done += fused[1]
        elif not isinstance(step, nn.Module) and step in ACTIVATION_FUNCTIONS and kiln_takes(x):
            x = activate(x, ACTIVATION_FUNCTIONS[step])
        else:
            x = step(x)
    return x


class Fused(Role, role="fused"):
    """Its detail pairs methods' names with the chains that they run as one."""

    _kiln_chain = staticmethod(run_chain)
    _kiln_rotary = staticmethod(apply_rotary)

    @staticmethod
    def _kiln_attention(function: Any, *args: Any, **options: Any) -> Any:
        is_stock = function is nn.functional.scaled_dot_product_attention
        return (scaled_dot_product_attention if is_stock else function)(*args, **options)

    @classmethod
    def _kiln_members(cls, stock: Any, detail: Any) -> dict[str, Any]:
        members = {name: rewritten(getattr(stock, name), chains) for name, chains in detail}
        if stock.forward is nn.Sequential.forward:  # It is itself a chain.
            members["forward"] = _sequential_forward
        return members


def _sequential_forward(self: Any, input: Any) -> Any:
    return run_chain(input, *self)


@functools.cache
def _methods_of(kind: type) -> dict[str, types.FunctionType]:
    members = {
        name: member
        for base in reversed(kind.__mro__)
        if base is not nn.Module
        for name, member in vars(base).items()
        if not name.startswith("__")
    }
    return {name: m for name, m in members.items() if isinstance(m, types.FunctionType)}


def _resolve(module: nn.Module, method: types.FunctionType, name: str) -> Any:
    root, *attributes = name.split(".")
    start = module if root == "self" else undecorated(method).__globals__.get(root)
    return functools.reduce(lambda owner, part: getattr(owner, part, None), attributes, start)


def _fusion_in(steps: Sequence[Any]) -> tuple[int, str]:
    """How many steps after the first are fused into it, and a description."""
    if not isinstance(steps[0], (Linear, Convolution)):
        return 0, ""
    taken, norm, activation = _match(steps[0], steps[1:])
    return taken, " and ".join(filter(None, (norm and "batch normalisation", activation)))


def _chains_to_fuse(module: nn.Module, method: Any, found: dict[nn.Module, str]) -> list[Chain]:
    chains = []
    for chain in chains_in(method):
        steps = [_resolve(module, method, name) for name in chain]
        if len(steps) == 1 and steps[0] is getattr(nn.functional, ATTENTION):
            found[module] = "attention"
            chains.append(chain)
        elif chain == (ROTARY,) and package_and_name(type(module))[0] == "transformers":
            chains.append(chain)
        elif (fusion := _fusion_in(steps))[0] == len(steps) - 1 > 0:
            found.setdefault(steps[0], fusion[1])
            chains.append(chain)
    return chains


def fuse(module: Any) -> dict[nn.Module, str]:
    """Returns what is now fused into each layer, and "attention" for the module if it has any."""
    kind = module.__class__
    if isinstance(module, Role) or "forward" in vars(module) or not module._modules:
        return {}
    if kind.__reduce_ex__ is not nn.Module.__reduce_ex__ or hasattr(kind, "__deepcopy__"):
        return {}
    found: dict[nn.Module, str] = {}
    if kind.forward is nn.Sequential.forward:
        steps = list(module)
        for start, layer in enumerate(steps):
            if description := _fusion_in(steps[start:])[1]:
                found[layer] = description
    layers = {name for name, m in module._modules.items() if isinstance(m, (Linear, Convolution))}
    detail = []
    for name, method in _methods_of(kind).items():
        is_candidate = not {*STAND_INS, *layers}.isdisjoint(undecorated(method).__code__.co_names)
        if is_candidate and (chains := _chains_to_fuse(module, method, found)):
            detail.append((name, tuple(chains)))
    if found or detail:
        assume(module, Fused, tuple(detail))
    return found
