"""Precision and layout for a module tree that runs op by op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.modes import Autocast
from bf16lab.transforms.eager.converted_weights import THIS_THREAD, Conversion, converted_on_use
from bf16lab.transforms.eager.layout import channels_last_format
from bf16lab.transforms.eager.padding import blank_padding
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.modules.casting import Forward, in_fp32, with_cast_inputs
from bf16lab.transforms.modules.copying import copy_module_tree, fp32_copy
from bf16lab.transforms.modules.inspection import own_tensors, python_modules
from bf16lab.transforms.modules.installing import current_forward, install

_CONVS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def convert(source: nn.Module, plan: Plan, native: torch.dtype = torch.float32) -> nn.Module:
    """A copy of `source`, with the same exact weights, that computes as planned under `plan.autocast`."""
    model = copy_module_tree(source)
    if plan.low is not None or plan.channels_last:
        blank_padding(model)
    precast = plan.low is not None and plan.recipe.casting == "precast"
    # Only a graph can make sure that the layout changes no result, so its eager fallback stays native.
    relaid = plan.channels_last and not plan.captured
    operands = operand_ids(model, plan, precast, relaid)
    lowered = set(map(id, _fully_cast(model, plan)))
    for module in python_modules(model).values():
        for tensor in own_tensors(module).values():
            dtype = plan.low if id(tensor) in lowered else None
            if dtype is None and tensor.dtype == native == torch.float64:
                dtype = torch.float32
            plain = type(tensor) in (Tensor, nn.Parameter) and _torch.is_dense(tensor)
            if plain and (dtype is not None or id(tensor) in operands):
                converted_on_use(tensor, Conversion(precast, relaid, dtype))
    _set_precision(model, plan, _reading_fp32)
    return model


def convert_for_compiler(source: nn.Module, plan: Plan) -> nn.Module:
    """As `convert`, with plain tensors that are converted for good."""
    model = fp32_copy(source)
    blank_padding(model)
    for tensor in _fully_cast(model, plan):
        tensor.data = tensor.data.to(plan.low)
    for module in model.modules():
        if plan.channels_last and isinstance(module, _CONVS):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(memory_format=channels_last_format(weight))
    _set_precision(model, plan, lambda forward: forward)
    return model


def _fully_cast(model: nn.Module, plan: Plan) -> list[Tensor]:
    """The weights and buffers that `casting="full"` converts."""
    modules = [module for path, module in python_modules(model).items() if path not in plan.kept]
    tensors = [tensor for module in modules for tensor in own_tensors(module).values()] if plan.full else []
    return [tensor for tensor in tensors if tensor.dtype in (torch.float32, torch.float64)]


def _set_precision(model: nn.Module, plan: Plan, around_kept: Callable[[Forward], Forward]) -> None:
    if plan.low is None:
        return
    for path, module in python_modules(model).items():
        forward = current_forward(module)
        if path in plan.kept:
            install(module, "forward", in_fp32(around_kept(forward), plan.low, plan.device.type))
        elif plan.full and own_tensors(module) and (plan.autocast or plan.captured):
            install(module, "forward", with_cast_inputs(forward, torch.float32, plan.low))


def _reading_fp32(forward: Forward) -> Forward:
    """A kept module reads FP32 also from a weight that it shares with a module that is not kept."""

    def kept(*args: Any, **kwargs: Any) -> Any:
        before, THIS_THREAD.kept = THIS_THREAD.kept, True
        try:
            return forward(*args, **kwargs)
        finally:
            THIS_THREAD.kept = before

    return kept


def operand_ids(model: nn.Module, plan: Plan, precast: bool, relaid: bool) -> set[int]:
    """The weights that matmuls and convs are likely to read, with their biases."""
    chosen: set[int] = set()
    for module in model.modules():
        weights = [w for w in module.parameters(recurse=False) if w.dtype in (torch.float32, torch.float64)]
        rank = max((weight.ndim for weight in weights), default=0)
        # Wrapped weights also turn off the attention fast path, which mishandles autocast.
        attention = plan.low is not None and isinstance(module, nn.MultiheadAttention)
        wanted = attention or (precast and rank >= 2) or (relaid and rank >= 4)
        if wanted and not isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            chosen.update(map(id, weights))
    return chosen


def with_full_inputs(forward: Forward, plan: Plan) -> Forward:
    """`forward` with its inputs converted as a fully cast model needs them."""
    if plan.low is None or plan.autocast is not None:
        return forward

    def lowered(*args: Any, **kwargs: Any) -> Any:
        mixed = plan.captured or any(
            tensor.dtype == torch.float32 for tensor in trees.named_tensors((args, kwargs)).values()
        )
        with Autocast(plan.device.type, plan.low if mixed else None):
            return forward(*args, **kwargs)

    return with_cast_inputs(lowered, torch.float32, plan.low)
