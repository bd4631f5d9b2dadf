"""Run a module once in FP32, to learn what it returns, what it reads and what it changes."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bf16lab.core import _torch, trees
from bf16lab.core.messages import listing, place
from bf16lab.core.modes import true_fp32
from bf16lab.core.trees import Call
from bf16lab.transforms.modules.activity import Activity
from bf16lab.transforms.modules.authorship import Authorship
from bf16lab.transforms.modules.copying import fp32_copy
from bf16lab.transforms.modules.hooks import computes_a_weight
from bf16lab.transforms.modules.randomness import PrivateRandomness
from bf16lab.transforms.modules.reach import Code, Route
from bf16lab.transforms.modules.sharing import TensorSnapshot
from bf16lab.transforms.modules.snapshot import Change, Snapshot


@dataclass(frozen=True)
class Observation:
    #: The copy that ran, as it was before it ran.
    module: nn.Module
    output: Any
    #: Every function that ran.
    code: list[Code]
    writes_inputs: bool
    #: Where the call left something behind. Even a cache filled once may depend on the inputs.
    stateful: list[Route]
    #: Those of the containers that it wrote to which the original has too.
    shared_state: list[Any]
    #: The functions that it called which read or write something outside the model.
    outside: list[str]
    #: Whether it drew random numbers from torch, and whether it reseeded torch.
    draws: bool
    reseeds: bool
    #: Whether it takes gradients and leaves it to the caller to turn them on.
    needs_grad: bool

    @property
    def has_effects(self) -> bool:
        """Whether calling it twice is not the same as calling it once."""
        return bool(self.writes_inputs or self.stateful or self.outside)


def observe(
    model: nn.Module,
    call: Call,
    device: torch.device,
    *,
    root_hooks: bool = True,
    prepare: Callable[[Call], Call] = lambda inputs: inputs,
) -> Observation:
    """Run a copy of `model` on a copy of `call`, and undo what that did to anything that the copy shares.

    Without `root_hooks`, only its forward runs: not its own hooks, nor its class's `__call__`.
    `prepare` edits the copy of `call`.
    """
    try:
        return _observe(model, call, device, root_hooks, prepare, needs_grad=False)
    except RuntimeError as error:
        if "grad" not in str(error):
            raise
    return _observe(model, call, device, root_hooks, prepare, needs_grad=True)


def _observe(
    model: nn.Module,
    call: Call,
    device: torch.device,
    root_hooks: bool,
    prepare: Callable[[Call], Call],
    *,
    needs_grad: bool,
) -> Observation:
    with true_fp32(device), _torch.without_dispatch_modes():
        module = fp32_copy(model)
        for table in [] if root_hooks else _torch.forward_hooks(module):
            for key in [key for key, hook in table.items() if not computes_a_weight(hook)]:
                del table[key]
        args, kwargs = inputs = prepare(trees.clone(call))
        parts = list(trees.parts(inputs))
        values = TensorSnapshot(*(part for part in parts if isinstance(part, Tensor)))
        snapshot, operators = Snapshot(module), PrivateRandomness()
        activity, authorship = Activity(snapshot.add_code), Authorship()
        run = module if root_hooks else partial(_torch.call_with_hooks, module)
        try:
            with operators, torch.set_grad_enabled(needs_grad), activity:
                output = run(*args, **kwargs)
            changes = snapshot.changes()
            output = trees.clone(output) if changes else output  # It may be the state that is put back.
        finally:
            authorship.undo_own(snapshot.changes())
            for generator, state in activity.reseeded.items():
                generator.set_state(state)
        replaced = list(map(id, trees.parts(inputs))) != list(map(id, parts))
        return Observation(
            module=module,
            output=output,
            code=list(activity.code.values()),
            writes_inputs=replaced or values.changed(),
            stateful=[*(change.route for change in changes), *snapshot.iterators],
            shared_state=[change.target for change in changes if _is_shared_container(change)],
            outside=activity.outside + (["a torch.Generator"] if operators.given else []),
            draws=operators.drew,
            reseeds=bool(activity.reseeded),
            needs_grad=needs_grad,
        )


def _is_shared_container(change: Change) -> bool:
    is_namespace = isinstance(change.target, dict) and "__name__" in change.target
    return change.route.shared and isinstance(change.target, (dict, list, deque)) and not is_namespace


def why_not_a_graph(seen: Observation, path: str) -> str | None:
    """What the module at `path` does that no graph can, to complete "..., as"."""
    if seen.writes_inputs:
        return "it writes to its inputs"
    if seen.outside:
        return f"it calls {listing(seen.outside)}"
    if seen.stateful:
        names = [label if shared else place(f"{path}.{label}".strip(".")) for label, shared in seen.stateful]
        return f"{listing(names)} keeps state from call to call"
    return "it computes gradients" if seen.needs_grad else None


@contextmanager
def leaving_no_trace(model: nn.Module, seen: Observation) -> Iterator[None]:
    """Inside, `model` draws the random numbers that it drew when it was observed. What it changes is undone."""
    with ExitStack() as stack:
        if seen.stateful or seen.outside:
            snapshot = Snapshot(model, seen.code)
            snapshot.stand_in_for_iterators()
            authorship = Authorship()
            stack.callback(lambda: authorship.undo_own(snapshot.changes()))
        if seen.reseeds:
            stack.enter_context(torch.random.fork_rng([]))
        if seen.draws:
            stack.enter_context(PrivateRandomness())
        yield
