"""The rules that turn a node into kernels and views. A node that has none runs in PyTorch.

A rule takes the builder and then the node's arguments, all by position and with defaults filled in. It returns
the node's value, or raises `UnsupportedError`. To add one, list it in the `RULES` of the file of its kind.
"""

from collections.abc import Callable
from typing import Any

from bf16lab.transforms.graph.backends.generated.rules import (
    layers,
    lookups,
    moves,
    pointwise,
    products,
    reductions,
)

#: By function, operator, or one overload of an operator.
RULES: dict[Any, Callable[..., Any]] = {
    target: rule
    for kind in (layers, lookups, moves, pointwise, products, reductions)
    for target, rule in kind.RULES.items()
}
