"""What a torch.nn.MultiheadAttention becomes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._attention import attend
from ._holder import Composite

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _additive(name: str, mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} is {mask.dtype}, but must be boolean or floating-point.")
    return mask


def _check_shape(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if not any(len(shape) == mask.dim() and shape == mask.shape for shape in shapes):
        wanted = " or ".join(str([*shape]) for shape in shapes)
        raise RuntimeError(f"{name} has the shape {[*mask.shape]}, but must have {wanted}.")


class MultiheadAttention(Composite, role="multihead_attention"):
    @staticmethod
    def _matrices_of(module: Any) -> dict[str, bool] | None:
        if getattr(type(module), "forward", None) is not torch.nn.MultiheadAttention.forward:
            return None
        return dict.fromkeys(
            ("in_proj_weight",) if module._qkv_same_embed_dim else _SEPARATE, False
        )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        parts: dict[str, Any] = self._kiln_parts
        bias, width, inputs = self.in_proj_bias, self.embed_dim, (query, key, value)
        if "in_proj_weight" not in parts:
            biases = [None] * 3 if bias is None else bias.chunk(3)
            return [parts[_SEPARATE[i]]._call(inputs[i], biases[i]) for i in range(3)]
        joint = parts["in_proj_weight"]
        if query is key and key is value:
            return list(joint._call(query, bias).chunk(3, dim=-1))
        return [joint._call_columns(inputs[i], bias, i * width, (i + 1) * width) for i in range(3)]

    def _mask(self, q: Tensor, k: Tensor, by_key: Any, by_query: Any) -> Tensor | None:
        """One that is added to the scores."""
        (batch, queries, _), keys, mask = q.shape, k.shape[1], None
        if by_query is not None:
            each = (batch * self.num_heads, queries, keys)
            _check_shape("attn_mask", by_query, (queries, keys), each)
            mask = _additive("attn_mask", by_query, q.dtype)
            mask = mask.unflatten(0, (batch, self.num_heads)) if mask.dim() == 3 else mask
        if by_key is not None:
            _check_shape("key_padding_mask", by_key, (batch, keys))
            padding = _additive("key_padding_mask", by_key, q.dtype)[:, None, None]
            mask = padding if mask is None else mask + padding
        return mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
            raise RuntimeError("query, key and value must all have two axes, or all three.")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, which is missing.")
        is_batched = query.dim() == 3
        q, k, v = self._project(query, key, value)
        if not is_batched:
            q, k, v = q[None], k[None], v[None]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        mask = self._mask(q, k, key_padding_mask, attn_mask)

        added = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            added.append((k.new_zeros(1, 1, self.embed_dim),) * 2)
        for added_key, added_value in added:
            k = torch.cat([k, added_key.to(k.dtype).expand(len(k), 1, -1)], dim=1)
            v = torch.cat([v, added_value.to(v.dtype).expand(len(v), 1, -1)], dim=1)
            mask = None if mask is None else functional.pad(mask, (0, 1))

        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        drops = self.training and self.dropout > 0
        y = None if drops else attend(q, k, v, mask, None)
        weights = None
        if need_weights or y is None:  # Kiln never holds all the weights.
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1).to(q.dtype)
            weights = functional.dropout(weights, self.dropout, self.training)
            y = (weights @ v).transpose(1, 2) if y is None else y
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]

        y = y.flatten(2)
        if not is_batched:
            y = y[0]
        elif not self.batch_first:
            y = y.transpose(0, 1).contiguous()
        return self.out_proj(y), weights if need_weights else None


def turn_off_fused_encoders(module: Any) -> None:
    """PyTorch's encoders have a path of their own, which would unpack the weights in each call."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False
