"""All that this back end reads from a node besides its target and arguments."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from bf16lab.transforms.graph import nodes


def traced(node: Any) -> Any:
    """The fake tensor or symbolic number that stood for the node. None for some that a pass inserted."""
    fake = nodes.traced(node)
    if fake is None and nodes.calls(node, nodes.aten.stack) and not nodes.is_constant(node):
        fakes = [nodes.traced(part) for part in nodes.operands(node)[0]]
        return None if any(part is None for part in fakes) else torch.stack(fakes, *nodes.operands(node)[1:])
    return fake


def module_of(node: Node) -> str:
    return node.meta.get("module") or ""


def covered_modules(node: Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.meta.get("covers", ())))


def is_kept(node: Node) -> bool:
    return bool(node.meta.get("kept"))


def input_index(node: Node) -> int | None:
    return node.meta.get("input")


def weight_key(node: Node) -> Hashable | None:
    """What identifies a weight from one graph of a module to the next. None for any other node."""
    return (node.meta["name"] or object()) if "weight" in node.meta else None
