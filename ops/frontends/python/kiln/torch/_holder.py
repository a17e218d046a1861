"""Makes packed weights act as parameters do when a module is cast, saved, loaded or assigned to."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._classes import Role

if TYPE_CHECKING:
    from ._layer import Layer


class Holder(Role):
    """A module of which some parameters have been packed."""

    def _packed_layers(self) -> dict[str, "Layer"]:
        """For the name of each such parameter, the layer that has it."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        layer = self._packed_layers().get(name)
        if layer is None or name in self._parameters:  # It is there only during a load.
            super().__setattr__(name, value)
        else:
            layer._assign(value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module.to, float, bfloat16 and their like all come here."""
        for layer in self._packed_layers().values():
            layer._cast(fn)
        return super()._apply(fn, recurse)

    def _state_order(self) -> tuple[str, ...]:
        """The names of the parameters that came first before conversion, with every packed one."""
        return tuple(self._packed_layers())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        layers = self._packed_layers()
        for name in self._state_order():
            if name in layers:
                destination[prefix + name] = layers[name]._unpack()
            elif self._parameters.get(name) is not None:
                destination[prefix + name] = None  # Keeps its place.
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """PyTorch loads the biases and stand-ins for the weights. After a fault, none changes."""
        layers = self._packed_layers()
        biases = {
            name: (bias, bias.detach().clone())
            for name, bias in self._parameters.items()
            if bias is not None
        }
        known_errors = len(error_msgs)
        for name, layer in layers.items():
            stand_in = torch.empty(layer._weight_shape, dtype=layer._weight_dtype, device="cpu")
            self._parameters[name] = torch.nn.Parameter(stand_in, requires_grad=False)
        try:
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        finally:
            weights = {name: self._parameters.pop(name) for name in layers}
        assign = local_metadata.get("assign_to_params_buffers", False)
        stores = []
        for name, weight in weights.items():
            if len(error_msgs) == known_errors and prefix + name in state_dict:
                try:
                    stores.append(layers[name]._prepare_load(weight, assign))
                except (ValueError, RuntimeError) as error:
                    error_msgs.append(f"{prefix}{name} can't be packed: {error}")
        if len(error_msgs) == known_errors:
            for store in stores:
                store()
            return
        for name, (bias, values) in biases.items():
            self._parameters[name] = bias
            with torch.inference_mode(bias.is_inference()):
                bias.detach().copy_(values)


class Composite(Holder):
    """A module with its own forward, whose matrices are in layers that are not its children."""

    _kiln_attributes = ("_kiln_parts", "_kiln_order")

    _kiln_parts: dict[str, "Layer"]
    _kiln_order: tuple[str, ...]

    def _packed_layers(self) -> dict[str, "Layer"]:
        parts: dict[str, Layer] = vars(self).get("_kiln_parts", {})
        return parts

    def _state_order(self) -> tuple[str, ...]:
        return self._kiln_order

    def __getattr__(self, name: str) -> Any:
        parts = self.__dict__.get("_kiln_parts", {})
        return parts[name].weight if name in parts else super().__getattr__(name)
