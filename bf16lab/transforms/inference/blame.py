"""Find the modules that low precision hurts, by intervention, and the cheapest set to keep in FP32.

Error per layer does not name a culprit. So part of the model is lowered, the rest stays in FP32, and the final
output is scored. Only groups that do damage are divided further, so the cost follows the number of culprits.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from torch import nn

from bf16lab import hardware
from bf16lab.core import _torch
from bf16lab.core.errors import CancelledError
from bf16lab.core.recipe import Recipe
from bf16lab.transforms.eager.plan import keeps_everything, resolve_kept
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.source import ObservedModel
from bf16lab.transforms.modules.copying import copy_module_tree
from bf16lab.transforms.modules.inspection import python_modules
from bf16lab.transforms.modules.installing import install

#: A group with less than this share of the unexplained error holds no culprit. If all do, the error is diffuse.
LEAST_SHARE = 0.1
#: More than these are no longer a small set.
MOST_CULPRITS = 16

Group = tuple[str, ...]


@dataclass(frozen=True)
class Judge:
    """Scores a model against FP32."""

    score: Callable[[nn.Module], float]
    #: Raised to this power, the scores of separate modules add up: 2 for a distance, 1 for KL.
    power: float = 1.0
    #: A smoother score to search by, where `score` moves in steps.
    guide: Callable[[nn.Module], float] | None = None
    out_of_time: Callable[[], bool] = lambda: False

    def safely(self, make: Callable[[], nn.Module], *, guided: bool = False) -> float:
        """A model that raises, or gives NaN, is as bad as can be."""
        try:
            value = ((guided and self.guide) or self.score)(make())
        except CancelledError:
            raise
        except Exception:
            return math.inf
        return math.inf if math.isnan(value) else max(value, 0.0)


class Search:
    def __init__(self, source: ObservedModel, recipe: Recipe, judge: Judge) -> None:
        self.source, self.judge = source, judge
        native = hardware.support(recipe.precision, source.device) == "native"
        #: The search needs only the numbers, so it does not wait for emulated kernels.
        self.arithmetic: Callable[[], AbstractContextManager[Any]] = (
            nullcontext if native else _torch.WideMatmuls
        )
        self.low = apply_recipe(source, replace(recipe, fusion="none", keep_fp32=()), primed=False)
        self.modules = python_modules(self.low)
        #: The score with only that group lowered, for each group that was tried.
        self.damage: dict[Group, float] = {}
        self.frontier: list[tuple[float, int, Group]] = []
        self.order = count()

    def _lowering(self, group: Group) -> nn.Module:
        if group == ("",):
            return self.low
        model = copy_module_tree(self.source.model)
        for path in group:
            install(model.get_submodule(path), "forward", self.modules[path].forward)
        return model

    def weight(self, group: Group) -> float:
        """The group's damage, on the scale that adds up."""
        if group not in self.damage:
            with self.arithmetic():
                self.damage[group] = self.judge.safely(lambda: self._lowering(group), guided=True)
        return float(min(self.damage[group], 1e150) ** self.judge.power)

    def _push(self, group: Group) -> None:
        heapq.heappush(self.frontier, (-self.weight(group), next(self.order), group))

    def _children(self, path: str) -> Iterator[str]:
        """The modules that `path` calls, seen through lists and dicts of modules."""
        for name, child in self.modules[path].named_children():
            inner = f"{path}.{name}".lstrip(".")
            if inner in self.modules and name != "parametrizations":
                yield from self._children(inner) if type(child).forward is nn.Module.forward else [inner]

    @property
    def unexplained(self) -> float:
        return -sum(weight for weight, _, _ in self.frontier)

    def culprits(self) -> Iterator[str]:
        """Worst first, until what is left is diffuse or the time is up."""
        self._push(("",))
        while self.frontier and -self.frontier[0][0] > LEAST_SHARE * self.unexplained:
            if self.judge.out_of_time():
                return
            group = heapq.heappop(self.frontier)[2]
            if len(group) > 1:
                self._push(group[: len(group) // 2])
                self._push(group[len(group) // 2 :])
                continue
            children = tuple(self._children(group[0]))
            # Where its children do less than half of a module's damage, its own code does the rest.
            if children and self.weight(children) > self.weight(group) / 2:
                self._push(children)
            else:
                if children and not group[0]:
                    self._push(children)
                yield group[0]

    def rows(self, culprits: list[str]) -> list[dict[str, Any]]:
        """Each single module that was tried, with its score and its share of the whole model's."""
        whole = self.weight(("",))
        return [
            {
                "module": path,
                "error": error,
                "share": self.weight((path,)) / whole if whole else 0.0,
                "culprit": path in culprits,
            }
            for (path, *others), error in self.damage.items()
            if not others
        ]


@dataclass
class Repair:
    #: The modules to keep, if some set meets the budget.
    keep: list[str] | None = None
    #: Why none does: "diffuse", "own code" for the root's, or "time".
    obstacle: str = "diffuse"
    blame: list[dict[str, Any]] = field(default_factory=list)


def repair(
    source: ObservedModel,
    recipe: Recipe,
    judge: Judge,
    budget: float,
    cost: Callable[[str], float] | None = None,
) -> Repair:
    """A small `keep_fp32` that meets the budget, chosen by error removed per unit of `cost`."""
    cost = cost or (
        lambda path: 1 + sum(weight.numel() for weight in source.model.get_submodule(path).parameters())
    )
    search, result = Search(source, recipe, judge), Repair()
    culprits: list[str] = []
    scores: dict[frozenset[str], float] = {}

    def score(keep: list[str]) -> float:
        if frozenset(keep) not in scores:
            eager = replace(recipe, fusion="none", keep_fp32=keep)
            with search.arithmetic():
                scores[frozenset(keep)] = judge.safely(lambda: apply_recipe(source, eager, primed=False))
        return scores[frozenset(keep)]

    def cheapest() -> list[str] | None:
        if not culprits or score(culprits) > budget:
            return None
        keep = sorted(culprits, key=lambda path: search.weight((path,)) / cost(path), reverse=True)
        for path in keep[::-1]:
            rest = [other for other in keep if other != path]
            if rest and not judge.out_of_time() and score(rest) <= budget:
                keep = rest
        return None if keeps_everything(source.model, resolve_kept(source.model, keep)) else keep

    # The budget on the search's scale. Searching somewhat past it leaves a choice between culprits.
    whole = search.weight(("",))
    allowed = budget**judge.power if judge.guide is None else whole * budget / max(score([]), 1e-30)
    for path in search.culprits():
        if not path:
            result.obstacle = "own code"
            continue
        culprits.append(path)
        if search.unexplained <= allowed / 2 and (keep := cheapest()):
            result.keep = keep
        if result.keep or len(culprits) == MOST_CULPRITS:
            break
    result.keep = result.keep or cheapest()
    result.obstacle = "time" if judge.out_of_time() else result.obstacle
    result.blame = search.rows(culprits)
    return result
