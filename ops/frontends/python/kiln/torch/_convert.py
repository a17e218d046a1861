"""Converts a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _kiln
from .._arguments import complaint, flag, weight_type
from . import _counting, _memory, _transformers
from ._classes import Role, assume
from ._elementwise import Activation, RmsNorm
from ._embedding import Embedding
from ._fusion import fuse
from ._linear import Linear
from ._multihead import turn_off_fused_encoders
from ._packing import Packer
from ._report import Report
from ._selection import Choice, choose, has_own_attention


def convert(
    model: nn.Module,
    weights: str = "f32",
    *,
    head: str | None = None,
    fast_math: bool = False,
    example: object = None,
) -> Report:
    """Moves the linear layers, convolutions, attention and experts of `model` to Kiln, in place.

    `weights` is a type that kiln.pack takes for floats. Convolutions are always f32, and a layer
    whose K is not whole blocks keeps its own float type. Each original weight is freed once it is
    packed, unless something else holds it, as an optimizer does. Then writes to it still reach the
    layer. The layers run on PyTorch's threads. If a layer fails, those before it stay converted and
    the model still works. No other thread may use the model meanwhile.

    `head` is the type for output heads, and for the embeddings that are tied to them. By default it
    is `weights` if that has 8 bits or more, and otherwise an 8-bit type: GPT-2, for one, suffers
    even from 6 bits.

    `fast_math` allows faster methods with other last bits: folding batch normalisation into the
    convolution before it, and Winograd's convolution.

    `example` is an input: a tensor, a tuple of arguments or a mapping of named ones. With it, the
    report counts the multiplications in one run, and does not judge them by the weights' sizes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(complaint("model", model, "a torch.nn.Module"))
    weights = _type_for_floats("weights", weights)
    head = _kiln.head_type_for(weights) if head is None else _type_for_floats("head", head)
    fast_math = flag("fast_math", fast_math)
    if not (example is None or isinstance(example, torch.Tensor | tuple | Mapping)):
        raise TypeError(complaint("example", example, "a tensor, a tuple, a mapping or None"))
    report = Report()
    choices = _choose_all(model, report)
    try:
        Packer(model, weights, head, fast_math).convert(choices, report)
    finally:
        _take_the_rest(model, report)
    report.unpacked_bytes = sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p))
    _note_shares(model, example, report)
    _memory.trim_heap()
    return report


def _type_for_floats(name: str, value: str) -> str:
    if (kind := weight_type(name, value)) == "int8":
        raise ValueError(complaint(name, value, 'a type that holds floats, such as "q8_0"'))
    return kind


def _choose_all(model: nn.Module, report: Report) -> dict[str, tuple[nn.Module, Choice]]:
    choices: dict[str, tuple[nn.Module, Choice]] = {}
    read_by_parent = set()
    for name, module in model.named_modules():
        choice = "its parent reads its weight" if module in read_by_parent else choose(module)
        if isinstance(choice, Choice):
            choices[name] = module, choice
        elif choice is not None:
            report.left_alone[name] = choice
            if isinstance(module, nn.MultiheadAttention):
                read_by_parent.add(module.out_proj)
    matrices = {
        id(module.weight)
        for module, choice in choices.values()
        if choice.role is Linear and not choice.matrices["weight"]
    }
    for name, (module, choice) in list(choices.items()):
        if choice.role is Embedding and id(module.weight) not in matrices:
            report.left_alone[name] = "an embedding multiplies nothing"
            del choices[name]
    return choices


def _take_the_rest(model: nn.Module, report: Report) -> None:
    """Everything that has no matrix."""
    names = {module: name for name, module in model.named_modules()}
    owners = {m: owner for owner in names if _transformers.is_model(owner) for m in owner.modules()}
    for module, name in names.items():
        turn_off_fused_encoders(module)
        if _transformers.uses_interface(module) and not _transformers.replaced_attention(module):
            if reason := _transformers.reason_to_leave_attention(module, owners.get(module)):
                report.left_alone[name] = reason
            else:
                _transformers.set_attention(module, on_kiln=True)
                report.also_taken[name] = "attention"
                report.left_alone.pop(name, None)
        if isinstance(module, Role) or "forward" in vars(module):
            continue
        if activation := Activation._detail_for(module):
            assume(module, Activation, activation)
            report.also_taken[name] = "activation"
        elif norm := RmsNorm._detail_for(module):
            assume(module, RmsNorm, norm)
            report.also_taken[name] = "RMS normalisation"
        elif owners.get(module) is module and _transformers.TiedByPattern._is_needed_by(module):
            assume(module, _transformers.TiedByPattern)
    for module, name in names.items():
        for target, what in fuse(module).items():
            if target in names:
                (report.also_taken if target is module else report.fused)[names[target]] = what
        is_taken = name in report.also_taken or _transformers.uses_interface(module)
        if not is_taken and has_own_attention(module):
            report.left_alone[name] = "it computes attention with code of its own"


def _note_shares(model: nn.Module, example: Any, report: Report) -> None:
    if example is None:
        ours, rest = _counting.estimate(model)
    elif isinstance(example, Mapping):
        ours, rest = _counting.count(model, (), dict(example))
    else:
        ours, rest = _counting.count(
            model, example if isinstance(example, tuple) else (example,), {}
        )
    total = ours + sum(rest.values())
    report.is_counted = example is not None
    report.share = ours / total if total else 0.0
    report.rest = {name: count / total for name, count in rest.items() if count}
    for name in report.rest:
        report.left_alone.setdefault(name, "its forward calls PyTorch's products itself")
