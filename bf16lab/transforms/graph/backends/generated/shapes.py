"""Turn the symbolic sizes of a traced graph into the generator's, which follow from the inputs' shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from bf16lab.kernels.sizes import Size, derived, input_size, product

#: By the names of their classes in sympy and PyTorch.
_FUNCTIONS = {
    "FloorDiv": "floor_divide",
    "CleanDiv": "floor_divide",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "Max": "max",
    "Min": "min",
}


class UnsupportedError(Exception):
    """No kernel can do this node's work, so PyTorch will."""


class Shapes:
    def __init__(self, traced_inputs: Sequence[torch.Tensor]) -> None:
        self._known: dict[Any, Size] = {}
        for index, fake in enumerate(traced_inputs):
            sizes: Sequence[Any] = fake.shape
            for dim, size in enumerate(sizes):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_Integer:
                    self._known.setdefault(size.node.expr, input_size(index, dim))

    def size(self, traced: int | torch.SymInt) -> Size:
        """Raises `UnsupportedError` for a size that depends on values, as the size of `nonzero`'s result does."""
        return traced if isinstance(traced, int) else self._converted(traced.node.expr)

    def sizes(self, traced: Iterable[int | torch.SymInt]) -> tuple[Size, ...]:
        return tuple(map(self.size, traced))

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
                raise UnsupportedError
            self._known[expression] = size
        return self._known[expression]
