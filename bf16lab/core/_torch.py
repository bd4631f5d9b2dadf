"""Every use of a private PyTorch name, apart from the oneDNN operators. tests/test_private_api.py covers each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

#: The attributes that every module has, as opposed to those its author gave it.
MODULE_INTERNALS = frozenset(vars(nn.Module()))

#: The shared library behind torch's Python module.
LIBRARY_PATH: str = torch._C.__file__

#: How often a tensor has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")


def registries(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold a module's own parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """A module's live tables of pre-hooks and hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's hooks and forward, without what its class may have put in `__call__`."""
    return nn.Module._call_impl(module, *args, **kwargs)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what `torch.compile(module)` returns. Any other module is its own."""
    inner = module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None
    return module if inner is None else uncompiled(inner)


def plain_dispatch() -> AbstractContextManager[None]:
    """Inside, tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


#: Inside, neither tensor subclasses nor function modes see any call.
plain_functions: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction

#: Inside, this thread's dispatch modes are off.
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes

#: What `fp32_precision` in `torch.backends` reads and sets, by library and operator, ten times as quickly.
get_fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
set_fp32_precision: Callable[[str, str, str], object] = torch._C._set_fp32_precision_setter

#: `torch.set_grad_enabled`, without the object that that makes.
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled

#: Whether `torch.jit.trace` is recording. A torch without TorchScript never is.
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)

#: A copy of a tensor that shares its memory until either is written.
lazy_clone: Callable[[Tensor], Tensor] = torch._lazy_clone


def _read_address(tensor: Tensor) -> int:
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)  # type: ignore[attr-defined]


#: Where a dense tensor's values start. Unlike `data_ptr`, it leaves shared memory shared.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _read_address)


def storage_address(tensor: Tensor) -> int:
    """Where a dense tensor's storage starts."""
    return read_address(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor, of any class, has strided memory of its own."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return False
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (dispatches or wrapped or nn.parameter.is_lazy(tensor)) and torch._C._has_storage(tensor)


def global_forward_hooks() -> list[dict[int, Callable[..., Any]]]:
    """The live tables of the pre-hooks and hooks that run for every module."""
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def under_function_transform() -> bool:
    """Whether `vmap`, `grad`, `jvp` or forward-mode differentiation is at work on this call."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def under_derivative_transform() -> bool:
    """Whether `torch.func` is taking a derivative of this call."""
    if not torch._C._are_functorch_transforms_active():
        return False
    return any(level.key().name in ("Grad", "Jvp") for level in torch._C._functorch.get_interpreter_stack())


class ThreadDispatchMode(TorchDispatchMode):
    """A dispatch mode that sets no process-wide flag, and does not import torch.compile."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def whole_operators() -> AbstractContextManager[None]:
    """Inside, a dispatch mode sees `linear` or `layer_norm` itself, not the operators that it is made of."""
    return torch._C._AutoDispatchBelowAutograd()


class FakeTensors:
    """Tensors that have sizes and no values. Some of their sizes can be symbols."""

    def __init__(self) -> None:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self.shapes = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shapes, static_shapes=True, allow_fallback_kernels=False)
        self.symbolic = False

    def symbol(self, size: int) -> Any:
        """A size that may be any from 2 up. Branches on it go as they would for `size`."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        self.symbolic = True
        source = ConstantSource(f"size_{len(self.shapes.var_to_range)}")
        expression = self.shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self.shapes.create_symintnode(expression, hint=size, source=source)

    def call(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self.mode, torch._C._EnablePythonDispatcher() if self.symbolic else nullcontext():
            return operator(*args, **kwargs)

    def assumptions(self) -> list[Any]:
        """What was taken for granted of the sizes that depend on values, as SymPy expressions."""
        return [entry.expr for entries in self.shapes.deferred_runtime_asserts.values() for entry in entries]


def expression_of(value: Any) -> Any:
    """The SymPy expression of a symbolic number, as it was before anything was learnt of its symbols."""
    return value.node._expr


def interpret_expression(expression: Any, values: dict[Any, Any]) -> Any:
    """Compute a SymPy expression with Python's operators, from a value for each symbol."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, values, expression)


def storage_identity(tensor: Tensor) -> int:
    """A number that all views of one storage have in common, also fake ones."""
    return int(tensor.untyped_storage()._cdata)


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


class WideMatmuls(ThreadDispatchMode):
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


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def writes_arguments(target: Any) -> bool:
    return is_operator(target) and target._schema.is_mutable


def parameters_of(target: Any) -> dict[str, str]:
    """The name and type of each argument of an operator."""
    return {formal.name: str(formal.type) for formal in target._schema.arguments}


def written_parameters(target: Any) -> list[str]:
    """The names of the arguments that an operator writes to."""
    arguments = target._schema.arguments
    return [formal.name for formal in arguments if formal.alias_info and formal.alias_info.is_write]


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
    """A test of whether real tensors meet all that a trace assumed of its traced inputs' sizes."""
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


def outside_transforms() -> AbstractContextManager[None]:
    """Inside, operators make plain tensors, even under `torch.func`."""
    return torch._C._DisableFuncTorch()


def in_custom_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward ends. If that raises, the callback is dropped instead."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_number() -> int:
    """What tells the running backward from every other."""
    return torch._C._current_graph_task_id()


def function_modes() -> list[Any]:
    """This thread's `TorchFunctionMode` objects, without one that is handling a call."""
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def script_callables() -> list[Any]:
    """The classes of TorchScript's functions and methods, where this torch has them."""
    return [getattr(torch._C, name) for name in ("ScriptFunction", "ScriptMethod") if hasattr(torch._C, name)]


def running_node() -> Any:
    """The autograd node that this thread's backward is at."""
    return torch._C._current_autograd_node()


class NoHostSync(ThreadDispatchMode):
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
