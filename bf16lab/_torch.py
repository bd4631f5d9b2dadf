"""Every use of a private PyTorch name, apart from the oneDNN operators. tests/test_private_api.py covers each."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

#: The attributes that every module has, as opposed to those its author gave it.
MODULE_INTERNALS = frozenset(vars(nn.Module()))

#: How often a tensor has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")


def registries(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's own parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """A module's live tables of pre-hooks and hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile(module)` returns. Any other module is its own."""
    inner = module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None
    return module if inner is None else uncompiled(inner)


def plain_dispatch() -> AbstractContextManager[None]:
    """Inside, tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def become(weight: Tensor, value: Tensor) -> None:
    """Give a tensor another's data, also from another device, which `.data =` refuses. It stays the same object."""
    with plain_dispatch():
        torch._C._swap_tensor_impl(weight, value.detach().requires_grad_(weight.requires_grad))


def address(tensor: Tensor) -> int | None:
    """Where a tensor's storage starts. None if it has none."""
    with plain_dispatch():
        return (
            tensor.untyped_storage().data_ptr()
            if tensor.layout == torch.strided and not tensor.is_meta
            else None
        )


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor has dense memory of its own, unlike a sparse one or one under `vmap` or a tracer."""
    dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return (
        dense
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor shares this one's memory. The count also includes the storage's Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_watched(tensor: Tensor) -> bool:
    """Whether the user asked for this tensor's gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saving_is_hooked() -> bool:
    """Whether tensors saved for backward pass through hooks, as they do inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def next_node_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def scripted_attributes(module: Any) -> list[tuple[str, Any]]:
    """Every attribute of a TorchScript module and of those inside it, by path."""
    return torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]  # type: ignore[attr-defined,no-any-return]


def traceable_map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Map over nested tensors in a way that torch.compile follows without splitting its graph."""
    return tree_map_only(Tensor, function, value)


_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


class WideMatmuls(TorchDispatchMode):
    """Inside, 16-bit matmuls and convs widen their operands, multiply in FP32, and round the result.

    That is the arithmetic of native hardware, and up to 100 times quicker than PyTorch's emulation.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in _PRODUCTS:
            dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
            if dtypes in ({torch.bfloat16}, {torch.float16}):
                wide = func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
                return tree_map_only(Tensor, lambda result: result.to(*dtypes), wide)
        return func(*args, **(kwargs or {}))


class ForbiddenWrite(BaseException):
    """Not an `Exception`, so that a model's own handlers let it through."""


class NoWrites(TorchDispatchMode):
    """Inside, an operator that would write to a protected tensor raises instead."""

    def __init__(self, is_protected: Callable[[Tensor], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_protected = is_protected

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if writes_arguments(func):
            given = named_arguments(func, args, kwargs or {})
            written = [
                given[a.name] for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
            ]
            if any(isinstance(t, Tensor) and self.is_protected(t) for t in tree_leaves(written)):
                raise ForbiddenWrite
        return func(*args, **(kwargs or {}))


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def writes_arguments(target: Any) -> bool:
    return is_operator(target) and target._schema.is_mutable


def returns_alias(target: Any) -> bool:
    """Whether an operator's result may share memory with an argument."""
    return any(result.alias_info is not None for result in target._schema.returns)


def named_arguments(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with defaults filled in."""
    return {
        formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(target._schema.arguments)
    }


@cache
def has_autocast_rule(target: Any, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return is_operator(target) and torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key)


def size_guard(fakes: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test of whether real tensors meet all that a dynamic export assumed of its traced inputs' sizes."""
    sizes: list[Any] = [size for fake in fakes for size in fake.shape]
    symbols = [size for size in sizes if isinstance(size, torch.SymInt)]
    shapes = symbols[0].node.shape_env if symbols else None
    code = shapes.produce_guards_expression(symbols) if shapes else None

    def accepts(tensors: Sequence[Tensor]) -> bool:
        pairs = list(zip(sizes, (size for tensor in tensors for size in tensor.shape), strict=True))
        if any(isinstance(traced, int) and traced != real for traced, real in pairs):
            return False
        free = [real for traced, real in pairs if not isinstance(traced, int)]
        return not (shapes and code) or shapes.evaluate_guards_expression(code, free)

    return accepts


@contextmanager
def quick_quiet_tracing() -> Iterator[None]:
    """Trace without recording stack traces, and without logging failures that the caller reports itself."""
    from torch.fx import config

    settings = vars(config)  # Older releases ignore the setting.
    before = settings.get("do_not_emit_stack_traces", False), logging.root.manager.disable
    settings["do_not_emit_stack_traces"] = True
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        settings["do_not_emit_stack_traces"] = before[0]
        logging.disable(before[1])


def unlimited_recompiles() -> Any:
    """Inside, a forward is compiled however many variants of it were compiled before."""
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=8192)


@contextmanager
def compiling_frozen() -> Iterator[None]:
    """Compile with weights as constants."""
    import torch._inductor.config

    with torch._inductor.config.patch(freezing=True), unlimited_recompiles():
        yield


def generated_namespaces() -> list[dict[str, Any]]:
    """The globals of each module that Inductor has generated, which hold its kernels and frozen weights."""
    from torch._inductor.codecache import PyCodeCache

    return [vars(module) for module in PyCodeCache.modules]


def compiler_counts() -> tuple[int, int]:
    """How many graphs torch.compile has made in this process, and how often it met code that it cannot trace."""
    from torch._dynamo.utils import counters

    breaks = sum(counters["graph_break"].values()) + sum(counters["unimplemented"].values())
    return int(counters["stats"]["unique_graphs"]), breaks


class NoHostSync(TorchDispatchMode):
    """Inside, an operator that would make this thread wait for the GPU raises instead."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        waits = bool(reads_values)
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if not waits:
            result = func(*args, **(kwargs or {}))
            inputs = [t for t in tree_leaves(args) if isinstance(t, Tensor) and (t.ndim or not t.is_cpu)]
            outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
            # Some operators return their random seed on the CPU, beside the result.
            if len({tensor.is_cpu for tensor in inputs + outputs[:1]}) < 2:
                return result
        raise RuntimeError(f"{func} waits for the GPU")


def hooks_of_all_modules() -> list[Callable[..., Any]]:
    """Those of `register_module_forward_hook` and its kin, which run for every module."""
    home = nn.modules.module
    forward = [*home._global_forward_pre_hooks.values(), *home._global_forward_hooks.values()]
    return [*forward, *home._global_backward_pre_hooks.values(), *home._global_backward_hooks.values()]
