"""The modules that kiln.torch.convert turns PyTorch's into."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64
from torch.autograd import forward_ad
from torch.utils.dlpack import to_dlpack

from . import _contexts, _kiln
from ._arguments import complaint
from ._torch_originals import Original
from ._torch_weights import ReadOnlyWeight, refuse_write

FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

_FX_TRACER = torch._C._TorchDispatchModeKey.PROXY
# Every forward calls these, and would notice looking them up.
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_get_num_threads = torch.get_num_threads
_is_tracing = torch._C._is_tracing
_get_dispatch_mode = torch._C._get_dispatch_mode
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


@functools.cache
def _context_for(threads: int) -> _kiln.Context:
    """Runs on PyTorch's own OpenMP threads. A second pool would spin while that one works."""
    # Looking through PyTorch's library finds the OpenMP that it uses, if the process has several.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return _contexts.context(threads, ctypes.cast(entry, ctypes.c_void_p).value or 0)


def current_context() -> _kiln.Context:
    return _context_for(_get_num_threads())


def _capsule(tensor: Tensor | None) -> object:
    """DLPack exports a tensor's memory, which need not hold its values."""
    if tensor is None or type(tensor) is ReadOnlyWeight or tensor.is_neg():
        return tensor  # The native module resolves these.
    return to_dlpack(tensor)


