"""The standard recipes, and the two routes through them from FP32 eager to fully fused BF16."""

from dataclasses import replace

from bf16lab.core.recipe import BEST_BF16, BEST_FP32, Recipe

_PRECAST = Recipe(precision="bf16")

#: Both routes end at the same recipe. The first shows what BF16 itself is worth; the second, each toggle.
ROUTES: dict[str, dict[str, Recipe]] = {
    "kernels first": {"FP32 eager": Recipe(), "FP32 on the best kernels": BEST_FP32, "precision": BEST_BF16},
    "precision first": {
        "FP32 eager": Recipe(),
        "precision": replace(_PRECAST, casting="autocast"),
        "weights cast once": _PRECAST,
        "layout": replace(_PRECAST, layout="channels_last"),
        "folding": replace(BEST_BF16, fusion="fold"),
        "fusion and prepacking": BEST_BF16,
    },
}
