"""All that this back end reads from a node besides its target and arguments."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Node

from bf16lab.transforms.graph import nodes


def traced(node: Any) -> Any:
    """The fake tensor or symbolic number that stood for the node. None for some that a pass inserted."""
    return nodes.traced(node)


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
