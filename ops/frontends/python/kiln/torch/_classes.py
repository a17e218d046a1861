"""Converting a module changes its class, so that its hooks and every reference to it still work.

A *role* is the part of the new class that Kiln supplies. The module stays an instance of its
*stock* class, since models branch on that. Where the role derives from that class, as Conv2d does,
it is the new class. Otherwise a class is derived from both, under the stock class's name.
"""

import functools
import importlib
from typing import Any, ClassVar, NoReturn

import torch

ROLES: dict[str, type["Role"]] = {}


class Role(torch.nn.Module):
    # Files and pickles hold this, so it must never change.
    _kiln_role: ClassVar[str]
    # The class that the role stands in for.
    _kiln_replaces: ClassVar[type | None] = None
    # What else tells classes of one role apart. JSON can hold it, with lists for its tuples.
    _kiln_detail: ClassVar[Any] = None
    # The attributes that the role adds to a module.
    _kiln_attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, role: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if role is not None:
            cls._kiln_role = role
            ROLES[role] = cls

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("Kiln's layers cannot be compiled by TorchScript. Use torch.export.")

    @classmethod
    def _kiln_bases(cls, stock: type) -> tuple[type, ...]:
        return cls, stock

    @classmethod
    def _kiln_members(cls, stock: type, detail: Any) -> dict[str, Any]:
        return {}


def is_conv1d(kind: type) -> bool:
    """transformers' Conv1D is a linear layer whose weight is stored KxN."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


@functools.cache
def class_for(stock: Any, role: Any, detail: Any) -> Any:
    if issubclass(role, stock):
        return role

    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (stock, role._kiln_role, detail), self.__getstate__()

    members = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        # type(model)(config) builds a stock model, and slicing a Sequential a stock Sequential.
        "__new__": lambda cls, *args, **options: stock(*args, **options),
        "__reduce_ex__": reduce,
        "_kiln_stock": stock,
        "_kiln_detail": detail,
        **role._kiln_members(stock, detail),
    }
    return type(stock)(stock.__name__, role._kiln_bases(stock), members)


def _blank(stock: type, role: str, detail: Any) -> Any:
    """Pickles call this, since they cannot name a derived class."""
    kind: Any = ROLES[role]
    return object.__new__(class_for(stock, kind, detail))


_blank.__module__ = "kiln.torch"


def stock_class(module: torch.nn.Module) -> Any:
    if not isinstance(module, Role):
        return type(module)
    if (stock := getattr(type(module), "_kiln_stock", None)) is not None:
        return stock
    if module.__dict__.get("_stored_kxn"):  # Release 0.1.0 pickled its layers as bare roles.
        return importlib.import_module("transformers.pytorch_utils").Conv1D
    return module._kiln_replaces


def assume(module: torch.nn.Module, role: Any, detail: Any = None) -> None:
    module.__class__ = class_for(module.__class__, role, detail)


def resign(module: Role) -> None:
    """Gives it its stock class back. The caller must give it any weights that were packed."""
    stock = stock_class(module)
    for name in module._kiln_attributes:
        module.__dict__.pop(name, None)
    module.__class__ = stock


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does anything but run its class's forward."""
    own, everywhere = module.__dict__, torch.nn.modules.module
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
    )
