"""A frozen copy of a TorchScript model in eval mode, which follows every change to the original."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.modes import Autocast
from bf16lab.transforms.eager.layout import channels_last_format, suggests_channels_last
from bf16lab.transforms.eager.promotion import WRITE_NAMES
from bf16lab.transforms.eager.relayout import LAYOUT_BLIND_NAMES
from bf16lab.transforms.modules.casting import Forward

_PRODUCTS = ("aten::linear", "aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::_convolution")
_QUESTIONS = ("aten::size", "aten::dim", "aten::numel", "prim::dtype", "prim::device")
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
    relaid = _hide_channels_last(graph)
    for node in list(_nodes(graph)):
        if node.kind() in _PRODUCTS:
            for index in (1, 2):
                _convert_operand(graph, node, index, low, node.output().unique() in relaid)
        elif _operator(node) in WRITE_NAMES:
            _convert_sources(graph, node)
    return frozen


def _operator(node: Any) -> str:
    """A node's name, the same for an operator and its in-place form."""
    return str(node.kind()).removeprefix("aten::").removesuffix("_")


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")


def _hide_channels_last(graph: Any) -> set[int]:
    """Choose the values that may be channels-last, and make each contiguous if any of its users could tell.

    This is the rule of `relayout`, applied to a graph whose inputs are contiguous.
    """
    # The values that stock PyTorch would make contiguous.
    known = {value.unique() for value in graph.inputs() if _is_tensor(value)}
    # For those of them that may now be channels-last, the value that made their memory.
    owners: dict[int, Any] = {}
    blind_uses: set[tuple[int, Any]] = set()
    for node in _nodes(graph):
        if node.outputsSize() != 1:
            continue
        result = node.output()
        operands = [v for v in node.inputs() if _is_tensor(v) or "Tensor" in str(v.type())]
        if node.kind() == "prim::Constant" and isinstance(constant := result.toIValue(), Tensor):
            if _is_contiguous(constant):
                known.add(result.unique())
        elif node.kind() in _QUESTIONS or (
            _ignores_layout(node) and all(v.unique() in known for v in operands)
        ):
            known.add(result.unique())
            blind_uses.update((value.unique(), node) for value in operands)
            if node.kind().endswith("_"):
                if operands[0].unique() in owners:
                    owners[result.unique()] = owners[operands[0].unique()]
            elif _is_tensor(result):
                owners[result.unique()] = result
    values = [v for node in _nodes(graph) for v in node.outputs() if v.unique() in owners]
    seen = [v for v in values if any((v.unique(), use.user) not in blind_uses for use in v.uses())]
    for owner in {owners[v.unique()].unique(): owners[v.unique()] for v in seen}.values():
        with graph.insert_point_guard(owner.node()):
            layout = graph.insertConstant(0)  # torch.contiguous_format
        _follow_with(owner, graph.create("aten::contiguous", [owner, layout]))
    return set(owners)


def _follow_with(value: Any, node: Any) -> None:
    node.insertAfter(value.node())
    value.replaceAllUsesAfterNodeWith(node, node.output())


def _ignores_layout(node: Any) -> bool:
    if node.kind() == "prim::ListConstruct":
        return all(use.user.kind() == "aten::cat" for use in node.output().uses())
    return _operator(node) in LAYOUT_BLIND_NAMES or (node.kind() in _PRODUCTS and "conv" in node.kind())


def _is_contiguous(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.is_contiguous() and not suggests_channels_last(tensor)


def _convert_sources(graph: Any, node: Any) -> None:
    """Give the values that an operator such as `index_add_` writes the dtype of its target."""
    for index, argument in enumerate(torch.parse_schema(node.schema()).arguments):
        if argument.name in ("source", "src", "values", "end", "weight") and _is_tensor(node.inputsAt(index)):
            cast = graph.create("aten::type_as", [node.inputsAt(index), node.inputsAt(0)])
            cast.insertBefore(node)
            node.replaceInput(index, cast.output())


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
    inputs = trees.named_tensors((args, kwargs)).values()
    if _torch.under_function_transform() or not all(
        _is_contiguous(tensor) for tensor in inputs if tensor.ndim > 2
    ):
        return plain(*args, **kwargs)
    with torch.no_grad():
        output = fast(*args, **kwargs)
    tensors = (*model.parameters(), *inputs)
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
