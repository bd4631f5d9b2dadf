"""A model, the inputs to run it on, and how to score it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn, optim

from bf16lab.core import trees
from bf16lab.core.messages import randomness, require_count
from bf16lab.hardware.limits import require_room
from bf16lab.workloads.batch import Batch, read_batches
from bf16lab.workloads.regrouping import regroup


@dataclass(repr=False, eq=False)
class Workload:
    """A model with an example call, and optionally more data and ways to score it: `Workload(model, args=(x,))`.

    Args:
        model: Any module. It is never changed.
        args: The example's positional inputs, or one tensor.
        kwargs: The example's keyword inputs.
        name: The name in tables and plots. By default, that of the model's class.
        target: The example's labels.
        batches: More data to score on: a list, a `DataLoader` or any other iterable, which is read once and kept.
            Each item is a `Batch`, a tensor, or a tuple or dict of the inputs and perhaps the labels.
        loss: `loss(output, target)`, for training.
        optimizer: Makes an optimizer from a list of parameters. By default, SGD.
        train_batches: The batches that `converge` learns from.
        initial_weights: A state dict that `converge` starts from, instead of the model's own.
        metric: `metric(output, target)`, such as accuracy. It is averaged over the samples that have labels.
        random_weights: Set it if the weights are stand-ins. Every error figure then says so.
        random_inputs: The same, for the inputs.
        notes: Sentences that every study of this workload shows.
    """

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    name: str = ""
    target: Any = None
    batches: Sequence[Any] = ()
    loss: Callable[[Any, Any], Tensor] | None = None
    optimizer: Callable[[Any], optim.Optimizer] = field(default_factory=lambda: partial(optim.SGD, lr=1e-3))
    train_batches: Sequence[Any] = ()
    initial_weights: dict[str, Tensor] | None = None
    metric: Callable[[Any, Any], float] | None = None
    random_weights: bool = False
    random_inputs: bool = False
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"A workload needs a torch.nn.Module, not {type(self.model).__name__}.")
        self.args, self.kwargs = trees.as_call(self.args, self.kwargs)
        self.name = self.name or type(self.model).__name__
        example, scored = Batch(self.args, self.kwargs, self.target), self.metric or self.loss
        for name in ("batches", "train_batches"):
            setattr(self, name, read_batches(name, getattr(self, name), example, self.model, bool(scored)))
        if not callable(self.optimizer):
            raise TypeError("optimizer must make one from parameters, as in lambda weights: AdamW(weights).")

    @classmethod
    def of(cls, model: nn.Module, batches: Sequence[Batch], **options: Any) -> "Workload":
        """Make a workload from batches, of which the first is the example.

        Args:
            model: Any module.
            batches: The first must be a `Batch`. The rest are scored too.
            **options: Passed to `Workload`.

        Returns:
            The workload.
        """
        first, *rest = batches
        if not isinstance(first, Batch):
            raise TypeError(
                f"The first batch must be a Batch, not a {type(first).__name__}: it shows how to read the rest."
            )
        return cls(model, first.args, first.kwargs, target=first.target, batches=rest, **options)

    @property
    def all_batches(self) -> list[Batch]:
        """The example, followed by `batches`."""
        return [Batch(self.args, self.kwargs, self.target), *self.batches]

    @property
    def batch_size(self) -> int:
        """The first dimension of the example's first tensor."""
        return Batch(self.args, self.kwargs).samples

    @property
    def samples(self) -> int:
        """How many samples the example and `batches` hold together."""
        return sum(batch.samples for batch in self.all_batches)

    def with_batch(self, size: int) -> "Workload":
        """Regroup the data into batches of another size.

        Args:
            size: The samples in a batch. Each tensor whose first dimension is the batch size counts as batched.

        Returns:
            A workload of the same model. Every sample is kept, so the last batch may be short.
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

        (first, *rest), repeated = regroup(self.all_batches, size)
        notes = list(self.notes)
        if repeated:
            notes.append(
                f"Fewer than {size} samples have the example's shape, so they repeat within a batch."
            )
        return replace(
            self,
            args=first.args,
            kwargs=first.kwargs,
            target=first.target,
            batches=rest,
            train_batches=self.train_batches and regroup(self.train_batches, size, drop_last=True)[0],
            notes=notes,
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
