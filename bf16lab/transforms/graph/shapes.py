"""Turn the symbolic sizes of a traced graph into the generator's, which follow from the inputs' shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from bf16lab.kernels.sizes import Size, derived, input_size, product
from bf16lab.transforms.graph.nodes import info, traced

#: By the names of their classes in sympy and PyTorch.
_FUNCTIONS = {
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "Max": "max",
    "Min": "min",
}


class UnknownSizeError(Exception):
    """A size does not follow from the inputs' shapes, as that of `nonzero`'s result does not."""


class Shapes:
    def __init__(self, graph: Graph) -> None:
        self._known: dict[Any, Size] = {}
        for node in graph.find_nodes(op="placeholder"):
            if (index := info(node).input) is None:
                continue
            sizes: Sequence[Any] = traced(node).shape
            for dim, size in enumerate(sizes):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer:
                    self._known.setdefault(size.node.expr, input_size(index, dim))

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._converted(size.node.expr)

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def _converted(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            parts = [self._converted(argument) for argument in expression.args]
            if expression.is_Add:
                size = sum(parts[1:], parts[0])
            elif expression.is_Mul:
                size = product(parts)
            elif expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
                size = product([parts[0]] * parts[1])
            elif function := _FUNCTIONS.get(type(expression).__name__):
                size = derived(function, *parts)
            else:
                raise UnknownSizeError
            self._known[expression] = size
        return self._known[expression]
