"""Finds a model's output heads, and the weights that share their memory."""

import contextlib
from collections.abc import Collection

import torch

from .. import _kiln
from . import _memory


def head_weights(model: torch.nn.Module) -> set[int]:
    """The ids of the weights of output heads, and of the tables that may serve as heads."""
    modules = []
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            modules.append(module)
        if callable(get_head := getattr(module, "get_output_embeddings", None)):
            with contextlib.suppress(NotImplementedError, AttributeError):
                if isinstance(declared := get_head(), torch.nn.Module):
                    modules += declared.modules()
    ids = {id(module._parameters.get("weight")) for module in modules}
    named = model.named_parameters(remove_duplicate=False)
    ids |= {id(parameter) for name, parameter in named if _names_head(name)}
    for group in _memory.overlapping(_memory.tensors_of(model)):
        if not ids.isdisjoint(map(id, group)):
            ids.update(map(id, group))
    return ids


def _names_head(name: str) -> bool:
    return _kiln.is_output_head(name) or _kiln.is_token_table(name)


def shared_tensors(
    model: torch.nn.Module, packed: Collection[tuple[torch.nn.Module, str]]
) -> set[int]:
    """The ids of the tensors whose memory the model will still use once these have been packed."""
    shared = {
        id(tensor)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if (module, name) not in packed
    }
    for group in _memory.overlapping(_memory.tensors_of(model)):
        if len(group) > 1:
            shared.update(map(id, group))
    return shared
