"""Notice, in microseconds, that a module is no longer the one a graph was made from."""

from typing import Any

from torch import Tensor, nn

from bf16lab import _torch, trees
from bf16lab.transforms.observe import recomputes_weights
from bf16lab.transforms.twin import own_tensors, python_modules, state_of


class Watch:
    """Sees writes to weights, new attribute values, replaced layers, new hooks and edits to a config."""

    def __init__(self, root: nn.Module) -> None:
        live: dict[int, Any] = {}
        tensors: dict[int, Tensor] = {}
        hooks = []
        for module in python_modules(root).values():
            tensors.update((id(tensor), tensor) for tensor in own_tensors(module).values())
            live.update((id(table), table) for table in _torch.registries(module) if table)
            if module is not root:
                hooks += _torch.forward_hooks(module)
            if recomputes_weights(module):
                continue
            live[id(module)] = vars(module)
            for value in state_of(module).values():
                for part in trees.parts(value):
                    if isinstance(part, Tensor):
                        tensors[id(part)] = part
                    elif isinstance(part, (list, dict)):
                        live[id(part)] = part
                    elif hasattr(part, "__dict__") and not callable(part):
                        live[id(part)] = vars(part)
        self.live = [*live.values(), *(table for table in hooks if table)]
        self.copies = [container.copy() for container in self.live]
        self.unhooked = [table for table in hooks if not table]
        self.tensors = [tensor for tensor in tensors.values() if not tensor.is_inference()]
        self.writes = self._count_writes()

    def _count_writes(self) -> int:
        with _torch.plain_dispatch():
            return sum(map(_torch.version, self.tensors))

    def changed(self) -> bool:
        try:
            # Containers compare by identity first, so this touches a tensor only where one was replaced.
            return self.live != self.copies or any(self.unhooked) or self._count_writes() != self.writes
        except (RuntimeError, ValueError):
            return True
