"""Joins the native module to PyTorch: its threads, and its modes that change what a call does."""

import ctypes
import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _contexts, _kiln

FLOATS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
MOST_AXES = 7

# Every forward calls these. The first must come first, since Dynamo can't follow a native call.
is_dynamo_compiling = torch.compiler.is_dynamo_compiling
is_plain_call = _kiln.is_plain_call


@functools.cache
def _context_for(threads: int) -> _kiln.Context:
    """Runs on PyTorch's own OpenMP threads. A second pool would spin while that one works."""
    # Looking through PyTorch's library finds the OpenMP that it uses, if the process has several.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return _contexts.context(threads, ctypes.cast(entry, ctypes.c_void_p).value or 0)


def current_context() -> _kiln.Context:
    return _context_for(torch.get_num_threads())


_kiln.attach_torch(
    torch,
    _context_for,
    [
        torch._C._is_tracing,
        torch._C._len_torch_dispatch_stack,
        torch._C._len_torch_function_stack,
        torch._C._is_any_autocast_enabled,
    ],
)


def is_recorded() -> bool:
    """Whether a compiler, tracer or counter is watching, which can see only PyTorch's operators."""
    return bool(
        is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def has_tangent(*tensors: Tensor | None) -> bool:
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if tensor is not None
    )


def kiln_takes(tensor: object) -> bool:
    """Whether it is a tensor that Kiln's operations without packed weights compute on."""
    return (
        isinstance(tensor, Tensor)
        and tensor.is_cpu
        and tensor.dtype in FLOATS
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.dim() <= MOST_AXES
        and not has_tangent(tensor)
    )


def autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def capsule(tensor: Tensor | None) -> object:
    """Quicker to pass than the tensor, which must outlive it. DLPack exports only the memory, so
    tensors whose values are elsewhere are left for the native module to resolve."""
    if tensor is None or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_neg():
        return tensor
    return torch._C._to_dlpack(tensor)


def pack_matrix(w: Tensor, kind: str) -> _kiln.PackedWeights:
    return _kiln.pack(current_context(), capsule(w), kind, 32)
