"""Activations and RMS normalisation, whose bits on Kiln are the same anywhere in a batch."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _kiln
from ._classes import Role
from ._native import MOST_AXES, is_dynamo_compiling, is_plain_call, kiln_takes

# By package and name, so that nothing need be imported.
_ACTIVATION_CLASSES = {
    ("torch", "GELU"): "gelu",
    ("torch", "SiLU"): "silu",
    ("torch", "Sigmoid"): "sigmoid",
    ("torch", "Tanh"): "tanh",
    ("timm", "GELU"): "gelu",
    ("timm", "GELUTanh"): "gelu_tanh",
    ("transformers", "AccurateGELUActivation"): "gelu_tanh",
    ("transformers", "FastGELUActivation"): "gelu_tanh",
    ("transformers", "GELUActivation"): "gelu",
    ("transformers", "GELUTanh"): "gelu_tanh",
    ("transformers", "NewGELUActivation"): "gelu_tanh",
    ("transformers", "PytorchGELUTanh"): "gelu_tanh",
    ("transformers", "SiLUActivation"): "silu",
}
ACTIVATION_FUNCTIONS = {
    functional.gelu: "gelu",
    functional.relu: "relu",
    functional.sigmoid: "sigmoid",
    functional.silu: "silu",
    functional.tanh: "tanh",
    torch.relu: "relu",
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
}


def package_and_name(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


def run_activation(x: Tensor, name: str) -> Tensor:
    y = torch.empty_like(x)
    _kiln.torch_activate(x if x.stride() == y.stride() else y.copy_(x), name, y)
    return y


def activate(x: Tensor, name: str) -> Tensor:
    """For a tensor that Kiln takes."""
    if not is_dynamo_compiling() and is_plain_call(x):
        return run_activation(x, name)
    return torch.ops.kiln.activation(x, name)


class Activation(Role, role="activation"):
    """Its detail is Kiln's name for the function."""

    @staticmethod
    def _detail_for(module: torch.nn.Module) -> str | None:
        return _ACTIVATION_CLASSES.get(package_and_name(type(module)))

    def _function(self) -> str:
        is_approximate = self.__dict__.get("approximate") == "tanh"
        return "gelu_tanh" if is_approximate else str(self._kiln_detail)

    def forward(self, input: Tensor) -> Tensor:
        if not kiln_takes(input):
            return super().forward(input)
        y = activate(input, self._function())
        is_in_place = self._kiln_detail == "silu" and getattr(self, "inplace", False)
        return input.copy_(y) if is_in_place else y


class RmsNorm(Role, role="rms_norm"):
    """Its detail is the name of the attribute with epsilon, and what is added to the weight."""

    @staticmethod
    def _detail_for(module: Any) -> tuple[str, float] | None:
        """transformers has a class for each model. What one computes is told by trying it."""
        package, name = package_and_name(type(module))
        if package not in ("torch", "transformers") or not name.endswith(
            ("RMSNorm", "T5LayerNorm")
        ):
            return None
        weight, own = module._parameters.get("weight"), vars(module)
        epsilon = next((key for key in ("variance_epsilon", "eps") if own.get(key)), None)
        if (
            epsilon is None
            or type(weight) is not torch.nn.Parameter
            or not weight.is_cpu
            or weight.dim() != 1
            or len(module._parameters) + len(module._buffers) + len(module._modules) != 1
            or len(inspect.signature(module.forward).parameters) != 1
        ):
            return None
        random = torch.Generator().manual_seed(0)
        size = len(weight)
        x = torch.randn(1, 3, size, generator=random, device="cpu", dtype=torch.float32)
        # Epsilon decides the smallest row, and the offset shows up any centring.
        x = (x + 1) * torch.tensor([[own[epsilon] ** 0.5], [1], [1000]], device="cpu").float()
        trial = object.__new__(type(module))
        weight = torch.randn(size, generator=random, device="cpu", dtype=torch.float32)
        vars(trial).update(own, _parameters={"weight": weight})
        y = trial.forward(x)
        for offset in (0.0, 1.0):
            ours = _kiln.torch_rms_norm(x, weight, own[epsilon], offset)
            if y.dtype is ours.dtype and torch.allclose(y, ours, rtol=1e-5, atol=1e-7):
                return epsilon, offset
        return None

    def forward(self, *args: Tensor, **named: Tensor) -> Tensor:
        (x,) = *args, *named.values()  # The classes have several names for it.
        epsilon, offset = self._kiln_detail
        weight = self._parameters.get("weight")  # Module.__getattr__ is slow.
        weight = self.weight if weight is None else weight
        is_plain = not is_dynamo_compiling() and is_plain_call(x, weight)
        is_taken = x.dim() <= MOST_AXES if is_plain else kiln_takes(x) and kiln_takes(weight)
        # In narrower types the classes round at different places.
        if not is_taken or x.dtype is not torch.float32 or weight.dtype is not torch.float32:
            return super().forward(x)
        normalise = _kiln.torch_rms_norm if is_plain else torch.ops.kiln.rms_norm
        return normalise(x.contiguous(), weight.contiguous(), self.__dict__[epsilon], offset)
