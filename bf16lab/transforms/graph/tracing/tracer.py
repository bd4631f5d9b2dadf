"""Turn what a forward does to its tensors into a graph in which nothing is written in place.

Every mode here belongs to the calling thread. `torch.export` would set flags for the whole process, which a
server's other threads would see.
"""

import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from bf16lab.core import _torch
from bf16lab.core.modes import Autocast
from bf16lab.transforms.graph import nodes
from bf16lab.transforms.graph.errors import CaptureError
from bf16lab.transforms.graph.nodes import DROPOUTS, aten, info
from bf16lab.transforms.graph.tracing.recorder import Recorder
from bf16lab.transforms.graph.tracing.writes import without_write, written_into
from bf16lab.transforms.modules.origins import Origin, origin_of
from bf16lab.transforms.modules.randomness import is_random
from bf16lab.transforms.modules.sharing import lazy_copy

_READS_A_VALUE = (aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.equal)  # noqa: SLF001
_BY_STRIDES = (aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.set_, aten.resize_)
_IN_PLACE_DROPOUTS = (aten.dropout_, aten.feature_dropout_, aten.alpha_dropout_, aten.feature_alpha_dropout_)
_READS_THE_LAYOUT = (Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset, Tensor.dim_order)


@dataclass(eq=False)
class _Variable:
    """One tensor object of the model's code."""

    #: The fake tensor of the node that holds its values now.
    value: Tensor
    #: Why it may not be written to, if so.
    owner: str | None = None
    #: For a view: what it is a view of, the parent's value when it was taken, and how it was taken.
    parent: "_Variable | None" = None
    taken_from: Tensor | None = None
    step: tuple[Any, Any, dict[str, Any], int | None] | None = None


