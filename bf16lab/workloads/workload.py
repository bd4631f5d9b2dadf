"""A model, the inputs to run it on, and how to score it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from bf16lab import trees
from bf16lab.hardware.limits import require_room
from bf16lab.messages import randomness, require_count


@dataclass(repr=False, eq=False)
class Batch:
    """The inputs of one call, `model(*args, **kwargs)`, and the labels if there are any."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    target: Any = None

    def __post_init__(self) -> None:
        self.args, self.kwargs = trees.as_call(self.args, self.kwargs)


@dataclass(repr=False, eq=False)
class Workload:
    """Any module, with an example call: `Workload(model, args=(x,))`."""

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    name: str = ""
    #: The example's labels.
    target: Any = None
    #: More inputs for checking. Each is a `Batch`, a tuple of arguments, a dict of keywords or a tensor.
    batches: Sequence[Any] = ()
    #: `loss(output, target)`, for training.
    loss: Callable[[Any, Any], Tensor] | None = None
    #: Makes an optimizer from a list of parameters.
    optimizer: Callable[[Any], optim.Optimizer] = field(default_factory=lambda: partial(optim.SGD, lr=1e-3))
    #: For `converge`: the batches to learn from, and a state dict to start from instead of the model's own.
    train_batches: Sequence[Any] = ()
    initial_weights: dict[str, Tensor] | None = None
    #: `metric(output, target)`, such as accuracy. It is averaged over the batches that have labels.
    metric: Callable[[Any, Any], float] | None = None
    #: Set these for stand-ins. Every error figure then says so.
    random_weights: bool = False
    random_inputs: bool = False
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"A workload needs a torch.nn.Module, not {type(self.model).__name__}.")
        self.args, self.kwargs = trees.as_call(self.args, self.kwargs)
        self.name = self.name or type(self.model).__name__
        self.batches = [_as_batch(batch) for batch in self.batches]
        self.train_batches = [_as_batch(batch) for batch in self.train_batches]
        if not callable(self.optimizer):
            raise TypeError("optimizer must make one from parameters, as in lambda weights: AdamW(weights).")

    @classmethod
    def of(cls, model: nn.Module, batches: Sequence[Batch], **options: Any) -> "Workload":
        """The first batch is the example, and the rest are for checking."""
        first, *rest = batches
        return cls(model, first.args, first.kwargs, target=first.target, batches=rest, **options)

    @property
    def all_batches(self) -> list[Batch]:
        return [Batch(self.args, self.kwargs, self.target), *self.batches]

    @property
    def batch_size(self) -> int:
        """The first dimension of the example's first tensor."""
        tensors = trees.named_tensors((self.args, self.kwargs)).values()
        return next((len(tensor) for tensor in tensors if tensor.ndim), 1)

    def with_batch(self, size: int) -> "Workload":
        """The same model on `size` samples a batch, from the example and then from other batches of its shape.

        Each tensor whose first dimension is the batch size counts as batched.
        """
        require_count("batch", size)
        before = self.batch_size
        if size == before:
            return self
        if not any(tensor.ndim for tensor in trees.named_tensors((self.args, self.kwargs)).values()):
            raise ValueError(
                f"{self.name} has no tensor among its inputs, so it has no batch size to change."
            )

        given = trees.named_tensors(self.all_batches[0]).values()
        require_room(size, sum(t.nbytes for t in given if t.shape[:1] == (before,)) / max(before, 1))

        def regrouped(batches: Sequence[Batch]) -> list[Batch]:
            flat = [trees.named_tensors(batch) for batch in batches]
            forms = [{name: tensor.shape for name, tensor in tensors.items()} for tensors in flat]
            alike = [tensors for tensors, form in zip(flat, forms, strict=True) if form == forms[0]]
            pools = {
                name: torch.cat([tensors[name] for tensors in alike])
                for name, shape in forms[0].items()
                if shape[:1] == (before,)
            }

            def batch(start: int) -> Batch:
                rows = torch.arange(start, start + size) % (before * len(alike))
                return trees.map_named(lambda name, t: pools[name][rows] if name in pools else t, batches[0])  # type: ignore[no-any-return]

            return [
                batch(index * size) for index in range(min(max(1, before * len(alike) // size), len(batches)))
            ]

        first, *rest = regrouped(self.all_batches)
        repeats = f"The workload has fewer than {size} samples, so they repeat within a batch."
        return replace(
            self,
            args=first.args,
            kwargs=first.kwargs,
            target=first.target,
            batches=rest,
            train_batches=self.train_batches and regrouped(self.train_batches),
            notes=[*self.notes, *[repeats] * (size > before * len(self.all_batches))],
        )

    @property
    def metric_name(self) -> str | None:
        return self.metric and getattr(self.metric, "__name__", "metric").replace("<lambda>", "metric")

    @property
    def inputs(self) -> str:
        """The example's shapes, in words."""
        tensors = trees.named_tensors({**dict(enumerate(self.args)), **self.kwargs}).items()
        shapes = [(name, "x".join(map(str, tensor.shape)) or "scalar") for name, tensor in tensors]
        return ", ".join(shape if name.isdigit() else f"{name} {shape}" for name, shape in shapes)

    def __repr__(self) -> str:
        mark = randomness(self.random_weights, self.random_inputs)
        return f"<Workload {self.name}: {self.inputs}{mark and ', '}{mark}>"


def _as_batch(value: Any) -> Batch:
    if isinstance(value, Batch):
        return value
    return Batch(kwargs=value) if hasattr(value, "keys") else Batch(value)
