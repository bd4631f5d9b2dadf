"""The record of what was done to a model."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from bf16lab import hardware
from bf16lab.core.messages import listing, place
from bf16lab.core.modes import LOW_DTYPES
from bf16lab.core.recipe import Recipe


class Fired(NamedTuple):
    """One rewrite: the pass, and the module path where it applied."""

    name: str
    module: str


class Left(NamedTuple):
    """A module that was not rewritten, and why."""

    module: str
    reason: str


class Shortfall(str):
    """A reason in `left` that lies with the machine and not with the model. A study shows its `note`."""

    note: str

    def __new__(cls, reason: str, note: str = "") -> "Shortfall":
        made = super().__new__(cls, reason)
        made.note = note
        return made


@dataclass(repr=False)
class Optimization:
    """What an optimized model really runs. Every optimized model has one, as `.optimization`."""

    recipe: Recipe
    passes: list[Fired] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    #: Departures from the recipe, and anything else that changes how its results should be read.
    notes: list[str] = field(default_factory=list)
    #: Graphs built, and calls that a graph served.
    graphs: int = 0
    graph_calls: int = 0
    #: Calls that no graph could serve, by reason. They ran eagerly, in the recipe's precision.
    fallbacks: Counter[str] = field(default_factory=Counter)
    #: Under `fusion="graph"`: the FLOPs of all calls, and those of them that ran on fused kernels.
    flops: int = 0
    fused_flops: int = 0
    #: In training: steps that were skipped because a scaled FP16 gradient overflowed.
    skipped_steps: int = 0

    @classmethod
    def of(cls, recipe: Recipe, device: torch.device, notes: Iterable[str] = ()) -> "Optimization":
        report, precision = cls(recipe, notes=list(notes)), recipe.precision
        if precision in LOW_DTYPES and hardware.support(precision, device) != "native":
            report.note(
                f"{precision.upper()} is emulated on this device, so expect it to be slower than FP32."
            )
        return report

    @property
    def eager_calls(self) -> int:
        return self.fallbacks.total()

    @property
    def fused_share(self) -> float | None:
        """Of the FLOPs of all calls so far, the share that ran on fused kernels. Unknown under `torch.compile`."""
        if self.recipe.fusion == "compile":
            return None
        return self.fused_flops / self.flops if self.flops else 0.0

    @property
    def counts(self) -> Counter[str]:
        """How often each pass fired."""
        return Counter(fired.name for fired in self.passes)

    def count_graph_call(self, fused_flops: int, flops: int) -> None:
        self.graph_calls += 1
        self.fused_flops += fused_flops
        self.flops += flops

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __repr__(self) -> str:
        groups: dict[str, list[str]] = defaultdict(list)
        for name, module in self.passes:
            groups[name].append(place(module))
        for module, reason in self.left:
            groups[f"left, as {reason}"].append(place(module))
        lines = [f"{title} ({len(modules)}): {listing(modules)}" for title, modules in groups.items()]
        lines += [f"note: {note}" for note in self.notes]
        lines += [f"{count} eager calls, as {reason}" for reason, count in self.fallbacks.items()]
        return "\n  ".join([repr(self.recipe), *lines])
