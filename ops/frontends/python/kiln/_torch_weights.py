"""What keeps a write to a converted layer's weight from being lost."""

import itertools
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
    def _unpack(self) -> torch.Tensor: ...


class _ReadOnlyArray(np.ndarray[Any, Any]):
    """A weight's values, which name the cause where NumPy would say only "read-only"."""

    def _check_writable(self) -> None:
        if not self.flags.writeable:  # Its copies have this class too.
            refuse_write()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        super().__setitem__(key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        for target in inputs[:1] if method == "at" else options.get("out", ()):
            if isinstance(target, _ReadOnlyArray):
                target._check_writable()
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
        return tensor

    def _unpacked(self) -> torch.Tensor:
        if isinstance(self._source, torch.Tensor):
            return self._source
        return self._source._unpack().to(self.dtype)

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
        array = self._unpacked().numpy(force=force).view(_ReadOnlyArray)
        array.flags.writeable = False
        return array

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


_epochs = itertools.count()


def write_stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Differs from the previous stamp of this tensor if it may have been written since.

    A tensor's version misses writes through `.data` and NumPy, and inference tensors have none.
    But PyTorch clears a storage's copy-on-write mark whenever it hands out the memory for writing.
    With no clone left alive that copies nothing, so the mark serves as a dirty bit.
    """
    notes = vars(tensor.untyped_storage())
    if "_kiln_epoch" not in notes or (
        notes["_kiln_marked"] and not torch._C._is_cow_tensor(tensor)
    ):
        notes["_kiln_epoch"] = next(_epochs)
        try:
            tensor.detach()._lazy_clone()
            notes["_kiln_marked"] = True
        except RuntimeError:  # Mapped, shared or NumPy's memory, which leaves only the version.
            notes["_kiln_marked"] = False
    return notes["_kiln_epoch"], 0 if tensor.is_inference() else tensor._version
