"""Carry the settings of a forward over to its backward, which the user starts later and elsewhere."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from bf16lab.core import _torch, openmp, trees
from bf16lab.transforms.eager.operators import OperatorMode

Setting = Callable[[], AbstractContextManager[Any]]


def cover_backward(output: Any, first_node: int, settings: list[Setting], mode: OperatorMode | None) -> None:
    """Hold `settings` from when a backward reaches this forward's nodes until that backward ends.

    Args:
        output: What the forward returned.
        first_node: `_torch.next_node_number()` from before the forward.
        settings: Each makes a context manager.
        mode: The forward's mode. Code that a checkpoint runs again gets it too.
    """
    if not torch.is_grad_enabled():
        return
    results = [part for part in trees.parts(output) if isinstance(part, Tensor)]
    # A write to a view replaces the view's node, but not that of its base.
    results += [base for base in map(_torch.view_base, results) if base is not None]
    nodes = {result.grad_fn for result in results if result.grad_fn is not None}
    again = mode if mode is not None and mode.recomputes else None
    covered: set[int] = set()
    followed: set[int] = set()

    def enter(_: object) -> None:
        if _torch.backward_number() not in covered:
            covered.add(_torch.backward_number())
            _hold_until_the_end(settings)
        if again is not None:
            again.__enter__()  # type: ignore[no-untyped-call]  # Autograd takes it off after each node.
        if torch.is_grad_enabled():  # This backward makes a graph, which needs the settings too.
            for node in _made_since(first_node, {_torch.running_node()}, followed):
                node.register_hook(cover_gradients)

    def cover_gradients(gradients: tuple[Tensor | None, ...], _: object) -> None:
        for gradient in gradients:
            if gradient is not None and gradient.grad_fn is not None:
                gradient.grad_fn.register_prehook(enter)

    # A backward may also start from inside, as from a feature that a hook took.
    everywhere = again is not None or openmp.is_restricted()
    for node in _made_since(first_node, nodes, set()) if everywhere else nodes:
        node.register_prehook(enter)


def _made_since(first_node: int, roots: set[Any], seen: set[int]) -> Iterator[Any]:
    """The nodes under `roots` from `first_node` on, whose numbers are not yet in `seen`."""
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node is None or not node.next_functions:
            continue
        number = _torch.node_number(node)
        if number >= first_node and number not in seen:
            seen.add(number)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


#: What each running backward holds, by its number.
_HELD: dict[int, ExitStack] = {}


def _hold_until_the_end(settings: list[Setting]) -> None:
    number = _torch.backward_number()
    if number not in _HELD:
        _HELD[number] = ExitStack()

        def release() -> None:
            finalizer()

        # A backward that raises drops its callbacks without calling them.
        finalizer = weakref.finalize(release, lambda: _HELD.pop(number).close())
        _torch.after_backward(release)
    for setting in settings:
        _HELD[number].enter_context(setting())
