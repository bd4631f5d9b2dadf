"""Run a program: each stretch of kernels is one native call, with PyTorch's calls between two of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

from torch import Tensor

from bf16lab.core import _torch
from bf16lab.kernels.isa import INSTRUCTION_SETS
from bf16lab.kernels.launch import ARENA, Workspace
from bf16lab.kernels.library import Library
from bf16lab.transforms.graph.backends.generated.binding import Binding
from bf16lab.transforms.graph.backends.generated.program import Home, Program, Step, TorchStep, names_in

#: How many sets of input shapes keep their binding. Another takes some milliseconds to make.
_BINDINGS = 64
#: Called with each step, and a function that runs it.
Around = Callable[[Step, Callable[[], None]], object]


@dataclass(frozen=True)
class _Stage:
    """One PyTorch call, or the kernels from number `first` up to `end`."""

    steps: list[Step]
    first: int
    end: int
    #: The tensors that the kernels use, each with its number, and the values that no later stage needs.
    tensors: list[tuple[str, int]]
    freed: list[str]


class Runner:
    """A compiled program. Several threads may call it at once: each call borrows a workspace of its own."""

    def __init__(self, program: Program) -> None:
        self.program = program
        library = Library(program.kernels, INSTRUCTION_SETS[program.isa])
        outside = [name for name, buffer in program.buffers.items() if buffer.home is not Home.ARENA]
        self._numbers = {name: number for number, name in enumerate(outside, ARENA + 1)}
        self.bind = lru_cache(_BINDINGS)(partial(Binding, program, library, self._numbers))
        self._idle: list[Workspace] = []
        self._stages = self._plan(one_by_one=False)

    def __call__(self, *inputs: Tensor) -> list[Any]:
        return self._run(inputs, self._stages, None)

    def step_through(self, inputs: Sequence[Tensor], around: Around) -> list[Any]:
        """Run the same kernels on the same memory, but each in a native call of its own."""
        return self._run(inputs, self._single_steps, around)

    def run_steps(self, numbers: Sequence[int], binding: Binding, values: dict[str, Any]) -> None:
        """Run some steps of a program that has no arena, on `values`, to which their results are added."""
        stages = [replace(self._single_steps[number], freed=[]) for number in numbers]
        self._run_stages(stages, binding, values, None)

    def workspace(self) -> list[Tensor]:
        """The arenas and the scratch memory that are kept from call to call."""
        return [tensor for idle in list(self._idle) for tensor in (idle.arena, idle.scratch)]

    @cached_property
    def _single_steps(self) -> list[_Stage]:
        return self._plan(one_by_one=True)

    def _plan(self, one_by_one: bool) -> list[_Stage]:
        groups: list[list[Step]] = []
        for in_pytorch, neighbours in groupby(self.program.steps, lambda step: isinstance(step, TorchStep)):
            steps = list(neighbours)
            groups += [[step] for step in steps] if in_pytorch or one_by_one else [steps]
        stages, needed = [], {*names_in(self.program.outputs), *self.program.constants}
        end = len(self.program.kernels)
        for group in reversed(groups):
            used = dict.fromkeys(name for step in group for name in (*step.reads, *step.writes))
            homes = {name: buffer.home for name in used if (buffer := self.program.buffers.get(name))}
            tensors = [
                (name, self._numbers[name])
                for name, home in homes.items()
                if home in (Home.FRESH, Home.GIVEN)
            ]
            freed = [name for name in used if name not in needed and homes.get(name) is not Home.ARENA]
            first = end if isinstance(group[0], TorchStep) else end - len(group)
            stages.append(_Stage(group, first, end, tensors, freed))
            needed.update(used)
            end = first
        return stages[::-1]

    def _new_workspace(self) -> Workspace:
        workspace = Workspace(len(self._numbers) + 1)
        for name, constant in self.program.constants.items():
            if name in self._numbers:
                workspace.addresses[self._numbers[name]] = constant.data_ptr()
        return workspace

    def _run(self, inputs: Sequence[Tensor], stages: list[_Stage], around: Around | None) -> list[Any]:
        binding = self.bind(tuple([tensor.shape for tensor in inputs]))
        values: dict[str, Any] = {}
        for name, tensor in zip(self.program.inputs, inputs, strict=True):
            values[name] = layout.conform(tensor) if (layout := binding.layouts.get(name)) else tensor
        self._run_stages(stages, binding, values, around)
        return [binding.value_of(output, values) for output in self.program.outputs]

    def _run_stages(
        self, stages: list[_Stage], binding: Binding, values: dict[str, Any], around: Around | None
    ) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            workspace.reserve(binding.schedule)
            for stage in stages:
                if around is None:
                    _run_stage(stage, binding, workspace, values)
                else:
                    around(stage.steps[0], partial(_run_stage, stage, binding, workspace, values))
        finally:
            self._idle.append(workspace)


def _run_stage(stage: _Stage, binding: Binding, workspace: Workspace, values: dict[str, Any]) -> None:
    step = stage.steps[0]
    if isinstance(step, TorchStep):
        result = step.function(*binding.resolve(step.args, values), **binding.resolve(step.kwargs, values))
        values[step.result] = (
            layout.conform(result) if (layout := binding.layouts.get(step.result)) else result
        )
    else:
        for name, number in stage.tensors:
            if name not in values:
                values[name] = binding.layouts[name].allocate()
            workspace.addresses[number] = _torch.read_address(values[name])
        workspace.run(binding.schedule, stage.first, stage.end)
    for name in stage.freed:
        del values[name]