def pack_matrix(w: Tensor, kind: str) -> _kiln.PackedWeights:
    return _kiln.pack(current_context(), _capsule(w), kind, 32)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave this layer's part out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Layer") -> Tensor:
        return layer._compute(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError("Kiln's layers are for inference, and have no backward pass.")


class _CastWeight(NamedTuple):
    """The weight as calls in another type need it: under autocast, or in float64."""

    dtype: torch.dtype
    origin: object  # The packed weight that it was made from.
    weight: Any


class Layer(torch.nn.Module):
    """Has the attributes of the module that it was, but holds its weight in packed form."""

    _weight_shape: torch.Size
    _weight_dtype: torch.dtype
    bias: torch.nn.Parameter | None

    # The original weight, while something else can reach it: an embedding that it is tied to, or
    # an optimizer. Once that has been written, it is packed again.
    _original: Original | None = None
    _original_stamp: object = None
    # If several converted layers had the same weight, all of them.
    _twins: Sequence["Layer"] = ()
    _cast_weight: _CastWeight | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Make a layer with torch.nn, and then call kiln.torch.convert on it.")

    @classmethod
    def _become(cls, module: torch.nn.Module, **attributes: object) -> None:
        # The object stays the same, so its hooks and every reference to it go on working.
        weight = module._parameters.pop("weight")
        vars(module).update(attributes, _weight_shape=weight.shape, _weight_dtype=weight.dtype)
        module.__class__ = cls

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

    def _run(self, x: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(complaint("input", input, "a torch.Tensor"))
        if not input.is_cpu or not input.dtype.is_floating_point:
            raise TypeError(
                f"Kiln's layers take floats on the CPU, not {input.dtype} on {input.device}."
            )
        # A trace would hold only the allocation of the output, and so return garbage.
        if _is_tracing() or _get_dispatch_mode(_FX_TRACER) is not None:
            raise RuntimeError("Kiln's layers cannot be traced. Run the model eagerly.")
        if forward_ad._current_level >= 0 and any(
            forward_ad.unpack_dual(tensor).tangent is not None
            for tensor in (input, self.bias)
            if tensor is not None
        ):
            raise RuntimeError("Kiln's layers are for inference, and take no forward-mode tangent.")
        if input.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(input, self)
        return self._compute(input)

    def _compute(self, x: Tensor) -> Tensor:
        if _is_dynamo_compiling():  # It can follow neither native calls nor storages.
            return torch.compiler.disable(self._compute)(x)
        if self._original is not None:
            self._follow_original()
        try:
            bias = self._parameters["bias"]  # Module.__getattr__ is slow.
        except KeyError:  # Pruning makes it a plain attribute.
            bias = self.bias
        if self._weight_dtype is float64:  # Kiln has no such product.
            return self._run_stock(x, self._weight_as(float64), bias)
        if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x = x if x.dtype is float64 else x.to(dtype)
            return self._run(x, self._weight_as(dtype), None if bias is None else bias.to(dtype))
        return self._run(x, self._packed_weight(), bias)

    def _weight_as(self, dtype: torch.dtype) -> Any:
        """A tensor for float64, and otherwise a packed weight with values rounded to `dtype`."""
        packed = self._packed_weight()
        if dtype in FLOATS and (dtype is self._weight_dtype or self._is_quantised()):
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

    @property
    def weight(self) -> Tensor:
        return ReadOnlyWeight(self, self._weight_shape, dtype=self._weight_dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or name in self._parameters:  # It is there only during a load.
            super().__setattr__(name, value)
        elif self._original is None or value is not self._original.tensor:
            refuse_write()  # Only tying it again is allowed, which changes nothing.

    def _unpack(self) -> Tensor:
        """A copy of the weight, as it was stored before conversion."""
        if _is_dynamo_compiling():
            return torch.compiler.disable(self._unpack)()
        self._follow_original()
        if self._original is not None and self._needs_original():
            return self._original.tensor.detach().to(float64, copy=True)
        return self._stored_values().to(self._weight_dtype).contiguous()

    def _needs_original(self) -> bool:
        """Only f64 holds an f64's values."""
        return self._weight_dtype is float64 and not self._is_quantised()

    def _hold_original(self, original: Original | None) -> None:
        """`original` has the values that are packed now."""
        self._original_stamp = None if original is None else original.stamp()
        self._original = original

    def _follow_original(self) -> None:
        if (original := self._original) is None:
            return
        # Asked first, so that a write just before the last reference goes is still seen.
        is_reachable = original.is_reachable()
        if original.stamp() != self._original_stamp:
            try:
                self._store(original.tensor.detach(), original)
            except ValueError as error:
                raise RuntimeError(f"A weight changed, and can't be packed: {error}") from None
        if not is_reachable and not self._needs_original():
            for layer in self._twins or [self]:
                layer._hold_original(None)

    def _store(self, weight: Tensor, original: Original | None) -> None:
        """Makes it the weight of this layer and its twins, or raises and changes nothing."""
        if weight.shape != self._weight_shape:
            raise ValueError(f"its shape is {[*weight.shape]}, not {[*self._weight_shape]}.")
        _check_runnable(weight)
        values = weight.float() if weight.dtype is float64 else weight
        layers = self._twins or [self]
        packers = {layer._packing(): layer for layer in layers}
        packed = {packing: layer._pack(values) for packing, layer in packers.items()}
        for layer in layers:
            layer._set_packed_weight(packed[layer._packing()])
            layer._weight_dtype, layer._cast_weight = weight.dtype, None
            layer._hold_original(original)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module.to, float, bfloat16 and their like all come here."""
        sample = fn(torch.empty(0, dtype=self._weight_dtype))
        _check_runnable(sample)
        if (original := self._original) is not None and original.tensor.dtype is not sample.dtype:
            self._follow_original()
            with torch.inference_mode(original.tensor.is_inference()):
                original.tensor.data = original.tensor.detach().to(sample.dtype)
            if self._is_quantised() and self._original is not None:
                for layer in self._twins or [self]:
                    layer._hold_original(original)
        self._follow_original()
        if sample.dtype is not self._weight_dtype:
            if self._is_quantised():  # Quantising again would only lose accuracy.
                self._weight_dtype, self._cast_weight = sample.dtype, None
            else:
                self._store(self._unpack().to(sample.dtype), None)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._unpack()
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
        """PyTorch loads the bias and a stand-in for the weight. After a fault, neither changes."""
        bias = self._parameters.get("bias")
        bias_values = None if bias is None else bias.detach().clone()
        known_errors = len(error_msgs)
        stand_in = torch.empty(self._weight_shape, dtype=self._weight_dtype)
        self._parameters["weight"] = torch.nn.Parameter(stand_in, requires_grad=False)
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
            weight = self._parameters.pop("weight")
        if len(error_msgs) == known_errors and prefix + "weight" in state_dict:
            try:
                self._load(weight, local_metadata.get("assign_to_params_buffers", False))
            except (ValueError, RuntimeError) as error:
                error_msgs.append(f"{prefix}weight can't be packed: {error}")
        if len(error_msgs) > known_errors and bias is not None:
            self._parameters["bias"] = bias
            with torch.inference_mode(bias.is_inference()):
                bias.detach().copy_(bias_values)

    def _load(self, weight: torch.nn.Parameter, assign: bool) -> None:
        _check_runnable(weight)
        values = weight.detach()
        # A layer's own state changes nothing. Quantising it again might.
        comparable = self._is_quantised() and values.dtype is self._weight_dtype
        if comparable and torch.equal(values, self._unpack()):
            return
        original = self._original
        if original is None or assign:
            # Whoever assigned it still has its memory.
            assigned = Original.of(weight) if assign or values.dtype is float64 else None
            if assigned is not None and original is not None:
                assigned.is_tied = original.is_tied
            self._store(values, assigned)
            return
        self._store(values, original)
        with torch.inference_mode(original.tensor.is_inference()):
            original.tensor.detach().copy_(values)
        for layer in self._twins or [self]:
            layer._hold_original(original)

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
            self._hold_original(original)


def _check_runnable(weight: Tensor) -> None:
    if not weight.is_cpu or (weight.dtype not in FLOATS and weight.dtype is not float64):
        raise RuntimeError(
            f"Kiln's layers hold floats on the CPU, not {weight.dtype} on {weight.device}."
        )


class Linear(Layer):
    """What a torch.nn.Linear or a transformers Conv1D becomes. `packed` holds its weights, KxN."""

    __module__ = "kiln.torch"  # Saved models name the class, so they must not name this module.

    packed: _kiln.PackedWeights
    _stored_kxn: bool
    _asked_type: str | None = None  # What convert made it, once `packed` may have another type.

    @classmethod
    def _take_over(
        cls, module: torch.nn.Module, packed: _kiln.PackedWeights, stored_kxn: bool
    ) -> None:
        cls._become(module, packed=packed, _stored_kxn=stored_kxn)

    def _pack(self, weight: Tensor) -> _kiln.PackedWeights:
        kind = self._asked_type or self.packed.type
        if not self._is_quantised() and weight.dtype is not torch.float32:
            kind = FLOATS[weight.dtype]  # Which loses nothing, and is no larger.
        return pack_matrix(weight if self._stored_kxn else weight.T, kind)

    def _packed_weight(self) -> _kiln.PackedWeights:
        return self.packed

    def _set_packed_weight(self, packed: _kiln.PackedWeights) -> None:
        self._asked_type = self._asked_type or self.packed.type
        self.packed = packed

    def _packing(self) -> object:
        return self._stored_kxn, self._asked_type or self.packed.type

    def _is_quantised(self) -> bool:
        return self.packed.type not in FLOATS.values()

    def _stored_values(self) -> Tensor:
        w = torch.from_numpy(self.packed.unpack())
        return w if self._stored_kxn else w.T

    def _run(self, x: Tensor, packed: _kiln.PackedWeights, bias: Tensor | None) -> Tensor:
        if x.is_nested:
            return torch.nested.as_nested_tensor(
                [self._run(part, packed, bias) for part in x.unbind()], layout=x.layout
            )
        shape = [*x.shape]
        shape[-1:] = packed.shape[1:]
        y = x.new_empty(size=shape)
        steps = (None, _capsule(bias), None, 0, 0)
        context = _context_for(_get_num_threads())
        _kiln.matmul(context, _capsule(x), packed, steps, None, False, to_dlpack(y))
        return y

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.no_grad():
            return torch.nn.functional.linear(x, weight.T if self._stored_kxn else weight, bias)

    def extra_repr(self) -> str:
        return repr(self.packed)


def _is_channels_last(tensor: Tensor) -> bool:
    return bool(tensor.stride(1) == 1 and not tensor.is_contiguous())


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


class _Filter(NamedTuple):
    """A filter that is packed for one context, and for calls with a bias or without."""

    layer: _kiln.ConvLayer
    context: _kiln.Context
    has_bias: bool


def _pack_filter(conv: torch.nn.Module, weight: Tensor) -> _Filter:
    zeros = conv.padding_mode == "zeros"
    left, right, top, bottom = conv._reversed_padding_repeated_twice if zeros else [0] * 4
    geometry = _kiln.ConvGeometry(
        True,
        (*conv.stride, 1),
        (*conv.dilation, 1),
        (top, left, 0),
        (bottom, right, 0),
        conv.groups,
    )
    context, has_bias = current_context(), conv.bias is not None
    no_steps = (None, None, None, 0, 0)
    layer = _kiln.ConvLayer(context, _capsule(weight), geometry, no_steps, has_bias)
    return _Filter(layer, context, has_bias)


class Conv2d(Layer):
    """What a torch.nn.Conv2d becomes."""

    __module__ = "kiln.torch"

    _filter: _Filter
    _weight_is_channels_last: bool

    @classmethod
    def _take_over(cls, module: torch.nn.Module) -> int:
        """Returns the bytes of the packed filter."""
        weight = module.weight
        packed = _pack_filter(module, weight)
        cls._become(module, _filter=packed, _weight_is_channels_last=_is_channels_last(weight))
        return packed.layer.nbytes

    def _pack(self, weight: Tensor) -> _Filter:
        return _pack_filter(self, weight)

    def _packed_weight(self) -> _Filter:
        _, context, has_bias = self._filter
        lacks_bias = self._parameters.get("bias") is None and self.bias is None
        if context is not current_context() or has_bias == lacks_bias:
            self._filter = self._pack(self._stored_values())
        return self._filter

    def _set_packed_weight(self, packed: _Filter) -> None:
        self._filter = packed

    def _stored_values(self) -> Tensor:
        return torch.from_numpy(self._filter.layer.unpack())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        shape = [min(extent, 2) for extent in self._weight_shape]
        sample = torch.empty(shape, memory_format=_layout(self._weight_is_channels_last))
        self._weight_is_channels_last = _is_channels_last(fn(sample))
        return self

    def _padded(self, x: Tensor) -> Tensor:
        if self.padding_mode == "zeros":
            return x
        padding = self._reversed_padding_repeated_twice
        # Autocast would have it return f32.
        return torch.nn.functional.pad(x, padding, self.padding_mode).to(x.dtype)

    def _run(self, x: Tensor, packed: _Filter, bias: Tensor | None) -> Tensor:
        if x.ndim == 3:
            return self._run(x[None], packed, bias)[0]
        if self.padding_mode != "zeros":
            x = self._padded(x)
        # PyTorch's rule for the result's layout. Later code may depend on it, as Tensor.view does.
        layout = _layout(self._weight_is_channels_last or _is_channels_last(x))
        results = []

        def allocate(shape: list[int]) -> object:
            results.append(torch.empty(size=shape, dtype=x.dtype, memory_format=layout))
            return to_dlpack(results[0])

        packed.layer.run(_capsule(x), _capsule(bias), None, allocate)
        return results[0]

    def _run_stock(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.contiguous(memory_format=_layout(self._weight_is_channels_last))
        padding = self.padding if self.padding_mode == "zeros" else 0
        with torch.no_grad():
            return torch.nn.functional.conv2d(
                self._padded(x), weight, bias, self.stride, padding, self.dilation, self.groups
            )

    def extra_repr(self) -> str:
        return f"filter={tuple(self._weight_shape)}, stride={self.stride}, groups={self.groups}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        values = self._stored_values()
        if self._weight_dtype is not float64:
            values = values.to(self._weight_dtype)
        return {**state, "_filter": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._filter = self._pack(state["_filter"])
