"""Rotary position embedding as two native calls, where transformers takes sixteen operations."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _kiln
from ._native import is_dynamo_compiling, is_plain_call


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    new_q, new_k = torch.empty_like(q), torch.empty_like(k)
    is_done = _kiln.torch_rotate(q, cos, sin, new_q) and _kiln.torch_rotate(k, cos, sin, new_k)
    return (new_q, new_k) if is_done else None


@functools.cache
def _rotates_halves(function: Any, depth: int) -> bool:
    """Each model has its own function, and some pair the elements otherwise. Only one that gives
    Kiln's very bits is replaced."""
    random = torch.Generator().manual_seed(0)
    shapes = ((2, 4, 3, depth), (2, 2, 3, depth), (2, 3, depth), (2, 3, depth))
    trial = [torch.randn(shape, generator=random, dtype=torch.float32) for shape in shapes]
    ours = _rotate(*trial)
    try:
        theirs = function(*trial)
    except (RuntimeError, ValueError, IndexError):  # It takes other shapes.
        return False
    is_pair = ours is not None and type(theirs) is tuple and len(theirs) == 2
    return is_pair and all(map(torch.equal, ours or (), theirs))


def apply_rotary(function: Any, *args: Any, **options: Any) -> Any:
    """Gives what `function`, a model's apply_rotary_pos_emb, would."""
    if is_dynamo_compiling() or options or len(args) != 4 or not is_plain_call(*args):
        return function(*args, **options)
    is_known = args[0].dim() == 4 and _rotates_halves(function, args[0].shape[3])
    return (is_known and _rotate(*args)) or function(*args)
