"""What keeps a write to a converted layer's weight from being lost."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "Packed weights cannot be changed in place or replaced. Do this before kiln.torch.convert, "
        "or use load_state_dict. weight.clone() gives an ordinary tensor."
    )


class _Packed(Protocol):
    def _values(self) -> torch.Tensor: ...


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if any(words in str(error) for words in ("read-only", "WRITEABLE", "is not acceptable")):
            refuse_write()
        raise


def _guarded(method: Any) -> Any:
    def call(self: "_ReadOnlyArray", *args: Any, **options: Any) -> Any:
        # Copies have this class too, and are writable.
        with contextlib.nullcontext() if self.flags.writeable else _naming_the_cause():
            return method(self, *args, **options)

    return call


class _ReadOnlyArray(np.ndarray[Any, Any]):
    """A weight's values, which name the cause where NumPy would say only "read-only"."""

    __setitem__ = _guarded(np.ndarray.__setitem__)
    __array_function__ = _guarded(np.ndarray.__array_function__)
    fill = _guarded(np.ndarray.fill)
    put = _guarded(np.ndarray.put)
    sort = _guarded(np.ndarray.sort)
    partition = _guarded(np.ndarray.partition)
    setflags = _guarded(np.ndarray.setflags)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for target in inputs[:1] if method == "at" else options.get("out", ()):
            if isinstance(target, _ReadOnlyArray) and not target.flags.writeable:
                refuse_write()
        inputs, options = tree_map_only(_ReadOnlyArray, np.asarray, (inputs, options))
        return getattr(ufunc, method)(*inputs, **options)


class ReadOnlyWeight(torch.Tensor):
    """Stands for a packed weight, or for a view of one. It has no memory that a write could reach.

    A whole weight is unpacked only when its values are read, so models that ask for its shape or
    type pay nothing.
    """

    _source: _Packed | torch.Tensor

    @staticmethod
    def __new__(cls, source: Any, shape: torch.Size, **layout: Any) -> "ReadOnlyWeight":
        tensor: ReadOnlyWeight = torch.Tensor._make_wrapper_subclass(cls, shape, **layout)
        tensor._source = source
        tensor._is_param = not isinstance(source, torch.Tensor)  # For Module.get_parameter.
        return tensor

    def _unpacked(self) -> torch.Tensor:
        if isinstance(self._source, torch.Tensor):
            return self._source
        return self._source._values().to(self.dtype)

    def _view(self, values: torch.Tensor | None) -> "ReadOnlyWeight":
        """Stands for `values`, or else for the same as this."""
        source, like = (self._source, self) if values is None else (values, values)
        # PyTorch wants a view to be an inference tensor if and only if its base is one.
        with torch.inference_mode(self.is_inference()):
            return ReadOnlyWeight(
                source,
                like.shape,
                dtype=like.dtype,
                strides=like.stride(),
                storage_offset=like.storage_offset(),
            )

    # Having this keeps TransformerEncoderLayer from handing the weights to a fused kernel.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Some modules hand a child's weight to this, and never call the child.
        if func is torch.nn.functional.linear and len(args) > 1:
            layer: Any = source_of(args[1])
            if getattr(layer, "_kiln_role", None) == "linear" and not layer._stored_kxn:
                return layer._call(args[0], args[2] if args[2:] else (kwargs or {}).get("bias"))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, formal in enumerate(func._schema.arguments):
            given = args[index] if index < len(args) else kwargs.get(formal.name)
            is_written = formal.alias_info is not None and formal.alias_info.is_write
            if is_written and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                refuse_write()
        if func.overloadpacket is torch.ops.aten.set_:  # It would make a writable alias.
            refuse_write()
        if func is torch.ops.aten.detach.default:
            return args[0]._view(None)
        unpacked: list[tuple[ReadOnlyWeight, torch.Tensor]] = []

        def unpack(weight: ReadOnlyWeight) -> torch.Tensor:
            unpacked.append((weight, weight._unpacked()))
            return unpacked[-1][1]

        def protect(result: torch.Tensor) -> torch.Tensor:
            for weight, values in unpacked:
                if torch._C._is_alias_of(result, values):
                    return weight._view(result)
            return result

        args, kwargs = tree_map_only(cls, unpack, (args, kwargs))
        return tree_map_only(torch.Tensor, protect, func(*args, **kwargs))

    # The rest reach a tensor's memory without going through the dispatcher.

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        refuse_write()

    data = property(lambda self: self.detach(), _refuse)
    apply_ = map_ = map2_ = untyped_storage = __dlpack__ = _refuse

    def numpy(self, *, force: bool = False) -> Any:
        array = self._unpacked().numpy(force=force)
        array.flags.writeable = False  # Before the view is made, which so can't undo it.
        return array.view(_ReadOnlyArray)

    def tolist(self) -> Any:
        return self._unpacked().tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self._unpacked().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unpacked().__reduce_ex__(protocol)

    def _values_for_kiln(self, for_writing: bool) -> torch.Tensor:
        """The native module calls this."""
        if for_writing:
            refuse_write()
        return self._unpacked()


def source_of(value: object) -> object:
    """The layer whose whole weight it stands for, if there is one."""
    return vars(value).get("_source") if isinstance(value, torch.Tensor) else None
