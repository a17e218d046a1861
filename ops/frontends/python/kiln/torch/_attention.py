"""Attention on Kiln, and what takes the place of scaled_dot_product_attention."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _kiln
from ._native import autocast_type, has_tangent, is_dynamo_compiling, is_plain_call, kiln_takes


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool = False,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """[batch, queries, heads, depth], or None if Kiln does not take such tensors.

    The inputs are [batch, heads, tokens, depth]. As in PyTorch, `is_causal` gives the first query
    the position of the first key.
    """
    is_plain = not is_dynamo_compiling() and is_plain_call(q, k, v)
    if not is_plain:
        if not (kiln_takes(q) and kiln_takes(k) and kiln_takes(v)) or has_tangent(mask, sinks):
            return None
        if (cast := autocast_type()) is not None:
            q, k, v = q.to(cast), k.to(cast), v.to(cast)
    if q.dim() != 4 or k.dim() != 4 or v.dim() != 4:
        return None
    if is_causal:
        queries, keys = q.shape[2], k.shape[2]
        if keys < queries:
            return None
        if keys > queries:
            k, v = k[:, :, :queries], v[:, :, :queries]
            mask = None if mask is None else mask[..., :queries]
    if mask is not None and mask.dtype is not torch.bool:
        if not kiln_takes(mask):
            return None
        is_plain = is_plain and is_plain_call(mask)
    run = _kiln.torch_attention if is_plain else torch.ops.kiln.attention
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return run(q, k, v, mask, scale, is_causal, float(soft_cap or 0), sinks)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As PyTorch's, to which it leaves what Kiln does not take."""
    if (
        not dropout_p
        and query.dim() == key.dim() == value.dim() == 4
        and key.shape[:2] == value.shape[:2]
        and (query.shape[1] == key.shape[1] or options.get("enable_gqa"))
        and not (is_causal and attn_mask is not None)
    ):
        y = attend(query, key, value, attn_mask, options.get("scale"), is_causal)
        if y is not None:
            # PyTorch's result has its heads where the query has them, and `view` relies on that.
            y = y.transpose(1, 2)
            return y.contiguous() if query.stride(1) >= query.stride(2) else y
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )
