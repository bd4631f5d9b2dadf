"""A frozen copy of a TorchScript model in eval mode, which follows every change to the original."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from bf16lab import _torch, trees
from bf16lab.modes import Autocast
from bf16lab.transforms.casting import Forward
from bf16lab.transforms.layout import channels_last_format

_PRODUCTS = ("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::_convolution")
#: For each model, its fingerprint when it was frozen, and the copy if freezing worked.
_FROZEN: WeakKeyDictionary[nn.Module, tuple[object, Any]] = WeakKeyDictionary()


def forget() -> None:
    _FROZEN.clear()


def frozen_forward(model: nn.Module, plain: Forward, low: torch.dtype) -> Forward:
    """The frozen copy's forward where it gives the same answer, and otherwise `plain`."""
    attributes = dict(_torch.scripted_attributes(model))
    modes = [value for path, value in attributes.items() if path.rpartition(".")[2] == "training"]
    made_for, frozen = _FROZEN.get(model, (None, None))
    if not modes or any(modes) or any(_torch.forward_hooks(model)) or (made_for and frozen is None):
        return plain
    # Tables are read from the original, so that they need not be hashed on every call.
    tables = [
        f"{path}.weight".lstrip(".")
        for path, module in model.named_modules()
        if module.original_name in ("Embedding", "EmbeddingBag")
    ]
    mark = [
        value.data_ptr() if path in tables else [_fingerprint(part) for part in trees.parts(value)]
        for path, value in attributes.items()
        if not isinstance(value, torch.ScriptModule)
    ]
    if mark != made_for:
        frozen = _freeze(model, tables, low)
        _FROZEN[model] = mark, frozen
    return plain if frozen is None else partial(_with_gradients, frozen.forward, plain, model, low)


def _fingerprint(value: Any) -> object:
    """A tensor is hashed, since PyTorch does not count writes through `.data`."""
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, (bool, int, float, str)) else type(value)
    if value.layout != torch.strided or value.is_quantized or not value.is_cpu:
        return value.shape, _torch.version(value)
    raw: Any = trees.stored_bytes(value)[0].numpy()
    return value.shape, value.dtype, xxhash.xxh3_64_intdigest(raw)


def _freeze(model: nn.Module, tables: list[str], low: torch.dtype) -> Any:
    """None for a model that TorchScript cannot freeze, or that keeps state."""
    try:
        with Autocast("cpu", None), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            frozen = torch.jit.freeze(model, preserved_attrs=tables)
    except RuntimeError:
        return None
    kept = {
        path
        for path, value in _torch.scripted_attributes(frozen)
        if not isinstance(value, torch.ScriptModule)
    }
    if not kept <= set(tables):
        return None
    graph = frozen.graph
    aliases = graph.alias_db()
    views = [node for node in _nodes(graph) if node.kind() in ("aten::view", "aten::view_as")]
    writers = [node for node in _nodes(graph) if node.kind().endswith("_") and node.inputsSize()]
    # A reshape may copy, which only matters to a view that is written to.
    relaid = not any(
        writer.isAfter(view) and aliases.may_contain_alias(writer.inputsAt(0), view.output())
        for view in views
        for writer in writers
    )
    for node in list(_nodes(graph)):
        if node.kind() in _PRODUCTS:
            for index in (1, 2):
                _convert_operand(graph, node, index, low, relaid)
        elif relaid and node in views and node.inputsAt(1).type().kind() != "IntType":
            reshape = graph.create(node.kind().replace("view", "reshape"), list(node.inputs()))
            reshape.insertBefore(node)
            node.output().replaceAllUsesWith(reshape.output())
            node.destroy()
    return frozen


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _convert_operand(graph: Any, node: Any, index: int, low: torch.dtype, relaid: bool) -> None:
    weight = node.inputsAt(index).toIValue()
    if isinstance(weight, Tensor) and weight.dtype == torch.float32 and weight.is_cpu:
        layout = channels_last_format(weight) if relaid else torch.preserve_format
        with graph.insert_point_guard(node):
            node.replaceInput(index, graph.insertConstant(weight.detach().to(low, memory_format=layout)))


def _with_gradients(
    fast: Forward, plain: Forward, model: nn.Module, low: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    """Outside `no_grad`, a backward runs the original to get its gradients."""
    with torch.no_grad():
        output = fast(*args, **kwargs)
    tensors = (*model.parameters(), *trees.named_tensors((args, kwargs)).values())
    sources = [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []
    if not sources:
        return output

    def again(name: str) -> Tensor:
        with torch.enable_grad(), Autocast("cpu", low):
            return trees.named_tensors(plain(*args, **kwargs))[name]

    replayed: Any = _Replayed.apply

    def tie(name: str, tensor: Tensor) -> Any:
        return replayed(partial(again, name), [tensor], *sources) if tensor.is_floating_point() else tensor

    return trees.map_named(tie, output)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, output: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.again = again
        ctx.save_for_backward(*sources)
        return output[0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, sources = ctx.again(), ctx.saved_tensors
        if not output.requires_grad:
            return (None,) * (2 + len(sources))
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        return None, None, *torch.autograd.grad(output, sources, gradient, **options)
