"""What to do to a model, as a plain value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from bf16lab.core.messages import unknown

Precision = Literal["fp32", "bf16", "fp16", "tf32"]
Casting = Literal["precast", "autocast", "full"]
Layout = Literal["native", "channels_last"]
Fusion = Literal["none", "fold", "graph", "compile"]
Kernels = Literal["auto", "generated", "onednn"]
Update = Literal["master", "split", "plain"]

CHOICES: dict[str, tuple[str, ...]] = {
    "precision": get_args(Precision),
    "casting": get_args(Casting),
    "layout": get_args(Layout),
    "fusion": get_args(Fusion),
    "kernels": get_args(Kernels),
    "update": get_args(Update),
}

#: The passes of `fusion="graph"`, in the order they run.
PASS_NAMES = (
    "fold_constants",
    "fold_batch_norm",
    "conv_add",
    "conv_activation",
    "linear_activation",
    "linear_add",
    "merge_linears",
    "merge_embeddings",
    "dot_interaction",
    "rotary",
    "share_heads",
    "share_repeats",
    "channels_last",
    "prepack_weights",
    "pair_groups",
    "attention_matmuls",
    "generate_kernels",
    "fuse_pointwise",
    "cuda_graph",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe:
    """How to run a model. `Recipe()` is the baseline: the model as it is, in true FP32.

    The fields are independent; docs/optimize.md describes each. The repr is runnable Python.
    """

    precision: Precision = "fp32"
    casting: Casting = "precast"
    layout: Layout = "native"
    fusion: Fusion = "none"
    kernels: Kernels = "auto"
    keep_fp32: Sequence[str] = ()
    skip_passes: Sequence[str] = ()
    backend: str = "inductor"
    update: Update = "master"
    loss_scaling: bool = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        for name in ("keep_fp32", "skip_passes"):
            object.__setattr__(self, name, _names(name, getattr(self, name)))
        for name in self.skip_passes:
            if name not in PASS_NAMES:
                raise unknown("pass", name, PASS_NAMES)
        if not isinstance(self.backend, str):
            raise TypeError(f"backend must be the name of a torch.compile backend, not {self.backend!r}.")
        if not isinstance(self.loss_scaling, bool):
            raise TypeError(f"loss_scaling must be True or False, not {self.loss_scaling!r}.")

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Recipe({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def code(self) -> str:
        """The lines to paste, for inference."""
        return (
            f"from bf16lab import Recipe, optimize\n\nfast = optimize(model, args, {self!r}, kwargs=kwargs)"
        )

    def why_not_generated(self) -> str | None:
        """The reason that generated kernels cannot follow the other fields, if there is one."""
        if self.fusion != "graph":
            return 'Generated kernels need fusion="graph".'
        if self.precision not in ("fp32", "bf16"):
            return "Generated kernels compute in FP32 or BF16."
        if self.precision == "bf16" and self.casting == "autocast":
            return 'Generated kernels pack their weights once, and casting="autocast" converts them on each call.'
        return None

    @property
    def label(self) -> str:
        """A short name for tables and plots, such as "bf16 channels_last graph"."""
        words: list[str] = [self.precision]
        for name in ("casting", "layout", "fusion", "kernels", "update"):
            if getattr(self, name) != CHOICES[name][0]:
                words.append(getattr(self, name))
        if self.backend != "inductor":
            words.append(f"backend={self.backend}")
        if self.keep_fp32:
            words.append(f"keep={','.join(self.keep_fp32)}")
        if self.skip_passes:
            words.append(f"skip={','.join(self.skip_passes)}")
        if not self.loss_scaling:
            words.append("unscaled")
        return " ".join(words)

    @classmethod
    def parse(cls, label: str) -> "Recipe":
        """Read a recipe from its label.

        Args:
            label: Words such as "bf16 channels_last graph", in any order.

        Returns:
            The recipe. An unknown or repeated word raises `ValueError`.
        """
        lists = {"keep": "keep_fp32", "skip": "skip_passes"}
        words: dict[str, tuple[str, Any]] = {v: (name, v) for name, values in CHOICES.items() for v in values}
        words["unscaled"] = "loss_scaling", False
        given: dict[str, Any] = {}
        for word in label.split():
            key, equals, text = word.partition("=")
            if equals and key in lists:
                name, value = lists[key], [part for part in text.split(",") if part]
            elif equals and key in ("backend", *CHOICES):
                name, value = key, text  # type: ignore[assignment]
            elif word.lower() in words:
                name, value = words[word.lower()]
            else:
                raise unknown("word in a recipe", word, [*words, "keep=", "skip=", "backend="])
            if given.setdefault(name, value) != value:
                raise ValueError(f"The recipe {label!r} gives {name} twice.")
        return cls(**given)


def as_recipes(recipes: Any) -> list[Recipe]:
    """A user's recipe or recipes, checked."""
    listed = list(recipes) if isinstance(recipes, Iterable) and not isinstance(recipes, str) else [recipes]
    for recipe in listed:
        if not isinstance(recipe, Recipe):
            raise TypeError(f"Expected recipes, such as [Recipe(precision='bf16')], and got {recipe!r}.")
    return listed


def _names(field: str, value: object) -> tuple[str, ...]:
    """One name or several as a sorted tuple, so that equal recipes compare and hash equal."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{field} takes names, as strings, not {type(value).__name__} with other values.")
    return tuple(sorted(set(map(str, names))))


#: FP32 on the best kernels, which is the fair rival to BF16; and BF16 on the same.
BEST_FP32 = Recipe(layout="channels_last", fusion="graph")
BEST_BF16 = Recipe(precision="bf16", layout="channels_last", fusion="graph")
#: The default of `optimize_training`.
TRAINING_BF16 = Recipe(precision="bf16", layout="channels_last")


def why_not_for_training(recipe: Recipe) -> str | None:
    """The reason that a field of the recipe cannot apply to training, if there is one."""
    if recipe.fusion in ("fold", "graph"):
        return (
            f'fusion="{recipe.fusion}" is for inference: it folds weights and batch-norm statistics that '
            'training changes. Use "none" or "compile".'
        )
    if recipe.skip_passes:
        return 'skip_passes belongs to fusion="graph", which is for inference.'
    if recipe.kernels != "auto":
        return 'kernels belongs to fusion="graph", which is for inference.'
    if recipe.backend != "inductor" and recipe.fusion != "compile":
        return 'backend applies only to fusion="compile".'
    if recipe.update != "master" and recipe.precision in ("fp32", "tf32"):
        return f'update="{recipe.update}" stores weights in 16 bits, so it needs precision="bf16".'
    if recipe.update == "split" and recipe.precision == "fp16":
        return 'update="split" needs precision="bf16": FP16 is not the upper half of an FP32 number.'
    if recipe.update != "master" and recipe.casting == "autocast":
        return f'casting="autocast" converts FP32 weights, which update="{recipe.update}" does not keep.'
    return None