class Tracer(_torch.ThreadDispatchMode):
    """Inside, operators are recorded and not run. Any real tensor that they meet becomes a constant."""

    def __init__(self, recorder: Recorder, names: dict[int, str]) -> None:
        """`names` has the path of each parameter and buffer, by id."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder, self.names = recorder, names
        self.variables: dict[int, tuple[Tensor, _Variable]] = {}
        #: The first failure, which stands even if the model's own code catches it.
        self.failure: Exception | None = None
        self.writes = self.reads_layout = False

    @property
    def minds_layout(self) -> bool:
        """Whether the graph is right only for contiguous inputs. With others, a write may reach other tensors."""
        return self.reads_layout or self.writes

    def input(self, example: Tensor, index: int, free: Any) -> Tensor:
        fake = self.recorder.placeholder(example, free)
        info(self.recorder.node_of(fake)).input = index
        self.recorder.examples[self.recorder.node_of(fake)] = example
        return self._new(_Variable(fake, owner="its inputs"))

    def _new(self, variable: _Variable, tensor: Tensor | None = None) -> Tensor:
        tensor = variable.value if tensor is None else tensor
        self.variables[id(tensor)] = tensor, variable
        return tensor

    def _variable(self, tensor: Tensor) -> _Variable:
        if id(tensor) not in self.variables:
            if not _torch.is_dense(tensor):
                raise CaptureError(f"it reads a tensor that is not dense, or is a {type(tensor).__name__}")
            with _torch.without_dispatch_modes():
                weight = lazy_copy(tensor)
            fake = self.recorder.placeholder(weight)
            node = self.recorder.node_of(fake)
            record = info(node)
            record.weight, record.constant, record.name = weight, True, self.names.get(id(tensor))
            self.recorder.fixed.add(node)
            self._new(_Variable(fake, owner="its own tensors"), tensor)
        return self.variables[id(tensor)][1]

    def current(self, value: Any) -> Any:
        """The fake tensor that has a tensor's present values. Any other value stands for itself."""
        return self._refreshed(self._variable(value)) if isinstance(value, Tensor) else value

    def real(self, tensor: Tensor) -> Tensor:
        """A tensor's values, if they follow from the weights alone. Otherwise the tensor itself."""
        with _torch.without_dispatch_modes(), _torch.plain_functions():
            node = self.recorder.node_of(self.current(tensor))
            return nodes.evaluate(node, {}) if node in self.recorder.fixed else tensor

    def _refreshed(self, variable: _Variable) -> Tensor:
        """A view is taken again if its parent has been written since."""
        if (
            variable.parent is not None
            and (source := self._refreshed(variable.parent)) is not variable.taken_from
        ):
            variable.value, variable.taken_from = self._take(variable, source), source
        return variable.value

    def _take(self, variable: _Variable, source: Tensor) -> Tensor:
        assert variable.step is not None
        target, args, kwargs, index = variable.step
        target = aten.reshape.default if target is aten.view.default else target
        result = self.recorder.call(target, source, *args, **kwargs)
        return result if index is None else result[index]  # type: ignore[no-any-return]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            with _torch.plain_functions():
                return self._dispatch(func, args, kwargs)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        packet = func.overloadpacket
        if func.namespace == "prim" or packet.__name__.startswith("sym_"):
            return self.recorder.fakes.call(func, *args, **kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if torch.is_grad_enabled():
            raise CaptureError("it computes gradients")
        if packet in _BY_STRIDES:
            raise CaptureError("it reads memory by strides")
        if packet is aten.detach_ or (packet in (*DROPOUTS, *_IN_PLACE_DROPOUTS) and not args[2]):
            return args[0]
        if packet.__name__ == "_nested_tensor_from_mask_left_aligned":
            return False  # It only chooses nn.TransformerEncoder's fast path, which `blank_padding` stands in for.
        if packet is aten.lift_fresh:
            return self._new(_Variable(self.current(args[0])), self._alias(self.current(args[0])))
        values, named = map_aggregate((args, kwargs), self.current)
        if packet in _READS_A_VALUE:
            sources = [self.recorder.node_of(value) for value in values]
            if self.recorder.fixed.issuperset(sources):
                return func(*(nodes.evaluate(source, {}) for source in sources))
            if (packet is aten.equal or values[0].dtype == torch.bool) and _skipped_by_compilers():
                return self.recorder.assume(func, sources)
        if _torch.writes_arguments(func):
            return self._in_place(func, args[0], values, named)
        result = self.recorder.call(func, *values, **named)
        many = isinstance(result, (tuple, list))
        for index, part in enumerate(result if many else [result]):
            if isinstance(part, Tensor):
                self._new(
                    self._result(part, args, values, (func, values[1:], named, index if many else None))
                )
        return result

    def _alias(self, fake: Tensor) -> Tensor:
        return self.recorder.fakes.call(aten.alias.default, fake)  # type: ignore[no-any-return]

    def _result(self, fake: Tensor, args: Any, values: Any, step: Any) -> _Variable:
        storage = _torch.storage_identity(fake)
        if values and isinstance(values[0], Tensor) and _torch.storage_identity(values[0]) == storage:
            return _Variable(fake, parent=self._variable(args[0]), taken_from=values[0], step=step)
        others = [value for value in _flat(values) if _torch.storage_identity(value) == storage]
        if others:
            for tensor in _flat(args):
                self._root(self._variable(tensor)).owner = f"an argument of {step[0].overloadpacket.__name__}"
            return _Variable(fake, owner=f"the result of {step[0].overloadpacket.__name__}")
        return _Variable(fake)

    def _root(self, variable: _Variable) -> _Variable:
        return variable if variable.parent is None else self._root(variable.parent)

    def _in_place(self, func: Any, tensor: Tensor, values: Any, named: dict[str, Any]) -> Tensor:
        variable = self._variable(tensor)
        if owner := self._root(variable).owner:
            raise CaptureError(f"it writes to {owner}")
        if is_random(func):
            raise CaptureError("it draws random numbers in place")
        target, before = without_write(func), values[0]
        result = self.recorder.call(target, *values, **named)
        if torch.Tag.inplace_view in func.tags:
            # The object changes its shape, so the nodes that it stood for get one that keeps the old shape.
            self._replace_everywhere(tensor, self._alias(tensor))
            self.recorder.fakes.call(func, tensor, *values[1:], **named)
            view = _Variable(
                result, parent=variable, taken_from=variable.value, step=(target, values[1:], named, None)
            )
            return self._new(view, tensor)
        info(self.recorder.node_of(result)).keeps_dtype = True
        if result.dtype != before.dtype:
            result = self.recorder.call(aten.to.dtype, result, before.dtype)
        self.writes = True
        self._write(variable, result)
        return tensor

    def _replace_everywhere(self, old: Tensor, new: Tensor) -> None:
        if id(old) in self.recorder.nodes:
            node = self.recorder.node_of(old)
            info(node).traced, self.recorder.nodes[id(new)] = new, (new, node)
        for _, variable in self.variables.values():
            variable.value = new if variable.value is old else variable.value
            variable.taken_from = new if variable.taken_from is old else variable.taken_from

    def _write(self, variable: _Variable, value: Tensor) -> None:
        variable.value = value
        if variable.parent is not None and variable.step is not None:
            target, args, _, _ = variable.step
            take = partial(self._take, variable)
            whole = written_into(variable.parent.value, value, target, args, take, self.recorder.call)
            self._write(variable.parent, whole)
            variable.taken_from = whole


def _skipped_by_compilers() -> bool:
    """Whether the running code asks if it is being compiled, as code does that checks values only when it can."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    asking = next((f for f in frames if origin_of(f.f_globals.get("__name__")) is not Origin.RUNTIME), None)
    return asking is not None and any(
        name.endswith(("_compiling", "_exporting")) for name in asking.f_code.co_names
    )


def _flat(values: Any) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(values, found.append)
    return [value for value in found if isinstance(value, Tensor)]


class CallConditions(TorchFunctionMode):
    """Notes what a dispatch mode cannot see: the model's own autocast blocks, and questions about layout."""

    def __init__(self, tracer: Tracer, device_type: str) -> None:
        super().__init__()
        self.tracer, self.device_type = tracer, device_type

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tracer, enabled = self.tracer, torch.is_autocast_enabled(self.device_type)
        tracer.recorder.autocast_off = not enabled
        tracer.reads_layout = tracer.reads_layout or func in _READS_THE_LAYOUT
        try:
            if enabled and torch.get_autocast_dtype(self.device_type) != torch.float32:
                raise CaptureError("it uses its own autocast")
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                raise CaptureError("it assigns to a tensor's data")
            if func is Tensor.tolist and (values := tracer.real(args[0])) is not args[0]:
                with _torch.without_dispatch_modes():
                    return values.tolist()
            with Autocast(self.device_type, None):
                return func(*args, **(kwargs or {}))
        except (CaptureError, RuntimeError) as error:
            tracer.failure = tracer.failure or error
            raise
