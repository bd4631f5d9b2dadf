"""All that turns a plain model into an optimized one, and its form in a saved file."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from bf16lab.core.recipe import Recipe
from bf16lab.transforms.eager.plan import Plan
from bf16lab.transforms.modules.boundary import OutputForm

#: The version of what `Setup.record` gives.
VERSION = 1


@dataclass(frozen=True)
class Setup:
    """A plan, and what the example showed of the model. The example itself is no part of it."""

    plan: Plan
    #: The dtype that the model arrived in, and the form of its outputs then.
    native: torch.dtype
    forms: dict[str, OutputForm]
    notes: tuple[str, ...] = ()
    #: The modules that stay eager around their children, with the reason.
    split: dict[str, str] = field(default_factory=dict)
    #: Whether calling it twice is not the same as calling it once, and the modules that keep state.
    has_effects: bool = False
    stateful: tuple[str, ...] = ()
    needs_grad: bool = False
    #: Whether no call has yet exercised it enough for the check of the plan's budget.
    in_doubt: bool = False

    def record(self) -> dict[str, Any]:
        """As built-in values and dtypes, so that a saved model names none of this package's classes."""
        plan = self.plan
        return vars(self) | {
            "version": VERSION,
            "plan": {
                "recipe": asdict(plan.recipe),
                "kept": sorted(plan.kept),
                "scripted": plan.scripted,
                "budget": plan.budget,
                "device": plan.device,
            },
            "forms": {name: tuple(form) for name, form in self.forms.items()},
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Setup":
        """The reverse of `record`."""
        fields = dict(record)
        if fields.pop("version") > VERSION:
            raise ValueError("This model was saved by a newer bf16lab. Upgrade bf16lab to load it.")
        plan = fields["plan"] | {"recipe": Recipe(**fields["plan"]["recipe"])}
        fields["plan"] = Plan(**plan | {"kept": frozenset(plan["kept"])})
        fields["forms"] = {name: OutputForm(*form) for name, form in fields["forms"].items()}
        return cls(**fields)
