"""What the profile attributes, the reorders that it finds, and how its cost grows with the model.

python benchmarks/profiles.py
"""

import timeit
from functools import partial

import torch
from torch import nn

import bf16lab
from bf16lab import Recipe
from bf16lab.measure.layers import layer_errors
from bf16lab.measure.profile import profile
from bf16lab.transforms.inference.applying import apply_recipe
from bf16lab.transforms.inference.source import prepare

# Where BF16 is emulated, oneDNN may not run it at all, and FP32 shows the same reorders.
precision = "bf16" if bf16lab.probe_hardware().support("bf16") == "native" else "fp32"
eager = Recipe(precision="bf16", casting="autocast") if precision == "bf16" else Recipe()
fused = Recipe(precision=precision, layout="channels_last", fusion="graph")

print("| workload | recipe | op time in a submodule | op time / call | weight reorders | other reorders |")
print("|---" * 6 + "|")
for name in ("resnext101", "bert-large", "dlrm"):
    study = bf16lab.compare(bf16lab.load_workload(name), [eager, fused], tables="ops", time_limit=3)
    for label, ms in study.summary[["recipe", "median_ms"]][1:].itertuples(index=False):
        ops, found = (table[table["recipe"] == label] for table in (study.ops, study.conversions))
        inside, total = ops.loc[ops["module"] != "", "self_ms"].sum(), ops["self_ms"].sum()
        counts = found[found["kind"] == "reorder"].groupby("tensor")["count"].sum()
        reorders = " | ".join(str(counts.get(tensor, 0)) for tensor in ("weight", "activation"))
        print(f"| {name} | {label} | {inside / total:.1%} | {total / ms:.2f} | {reorders} |", flush=True)


def seconds(work, *args):
    return min(timeit.repeat(partial(work, *args), number=1, repeat=3))


print("\n| modules | recipe | profile of one call | per-layer error |")
print("|---" * 4 + "|")
for recipe in (Recipe(precision="bf16"), fused):
    for blocks in (100, 1000):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(blocks)))
        x = torch.randn(8, 64)
        source = prepare(model, ((x,), {}))
        fast = apply_recipe(source, recipe)
        times = f"{seconds(profile, fast, partial(fast, x), 1):.2f} s | {seconds(layer_errors, fast, source):.2f} s"
        print(f"| {3 * blocks} | {recipe.label} | {times} |", flush=True)
