"""What a back end makes of a graph: a list of steps over named values, which is plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate


@dataclass(frozen=True)
class Ref:
    """Among a step's arguments, it stands for the input, constant or step result of this name."""

    name: str


@dataclass(eq=False)
class Step:
    """One call of a program."""

    #: The name of its result.
    name: str
    #: A function, or the name of a tensor method.
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The path of the module whose work it does, and of any others whose work it has absorbed.
    module: str = ""
    covers: tuple[str, ...] = ()
    #: What a profile calls it, where that is more than its operator's name.
    title: str = ""
    #: The name of the graph node that it was made for.
    source: str = ""

    @property
    def reads(self) -> list[str]:
        """The names of the values among its arguments."""
        return _names_in((self.args, self.kwargs))

    def run(self, value_of: Callable[[str], Any]) -> Any:
        """Make the call, with `value_of(name)` in place of each `Ref`."""
        args, kwargs = resolved((self.args, self.kwargs), value_of)
        function = getattr(Tensor, self.function) if isinstance(self.function, str) else self.function
        return function(*args, **kwargs)


@dataclass
class Program:
    """Steps that run in order."""

    inputs: list[str] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    #: For a value, the names of the graph nodes whose result it is. The error by layer compares the two.
    stands_for: dict[str, list[str]] = field(default_factory=dict)


def resolved(arguments: Any, value_of: Callable[[str], Any]) -> Any:
    """Nested arguments with `value_of(name)` in place of each `Ref`."""
    return map_aggregate(arguments, lambda part: value_of(part.name) if isinstance(part, Ref) else part)


def _names_in(arguments: Any) -> list[str]:
    names: list[str] = []
    resolved(arguments, names.append)
    return list(dict.fromkeys(names))


def unused_constants(program: Program) -> set[str]:
    """The constants that no step and no output reads."""
    read = {name for step in program.steps for name in step.reads}
    return program.constants.keys() - read - set(_names_in(program.outputs))


def freed_after(program: Program) -> dict[Step, list[str]]:
    """For each step, the values that nothing reads once it has run."""
    last = {name: step for step in program.steps for name in step.reads}
    lasting = {*program.constants, *_names_in(program.outputs)}
    freed: dict[Step, list[str]] = {step: [] for step in program.steps}
    for name, step in last.items():
        if name not in lasting:
            freed[step].append(name)
    return freed


def step_through(
    program: Program, inputs: Sequence[Tensor], run: Callable[[Step, dict[str, Any]], Any]
) -> Any:
    """Run a program, with `run(step, values)` computing each step."""
    values = program.constants | dict(zip(program.inputs, inputs, strict=True))
    for step, freed in freed_after(program).items():
        values[step.name] = run(step, values)
        for name in freed:
            del values[name]
    return resolved(program.outputs, values.__getitem__)


def as_function(program: Program) -> Callable[..., Any]:
    """A Python function of the program's inputs that makes its calls, with no loop around them."""
    graph = Graph()
    nodes = {name: graph.placeholder(name) for name in program.inputs}
    nodes |= {name: graph.create_node("get_attr", name) for name in program.constants}
    for step in program.steps:
        args, kwargs = resolved((step.args, step.kwargs), nodes.__getitem__)
        kind = "call_method" if isinstance(step.function, str) else "call_function"
        nodes[step.name] = graph.create_node(kind, step.function, tuple(args), dict(kwargs))
    graph.output(resolved(program.outputs, nodes.__getitem__))
    holder = nn.Module()
    vars(holder).update(program.constants)
    module = GraphModule(holder, graph)
    # As plain attributes the constants are found without nn.Module's slow __getattr__.
    vars(module).update(program.constants)
    return module.forward
