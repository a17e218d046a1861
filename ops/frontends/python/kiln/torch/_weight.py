"""Keeps a layer's packed weight equal to what its parameter would be, whatever is done to that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, float64

from ._holder import Holder
from ._native import FLOATS
from ._originals import Original
from ._read_only import refuse_write, source_of


@dataclasses.dataclass
class Weight:
    """All that a layer is made from."""

    role: Any
    packed: Any
    shape: torch.Size
    dtype: torch.dtype
    settings: dict[str, Any]  # The values of the role's _SETTINGS.


class _CastWeight(NamedTuple):
    """The weight as calls in another type need it: under autocast, or in float64."""

    dtype: torch.dtype
    origin: object  # The packed weight that it was made from.
    weight: Any


class WeightKeeper(Holder):
    # The attributes that say how the weight is packed and run. JSON can hold their values.
    _SETTINGS: ClassVar[tuple[str, ...]] = ()

    _weight_shape: torch.Size
    _weight_dtype: torch.dtype

    # The original weight, while something else can reach it, as an optimizer does. Once that has
    # been written, it is packed again.
    _original: Original | None = None
    _original_stamp: object = None
    # If several converted layers had the same weight, all of them.
    _twins: Sequence["WeightKeeper"] = ()
    _cast_weight: _CastWeight | None = None

    def _pack(self, weight: Tensor) -> Any:
        """Packs a weight that is stored as stock PyTorch's is. It changes nothing."""
        raise NotImplementedError

    def _packed_weight(self) -> Any:
        raise NotImplementedError

    def _set_packed_weight(self, packed: Any) -> None:
        raise NotImplementedError

    def _packing(self) -> object:
        """Layers for which this is equal can share a packed weight."""
        return self

    def _is_quantised(self) -> bool:
        return False

    def _stored_values(self) -> Tensor:
        """The packed weight's values in f32, in the shape that it had before conversion."""
        raise NotImplementedError

    def _as_weight(self) -> Weight:
        self._follow_original()
        role = next(kind for kind in type(self).__mro__ if "_kiln_role" in vars(kind))
        settings = {name: getattr(self, name) for name in self._SETTINGS}
        return Weight(role, self._packed_weight(), self._weight_shape, self._weight_dtype, settings)

    def _weight_as(self, dtype: torch.dtype | None) -> Any:
        """A tensor for float64, and otherwise a packed weight with values rounded to `dtype`."""
        self._follow_original()
        packed = self._packed_weight()
        if dtype is None or (
            dtype in FLOATS and (dtype is self._weight_dtype or self._is_quantised())
        ):
            return packed
        if dtype is float64 and self._original is not None and not self._is_quantised():
            return self._original.tensor.detach().to(dtype)
        cast = self._cast_weight
        if cast is None or cast.dtype is not dtype or cast.origin is not packed:
            with torch.inference_mode(False):
                values = self._unpack().to(dtype)
            cast = _CastWeight(dtype, packed, self._pack(values) if dtype in FLOATS else values)
            self._cast_weight = cast
        return cast.weight

    def _unpack(self) -> Tensor:
        """A copy of the weight, as it was stored before conversion."""
        self._follow_original()
        if self._original is not None and self._needs_original():
            return self._original.tensor.detach().to(float64, copy=True)
        return self._stored_values().to(self._weight_dtype).contiguous()

    def _assign(self, value: object) -> None:
        """Only tying the weight again is allowed, which changes nothing."""
        if not self._is_own_weight(value):
            refuse_write()

    def _is_own_weight(self, value: object) -> bool:
        is_original = self._original is not None and value is self._original.tensor
        return is_original or any(source_of(value) is layer for layer in self._twins or [self])

    def _needs_original(self) -> bool:
        """Only f64 holds an f64's values."""
        return self._weight_dtype is float64 and not self._is_quantised()

    def _hold_original(self, original: Original | None) -> None:
        """`original` has the values that are packed now, in this layer and its twins."""
        stamp = None if original is None else original.poll()[0]
        for layer in self._twins or [self]:
            layer.__dict__.update(_original=original, _original_stamp=stamp)

    def _follow_original(self) -> None:
        if (original := self._original) is None:
            return
        stamp, is_reachable = original.poll()
        if stamp is not self._original_stamp and stamp != self._original_stamp:
            try:
                self._prepare_store(original.tensor.detach(), original)()
            except ValueError as error:
                raise RuntimeError(f"A weight changed, and can't be packed: {error}") from None
        if not is_reachable and not self._needs_original():
            self._hold_original(None)

    def _prepare_store(self, weight: Tensor, original: Original | None) -> Callable[[], None]:
        """Packs it, or raises. The result makes it the weight of this layer and its twins."""
        layers = self._twins or [self]
        # An embedding's table may get another number of rows, as when a vocabulary grows.
        fixed = 1 if any(isinstance(layer, torch.nn.Embedding) for layer in layers) else 0
        if weight.shape[fixed:] != self._weight_shape[fixed:]:
            raise ValueError(f"its shape is {[*weight.shape]}, not {[*self._weight_shape]}.")
        _check_runnable(weight)
        values = weight.float() if weight.dtype is float64 else weight
        packers = {layer._packing(): layer for layer in layers}
        packed = {packing: layer._pack(values) for packing, layer in packers.items()}

        def store() -> None:
            for layer in layers:
                layer._set_packed_weight(packed[layer._packing()])
                layer._weight_dtype, layer._cast_weight = weight.dtype, None
                layer._weight_shape = weight.shape
            self._hold_original(original)

        return store

    def _cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        sample = fn(torch.empty(0, dtype=self._weight_dtype, device="cpu"))
        _check_runnable(sample)
        if (original := self._original) is not None and original.tensor.dtype is not sample.dtype:
            self._follow_original()
            with torch.inference_mode(original.tensor.is_inference()):
                original.tensor.data = original.tensor.detach().to(sample.dtype)
            if self._is_quantised() and self._original is not None:
                self._hold_original(original)
        self._follow_original()
        if sample.dtype is not self._weight_dtype:
            if self._is_quantised():  # Quantising again would only lose accuracy.
                self._weight_dtype, self._cast_weight = sample.dtype, None
            else:
                self._prepare_store(self._unpack().to(sample.dtype), None)()

    def _prepare_load(self, weight: torch.nn.Parameter, assign: bool) -> Callable[[], None]:
        _check_runnable(weight)
        values = weight.detach()
        # A layer's own state changes nothing. Quantising it again might.
        comparable = self._is_quantised() and values.dtype is self._weight_dtype
        if comparable and torch.equal(values, self._unpack()):
            return lambda: None
        original = self._original
        if original is None or assign:
            # Whoever assigned it still has its memory.
            assigned = Original.of(weight) if assign or values.dtype is float64 else None
            if assigned is not None and original is not None:
                assigned.is_tied = original.is_tied
            return self._prepare_store(values, assigned)
        store = self._prepare_store(values, original)

        def store_in_both() -> None:
            with torch.inference_mode(original.tensor.is_inference()):
                original.tensor.detach().copy_(values)
            store()

        return store_in_both

    def __getstate__(self) -> dict[str, Any]:
        self._follow_original()
        state = {**self.__dict__, "_cast_weight": None, "_original": None, "_original_stamp": None}
        # A copy keeps the ties to whatever is copied with it. A view of a parameter is not one.
        if (original := self._original) is not None and (
            original.is_tied or original.is_held_elsewhere() or self._needs_original()
        ):
            state["_original"] = (original.tensor, original.is_tied)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_original": None})
        if (saved := state.get("_original")) is not None:
            original = Original.of(saved[0])
            original.is_tied = saved[1]
            # Its twins may have no state yet.
            self.__dict__.update(_original=original, _original_stamp=original.poll()[0])


def _check_runnable(weight: Tensor) -> None:
    if not weight.is_cpu or (weight.dtype not in FLOATS and weight.dtype is not float64):
        raise RuntimeError(
            f"Kiln's layers hold floats on the CPU, not {weight.dtype} on {weight.device}."
        )
